"""The controlled re-test: an answer to the starting checkpoint, and all that it is set against."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

import numpy as np

from fmfl_flower.mechanism.evidence import Evidence, Update, Vector
from fmfl_flower.mechanism.verified.alignment import FEWEST_EXAMPLES, Alignment, alignment
from fmfl_flower.mechanism.verified.cohort import Fit, Peers, fits, majority, typical
from fmfl_flower.mechanism.verified.dossier import Answer, Baseline, Dossier, Trend
from fmfl_flower.mechanism.verified.sketches import cosine
from fmfl_flower.mechanism.verified.terms import VerifiedTerms

# A control speaks for a silo that has sent at most this many more live updates than it had then.
# It takes four strikes to suspend, so a client's own schedule reaches the controls in time.
FRESH = 3
FEWEST_CONTROLS = 2
LONGEST_WAIT = 16
# Without state, an answer is as far from the silo's first as from any other.
MOST_DRIFT = 1.25
SLIGHT = 0.15  # of an answer's norm; distances this small say nothing of state


@dataclass(frozen=True)
class Controls:
    """The latest answers of the silos under no suspicion, as they bear on a silo of some age."""

    answers: Mapping[str, Answer]
    age: int

    @classmethod
    def among(cls, dossiers: Mapping[str, Dossier], *, age: int) -> "Controls":
        sound = {n: d for n, d in dossiers.items() if d.is_beyond_suspicion}
        return cls({n: d.answer for n, d in sound.items() if d.answer and d.answer.control}, age)

    @cached_property
    def fresh(self) -> dict[str, Answer]:
        return {n: answer for n, answer in self.answers.items() if self.age - answer.age <= FRESH}

    @cached_property
    def drifts(self) -> list[float]:
        recent = (
            answer for answer in self.answers.values() if self.age - answer.age < LONGEST_WAIT
        )
        return [answer.drift for answer in recent if answer.drift is not None]

    @property
    def enough(self) -> bool:
        return min(len(self.fresh), len(self.drifts)) >= FEWEST_CONTROLS

    @property
    def stateless(self) -> bool:
        """Whether this run's clients return to the start. If not, a change proves nothing."""
        return not self.drifts or median(self.drifts) <= MOST_DRIFT

    def norm_change(self) -> Peers:
        """Measured from no change, so that a change which all share widens the tolerance."""
        changes = [answer.log_ratio for answer in self.answers.values()] or [0.0]
        shared = fmean([answer.log_ratio for answer in self.fresh.values()] or [0.0])
        return Peers(0.0, max(math.sqrt(fmean(c**2 for c in changes)), abs(shared)), len(changes))

    def cosine(self, default: float) -> float:
        return typical((answer.cosine for answer in self.answers.values()), default)


class FirstAnswers:
    """The cohort's first answers. Silos are peers if their strategy asked the same of them."""

    def __init__(
        self, evidence: Evidence, dossiers: Mapping[str, Dossier], terms: VerifiedTerms, z: float
    ) -> None:
        self._silos, self._terms, self._z = evidence.silos, terms, z
        self.all = {
            name: first
            for name in evidence.silos
            if (first := dossiers[name].baseline) and first.norm > evidence.rounding
        }
        self.most = 2 * len(self.all) > len(evidence.silos)  # of the members have given one
        admitted = (first for name, first in self.all.items() if not dossiers[name].suspension)
        self.shortest = min((first.norm for first in admitted), default=math.inf)
        self._fits: dict[str | None, list[Fit]] = {}

    def norms(self, name: str) -> list[Fit]:
        asked = self._silos[name].asked
        if asked not in self._fits:
            members = [silo for silo in self._silos.values() if silo.asked in (asked, None)]
            known = [silo for silo in members if silo.name in self.all]
            self._fits[asked] = fits(
                np.array([self.all[silo.name].norm for silo in known]),
                np.array([silo.size or 1.0 for silo in known]),
                members=len(members),
                z=self._z,
                margin=-math.log(self._terms.peer_margin),
                delta=self._terms.delta,
            )
        return self._fits[asked]

    @cached_property
    def alignments(self) -> Peers | None:
        scores = np.array([first.alignment.score for first in self.all.values() if first.alignment])
        margin = (1 - self._terms.peer_margin) * typical(scores)
        # No cheat scores high, so half of the silos are enough.
        return majority(scores, members=scores.size - 1, z=self._z, margin=margin)

    @cached_property
    def gain(self) -> float:
        """How much a first answer typically teaches of the labels, or 0 if there are none."""
        found = (first.alignment for first in self.all.values())
        return max(0.0, typical(each.gain for each in found if each and not math.isnan(each.error)))

    @property
    def common_norm(self) -> float:
        return float(np.linalg.norm(self._common))

    def common_progress(self, sketch: Vector) -> float:
        """Return how far an update goes in the direction that all share, against the average."""
        if not self.all:
            return 0.0
        common = self._common
        return float(sketch @ common) / float(common @ common) if common.any() else 0.0

    def kinship(self, sketch: Vector) -> float:
        """Return an update's largest cosine with any first answer."""
        return max((cosine(sketch, first.sketch) for first in self.all.values()), default=1.0)

    @cached_property
    def _common(self) -> Vector:
        norm = typical(first.norm for first in self.all.values())
        return np.mean([norm / first.norm * first.sketch for first in self.all.values()], axis=0)


@dataclass(frozen=True, kw_only=True)
class Exam:
    """One answer to the starting checkpoint. At first contact it is its own baseline."""

    name: str
    update: Update
    sketch: Vector
    baseline: Baseline
    evidence: Evidence
    dossiers: Mapping[str, Dossier]
    firsts: FirstAnswers
    terms: VerifiedTerms
    z: float

    @property
    def dossier(self) -> Dossier:
        return self.dossiers[self.name]

    @cached_property
    def controls(self) -> Controls:
        others = {name: dossier for name, dossier in self.dossiers.items() if name != self.name}
        return Controls.among(others, age=self.dossier.age)

    @property
    def is_first(self) -> bool:
        return self.sketch is self.baseline.sketch

    @property
    def size(self) -> float:
        return self.evidence.silos[self.name].size or 1.0

    @property
    def has_few_rows(self) -> bool:
        """So few may be unlike any others. A size of 1 or less is no count of rows."""
        return 1 < self.size < FEWEST_EXAMPLES

    @property
    def comparable(self) -> bool:
        """Whether there are two updates to compare."""
        return not self.is_first and min(self.update.norm, self.baseline.norm) > 0

    @property
    def ratio(self) -> float:
        return self.update.norm / self.baseline.norm

    @property
    def log_size_ratio(self) -> float:
        """The change in the number of examples that it reports."""
        then, now = self.baseline.examples, self.update.examples
        return math.log(now / then) if then and now else 0.0

    @cached_property
    def cosine(self) -> float:
        return cosine(self.sketch, self.baseline.sketch)

    @cached_property
    def alignment(self) -> Alignment | None:
        if self.is_first:
            return self.baseline.alignment
        start = self.evidence.start
        return alignment(start, self.update.vector, size=self.size) if start else None

    def figures(self) -> dict[str, float]:
        """Return what goes on record."""
        usual = typical(first.norm for first in self.firsts.all.values())
        figures = {"audit.length": self.update.norm / usual if usual else 0.0}
        if self.comparable:
            figures |= {"audit.ratio": self.ratio, "audit.cosine": self.cosine}
        # It takes passes over the validation data, so only if a signal has asked for it.
        if found := self.baseline.alignment if self.is_first else vars(self).get("alignment"):
            figures["audit.alignment"] = found.score
        return figures


def note_answer(dossier: Dossier, update: Update, sketch: Vector) -> None:
    """Keep a later answer beside the silo's first, so that it can serve as a control."""
    first, last = dossier.baseline, dossier.answer
    if first is None or not first.norm or not update.norm:
        return
    distance, gap, drift = float(np.linalg.norm(sketch - first.sketch)), None, None
    wobble = last.wobble if last else Trend()
    if last and dossier.age - last.age <= FRESH:
        gap = float(np.linalg.norm(sketch - last.sketch))
        drift = (distance + SLIGHT * first.norm) / (gap + SLIGHT * first.norm)
    if last and dossier.age - last.age <= 1:
        # Noise rises as often as it falls, and hoarding only falls.
        wobble.add(2 * max(0.0, update.norm / first.norm - math.exp(last.log_ratio)) ** 2)
    dossier.answer = Answer(
        age=dossier.age,
        sketch=sketch,
        log_ratio=math.log(update.norm / first.norm),
        cosine=cosine(sketch, first.sketch),
        distance=distance,
        gap=gap,
        drift=drift,
        wobble=wobble,
        control=dossier.is_beyond_suspicion,
    )
