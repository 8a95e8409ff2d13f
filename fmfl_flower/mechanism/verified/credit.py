"""Stage 3, for bills by value: what each member has given over the whole run.

    credit = (worth / agreed cost)^γ₁ · delivery^γ₂ · attendance^γ₃

It rests on each member's own live updates, and not on the step that the server took, so it is the
same under any aggregation rule or server optimiser. Round t counts 1/√t, as early ones teach most.
"""

import hashlib
import math
from collections.abc import Mapping, Set
from statistics import median

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fmfl_flower.errors import FmflError
from fmfl_flower.mechanism.evidence import Evidence, Referee, Silo, Vector
from fmfl_flower.mechanism.protocol import State
from fmfl_flower.mechanism.settlement import Credit
from fmfl_flower.mechanism.verified.cohort import typical
from fmfl_flower.mechanism.verified.lessons import Syllabus, tempered, tempered_error
from fmfl_flower.mechanism.verified.sketches import HalfPrecision
from fmfl_flower.mechanism.verified.terms import VerifiedTerms

# Round t is valued with the chance ALWAYS_VALUED / t, by a secret draw.
ALWAYS_VALUED = 3
# An update delivers in full at this share of the norm expected of it, and a long one makes up
# for short ones only so far.
FULL_NORM, MOST_NORM = 0.75, 1.25
# A member that comes back is forgiven this share of the rounds, or else this many.
FORGIVEN_SHARE, FORGIVEN_ROUNDS = 0.25, 3
PROBE = 0.1  # the share of an update over which the loss's slope is taken, without a gradient
# With a loss alone: the most that a slope counts, in typical ones, and the weight of later slopes.
STEEPEST, LATER_SLOPES = 2.0, 0.25
DIGITS = 6


def credit_value(facts: Credit, relative_cost: float, terms: VerifiedTerms) -> float:
    if not terms.contribution:
        return float(facts.attendance > 0 and facts.worth > 0)
    return (
        (facts.worth / relative_cost) ** terms.gamma_benefit
        * facts.delivery**terms.gamma_quality
        * facts.attendance**terms.gamma_continuity
    )


class Rounds(State):
    """Some of the run's rounds: how many, and what they count for together."""

    count: int = 0
    weight: float = 0.0

    def __add__(self, other: "Rounds") -> "Rounds":
        return Rounds(count=self.count + other.count, weight=self.weight + other.weight)


class Lesson(State):
    """A lesson in half the space: its numbers as shares of the largest."""

    shares: HalfPrecision
    largest: float

    @classmethod
    def of(cls, lesson: Vector) -> "Lesson":
        largest = float(np.abs(lesson).max())
        return cls(shares=(lesson / (largest or 1.0)).astype(np.float16), largest=largest)

    def plus(self, lesson: Vector) -> "Lesson":
        return Lesson.of(self.largest * self.shares.astype(np.float64) + lesson)


class Record(State):
    """What one member has given. Audits and rounds without an invitation are in no tally."""

    first_norm: float = 0.0
    first_lesson: Lesson | None = None
    lessons: Lesson | None = None  # the weighted sum of them all
    slopes: list[tuple[float, float]] = Field(default_factory=list)  # each with its weight
    valued: Credit = Field(default_factory=lambda: Credit(value=1))  # its worth, as last measured

    present: Rounds = Field(default_factory=Rounds)
    delivered: float = 0.0  # the weighted sum over those rounds
    missed: Rounds = Field(default_factory=Rounds)  # before it came back
    away: Rounds = Field(default_factory=Rounds)  # since it was last heard from
    barred: Rounds = Field(default_factory=Rounds)  # while it was suspended

    @property
    def delivery(self) -> float:
        weight = self.present.weight
        return min(1.0, self.delivered / weight / FULL_NORM) if weight else 1.0

    def attendance(self, rounds: int) -> float:
        due = self.present.weight + self.missed.weight + self.away.weight
        allowance = min(max(FORGIVEN_ROUNDS, FORGIVEN_SHARE * rounds), self.present.count)
        # A short absence at the end may be an outage. A longer one means that it has left.
        gaps = self.missed + self.away if self.away.count <= FORGIVEN_ROUNDS else self.missed
        forgiven = gaps.weight * min(1.0, allowance / max(1, gaps.count))
        return (self.present.weight + forgiven) / due if due else 1.0


class Credits(State):
    records: dict[str, Record] = Field(default_factory=dict)
    elapsed: Rounds = Field(default_factory=Rounds)  # since round 1, which nobody buys
    counted: list[str] = Field(default_factory=list)  # in good standing at the last valuation
    yardstick: str | None = None  # what the run validates by

    def update(
        self,
        evidence: Evidence,
        *,
        scales: Mapping[str, float],
        novelty: Mapping[str, float],
        suspended: Set[str],
        chance: float,
    ) -> None:
        """Take in a round.

        `scales` bound the live updates, `novelty` is the share of each that is new work, and
        `chance` is a secret draw from [0, 1).
        """
        self._require_same_validation(evidence.start)
        for name in evidence.silos.keys() - self.records.keys():
            self.records[name] = Record(away=self.elapsed)
        firsts = {
            name: update
            for name, update in evidence.audits.items()
            if update.norm and not self.records[name].first_norm
        }
        for name, update in firsts.items():
            self.records[name].first_norm = update.norm
        self._study(evidence.start, {name: u.vector for name, u in firsts.items()}, weight=1.0)
        live = {}
        if evidence.round > 1:
            this_round = Rounds(count=1, weight=evidence.round**-0.5)
            self._take_attendance(evidence, this_round, suspended)
            self._note_delivery(evidence, novelty, weight=this_round.weight)
            if chance * evidence.round < ALWAYS_VALUED:
                live = {
                    n: scales[n] * u.vector
                    for n, u in evidence.live.items()
                    if scales[n] and self.records[n].first_norm
                }
                self._study(evidence.current, live, weight=this_round.weight)
        known = {name: evidence.silos[name] for name in self._contacted()}
        counted = sorted(known.keys() - suspended or known)
        if known and (firsts or live or counted != self.counted):
            self.counted = counted
            self._value(known, evidence.start)

    def excuse(self, name: str) -> None:
        """A suspension that the operator lifts was no absence."""
        if name in self.records:
            self.records[name].barred = Rounds()

    def carry_over(self, earlier: str, name: str) -> None:
        if earlier in self.records:
            self.records[name] = self.records.pop(earlier)

    def credits(self, silos: Mapping[str, Silo], terms: VerifiedTerms) -> dict[str, Credit]:
        usual_cost = median(silo.agreed_cost for silo in silos.values())
        credits = dict.fromkeys(silos, Credit(value=0, worth=0))
        for name in self._contacted():
            record = self.records[name]
            valued, attendance = record.valued, record.attendance(self.elapsed.count)
            conduct = {"delivery": record.delivery, "attendance": attendance}
            facts = valued.model_copy(update=_rounded(conduct))
            value = credit_value(facts, silos[name].agreed_cost / usual_cost, terms)
            figures = {"value": value}
            if valued.error is not None and valued.worth:
                figures["error"] = terms.gamma_benefit * value * valued.error / valued.worth
            credits[name] = facts.model_copy(update=_rounded(figures))
        return credits

    def _require_same_validation(self, start: Referee | None) -> None:
        yardstick = "a loss" if start else "nothing"
        if start and start.labels is not None:
            yardstick = hashlib.sha256(start.labels.astype("<i8").tobytes()).hexdigest()
        if self.yardstick not in (None, yardstick):
            raise FmflError(
                "The validation data is not the one that this run began with. Progress and shares "
                "are measured on it, so resume with the same rows in the same order, or start a "
                "new run."
            )
        self.yardstick = yardstick

    def _contacted(self) -> list[str]:
        return sorted(name for name, record in self.records.items() if record.first_norm)

    def _take_attendance(self, evidence: Evidence, this_round: Rounds, suspended: Set[str]) -> None:
        self.elapsed += this_round
        for name, record in self.records.items():
            bought = name in evidence.live or name in evidence.malformed.keys() & evidence.bought
            if bought:
                record.present += this_round
            elif name in suspended:
                record.barred += this_round
            elif name in evidence.absent or name in evidence.declined:
                record.away += this_round
            if name not in suspended and (bought or name in evidence.audits):
                record.missed += record.away + record.barred
                record.away = record.barred = Rounds()

    def _note_delivery(
        self, evidence: Evidence, novelty: Mapping[str, float], *, weight: float
    ) -> None:
        """Set each update's norm against the member's own first, and that against the cohort."""
        firsts = {n: first for n in evidence.live if (first := self.records[n].first_norm)}
        ratios = {name: evidence.live[name].norm / first for name, first in firsts.items()}
        usual_first, usual_ratio = typical(firsts.values()), typical(ratios.values())
        usual_weight = typical(evidence.silos[name].weight or 1.0 for name in ratios)
        for name, ratio in ratios.items():
            # A member that takes more steps than the others goes further at first, and then has
            # less far to go. So has one with more data, since the model fits it best.
            measured = self.records[name].valued.measured_data
            stated = (evidence.silos[name].weight or 1.0) / usual_weight
            data = measured * len(self.counted) if measured else stated
            allowed = math.sqrt(max(1.0, firsts[name] / usual_first, data))
            share = allowed * ratio / usual_ratio if usual_ratio else 1.0
            self.records[name].delivered += weight * novelty[name] * min(share, MOST_NORM)

    def _study(self, model: Referee | None, updates: Mapping[str, Vector], weight: float) -> None:
        if model is None or not updates:
            return
        if (syllabus := _syllabus(model)) is None:
            for name, slope in _slopes(model, updates).items():
                self.records[name].slopes.append((weight, slope))
            return
        for name, update in updates.items():
            change = model.logits(update) - model.logits()
            lesson = weight * syllabus.lesson(np.nan_to_num(change, posinf=0, neginf=0))
            record = self.records[name]
            record.lessons = record.lessons.plus(lesson) if record.lessons else Lesson.of(lesson)
            record.first_lesson = record.first_lesson or record.lessons

    def _value(self, silos: Mapping[str, Silo], start: Referee | None) -> None:
        records = [self.records[name] for name in silos]
        counted = np.isin(list(silos), self.counted)
        sizes = np.array([silo.size or 1.0 for silo in silos.values()])
        facts: dict[str, Vector] = {"claimed_data": sizes / sizes[counted].sum()}
        if start and (syllabus := _syllabus(start)):
            firsts = _stacked([record.first_lesson for record in records])
            wholes = _stacked([record.lessons for record in records])
            found = syllabus.worth(firsts, wholes, sizes=facts["claimed_data"], counted=counted)
            basis, facts = "labels", facts | vars(found)
        else:
            # Nothing can bear a size out, so only a root of its bounded weight counts: the fourth
            # beside a slope, which tells of size too, and else the second.
            weights = np.array([silo.weight or 1.0 for silo in silos.values()])
            facts["value"] = weights ** (1 / 4 if start else 1 / 2)
            basis = "loss" if start else "size"
            if start:
                factors, errors = _usefulness(records, counted)
                facts |= {"error": facts["value"] * errors, "value": facts["value"] * factors}
            average = facts["value"][counted].mean() or 1.0
            facts |= {key: facts[key] / average for key in facts.keys() & {"value", "error"}}
        for index, record in enumerate(records):
            own = _rounded({key: values[index].item() for key, values in facts.items()})
            record.valued = Credit.model_validate(own | {"basis": basis, "worth": own["value"]})


def _stacked(lessons: list[Lesson | None]) -> Vector:
    return np.array([lesson.shares for lesson in lessons if lesson], dtype=np.float32)


def _rounded(figures: Mapping[str, float]) -> dict[str, float]:
    return {key: round(value, DIGITS) for key, value in figures.items()}


def _syllabus(model: Referee) -> Syllabus | None:
    labels = model.labels
    return Syllabus(labels) if labels is not None and labels.min() < labels.max() else None


def _slopes(model: Referee, updates: Mapping[str, Vector]) -> dict[str, float]:
    """Return how steeply the validation loss falls along each update, per unit of its norm."""
    gradient = model.gradient()
    loss = model.loss() if gradient is None else math.nan
    slopes = {}
    for name, update in updates.items():
        if gradient is None:
            fall = (loss - model.loss(PROBE * update)) / PROBE
        else:
            fall = -float(gradient @ update)
        slopes[name] = fall / (float(np.linalg.norm(update)) or 1.0) if math.isfinite(fall) else 0.0
    return slopes


def _usefulness(records: list[Record], counted: NDArray[np.bool_]) -> tuple[Vector, Vector]:
    """Return a factor on each member's worth from its slopes, and that factor's standard error.

    It is the slope at first contact against the typical one. Later slopes say less, as the model
    soon fits the members that weigh most, so they can only take a little off.
    """
    firsts, means, errors = np.array([_slope_figures(record) for record in records]).T
    usual_first, usual_mean = typical(firsts[counted]), typical(means[counted])
    if min(usual_first, usual_mean) <= 0:
        return np.ones(len(records)), np.zeros(len(records))
    firsts, means, errors = firsts / usual_first, means / usual_mean, errors / usual_mean
    kept = np.clip(1 - LATER_SLOPES * (firsts - means), 0, 1)
    gaps = np.log(np.clip(firsts * kept, 1e-6, STEEPEST))
    factors = np.exp(tempered(gaps))
    return factors, factors * tempered_error(gaps, errors)


def _slope_figures(record: Record) -> tuple[float, float, float]:
    """Return a member's first slope, and the weighted mean of all with its standard error."""
    weights, slopes = np.array(record.slopes).T
    mean = weights @ slopes / weights.sum()
    return slopes[0], mean, float(np.linalg.norm(weights * (slopes - mean)) / weights.sum())
