"""What the mechanism remembers: of each silo, and of the run."""

import math
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from fmfl_flower.mechanism.protocol import State
from fmfl_flower.mechanism.verified.alignment import Alignment
from fmfl_flower.mechanism.verified.credit import Credits
from fmfl_flower.mechanism.verified.sketches import Sketch
from fmfl_flower.mechanism.verified.upgrade import upgraded

HOARDING, RESCALING = "hoarding", "rescaling"
MEMORY = 0.25  # the weight of the newest round in the running means behind a price


class Trend(State):
    """A running mean that forgets."""

    mean: float = 0.0
    count: int = 0

    def add(self, value: float, memory: float = MEMORY) -> None:
        self.count += 1
        self.mean += max(memory, 1 / self.count) * (value - self.mean)


class Baseline(State):
    """A silo's first answer to the starting checkpoint."""

    norm: float
    sketch: Sketch
    examples: float | None = None
    alignment: Alignment | None = None


class Answer(State):
    """A silo's latest answer to the starting checkpoint, beside its first."""

    age: int
    sketch: Sketch
    log_ratio: float
    cosine: float
    distance: float
    gap: float | None = None  # the distance from its answer before, if that was recent
    drift: float | None = None  # `distance` over `gap`, which is near 1 for a client without state
    wobble: Trend  # the variance of the change in its norm, as a share of the first answer's
    control: bool  # no signal suspected the silo at the time


class LiveWork(State):
    """A silo's live updates. Norms and jitters are logarithms of shares of the cohort's."""

    previous: Sketch | None = None
    prints: Sketch = Field(default_factory=lambda: np.empty(0, dtype=np.float32))
    norm: Trend = Field(default_factory=Trend)
    effort: Trend = Field(default_factory=Trend)  # the norm, less that of its first answer
    jitter: Trend = Field(default_factory=Trend)  # the distance from one update to the next
    first_jitter: float = 0.0
    first_distance: Trend = Field(default_factory=Trend)  # that distance itself, early on
    first_wobble: Trend = Field(default_factory=Trend)  # the squared change in `share`, early on
    share: float = 0.0  # the latest figure in `norm`
    steadiness: Trend = Field(default_factory=Trend)  # the size of the cosine between them
    departure: Trend = Field(default_factory=Trend)  # their cosine, seen from its first answer
    benefit: Trend = Field(default_factory=Trend)


class Case(State):
    """One signal against one silo."""

    evidence: float = 0.0  # the e-value
    trials: int = 0
    strikes: int = 0
    suspected: bool = False  # by its latest live update
    grounds: str = ""  # if its latest audit bore out a suspicion that still stands
    cleared: bool = False  # for good: it is not unlike its peers
    credited: float = 1.0  # the share of its work that counts toward its bill
    open: bool = False  # its latest audit came near a strike, or was one
    needs_controls: bool = False
    wait: int = 2  # live rounds from one audit to the next
    due: int = 0  # the age at which the next falls due


class Suspension(State):
    signal: str = ""
    last_audit: int = 0
    wait: int
    passes: int = 0  # in a row
    passes_needed: int


class Dossier(State):
    suspension: Suspension | None = None
    suspensions: int = 0
    verdict: str = ""
    excused: bool = False  # the operator vouches for it against comparisons with the cohort
    cases: dict[str, Case] = Field(default_factory=dict)
    doubt: float = 0.0  # the mean of their e-values

    age: int = 0  # the live updates that it has sent
    live: LiveWork = Field(default_factory=LiveWork)
    baseline: Baseline | None = None
    answer: Answer | None = None

    # Attendance
    away: int = 0  # rounds of silence in a row
    attendance: list[int] = Field(default_factory=list)  # recent rounds, negative if absent
    earlier_arrivals: int = 0

    # Contribution
    benefit: float = 0.0
    quality: Trend = Field(default_factory=Trend)
    missed: float = 0.0

    @property
    def capability(self) -> float:
        return 0.0 if self.suspension else 1 / max(1.0, self.doubt)

    def confidence(self, decay: float) -> float:
        """Return min(1, 1/evidence) × e^(−λ·absence)."""
        return self.capability * math.exp(-decay * self.away)

    @property
    def is_beyond_suspicion(self) -> bool:
        """Whether it can serve as a control. Its norm must be in no doubt at all."""
        return not self.suspension and not any(
            case.open or (case.suspected and (signal in (HOARDING, RESCALING) or not case.trials))
            for signal, case in self.cases.items()
        )

    @property
    def credited(self) -> float:
        return min((case.credited for case in self.cases.values()), default=1.0)

    @property
    def grounds(self) -> str:
        """Why its updates stay out of the model for now, or nothing."""
        return next((case.grounds for case in self.cases.values() if case.grounds), "")

    def case(self, signal: str) -> Case:
        if signal not in self.cases:
            self.cases[signal] = Case()
        return self.cases[signal]


class VerifiedState(State):
    version: Literal[2] = 2
    dossiers: dict[str, Dossier] = Field(default_factory=dict)
    honest_copies: bool = False  # most silos have once repeated an update, as some losses make them
    sketch_seed: int | None = None
    recent_steps: list[Sketch] = Field(default_factory=list)
    unrecovered: int = 0  # the server's cost so far, less the shares charged for it
    credits: Credits = Field(default_factory=Credits)

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, saved: Any) -> Any:
        return upgraded(saved) if isinstance(saved, dict) and "witnesses" in saved else saved

    def dossier(self, name: str) -> Dossier:
        if name not in self.dossiers:
            self.dossiers[name] = Dossier()
        return self.dossiers[name]
