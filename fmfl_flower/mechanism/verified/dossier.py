"""What the mechanism remembers: of each silo, and of the run."""

import math
from enum import StrEnum

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.evidence import Update, Vector
from fmfl_flower.mechanism.protocol import State
from fmfl_flower.mechanism.verified.credit import Credits
from fmfl_flower.mechanism.verified.sketches import Sketch, fingerprint

MEMORY = 0.25  # the weight of the newest round in every running mean
PRINTS_KEPT = 12  # of a silo's earliest updates, and as many of its latest


class Stage(StrEnum):
    TRUSTED = "trusted"
    RETEST = "retest"  # failed one audit, and sits a round out to take another
    SUSPENDED = "suspended"


class Trend(State):
    """A running mean that forgets, with its standard error."""

    mean: float = 0.0
    variance: float = 0.01
    count: int = 0
    origin: float = 0.0  # where the mean stood after its first `settling` values
    settling: int = 0
    cleared: float = 0.0  # where it stood at the last audit passed

    def add(self, value: float) -> None:
        self.count += 1
        weight = max(MEMORY, 1 / self.count)
        surprise = value - self.mean
        self.mean += weight * surprise
        if self.count > 1:
            self.variance += MEMORY / 2 * (surprise**2 - self.variance)
        if self.count <= self.settling:
            self.origin = self.cleared = self.mean

    def change(self, delta: float) -> float:
        """Return the change since the last audit passed, less `delta` standard errors."""
        error = math.sqrt(self.variance / min(max(self.count, 1), 2 / MEMORY - 1))
        change = self.mean - self.cleared
        return math.copysign(max(0.0, abs(change) - delta * error), change)


class Baseline(State):
    """A silo's own sound answer to the starting checkpoint."""

    norm: float
    sketch: Sketch
    # How its next answer compared with this one: the measure of its own noise.
    scatter: float | None = None
    cosine: float = 1.0
    confirmed: bool = False  # a later update has pointed the same way, so it was not noise


class Dossier(State):
    stage: Stage = Stage.TRUSTED
    verdict: str = ""
    excused: bool = False  # the operator vouches for it against comparisons with the cohort

    # Audits
    baseline: Baseline | None = None
    first_norm: float | None = None
    alignment: float | None = None
    gain: float | None = None
    capability: float = 1.0
    last_audit: int = 0
    passes: int = 0  # in a row
    needs_controls: bool = False
    suspensions: int = 0
    passes_needed: int = 0
    wait: int = 0

    # Live updates
    previous: Sketch | None = None
    prints: Sketch = Field(default_factory=lambda: np.empty(0, dtype=np.float32))
    effort: Trend = Field(default_factory=Trend)
    jitter: Trend = Field(default_factory=lambda: Trend(settling=4))
    suspicion: dict[str, float] = Field(default_factory=dict)
    credence: dict[str, float] = Field(default_factory=dict)
    empty_rounds: int = 0
    disguised_rounds: int = 0

    # Attendance
    away: int = 0  # rounds of silence in a row
    gaps: int = 0
    truancy: float = 0.0

    # Contribution
    benefit: float = 0.0
    quality: Trend = Field(default_factory=Trend)
    missed: float = 0.0

    def confidence(self, decay: float) -> float:
        """Return capability × consistency × e^(−λ·absence), in [0, 1]."""
        consistency = math.exp(-sum(self.suspicion.values()))
        return self.capability * consistency * math.exp(-decay * self.away)

    def repeats(self, update: Update, sketch: Vector, *, rounding: float, moved: float) -> bool:
        """Note an update, and return whether it is an exact copy of an earlier one.

        Honest training answers a model that has `moved` with another update, unless the move is
        lost in rounding or the update is all signs, as after one step of Adam.
        """
        mark = fingerprint(sketch)
        earlier = self.prints.reshape(-1, mark.size)
        kept = np.delete(earlier, PRINTS_KEPT, 0) if len(earlier) == 2 * PRINTS_KEPT else earlier
        self.prints = np.append(kept, mark)
        tolerance = 2 * rounding + 1e-6 * update.norm
        if not len(earlier) or moved < 200 * tolerance:
            return False
        if np.linalg.norm(earlier - mark, axis=1).min() > tolerance:
            return False
        magnitudes = np.abs(update.vector)
        return update.norm**2 < 0.99 * float(magnitudes.max()) * float(magnitudes.sum())


class Witness(State):
    """How a silo under no suspicion did in an audit. It shows what changed for everyone."""

    silo: str
    round: int
    log_ratio: float
    cosine: float


class VerifiedState(State):
    dossiers: dict[str, Dossier] = Field(default_factory=dict)
    witnesses: list[Witness] = Field(default_factory=list)
    honest_copies: bool = False
    sketch_seed: int | None = None
    recent_steps: list[Sketch] = Field(default_factory=list)
    unrecovered: int = 0  # the server's cost so far, less the shares charged for it
    credits: Credits = Field(default_factory=Credits)

    def dossier(self, name: str) -> Dossier:
        if name not in self.dossiers:
            self.dossiers[name] = Dossier()
        return self.dossiers[name]
