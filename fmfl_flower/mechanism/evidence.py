"""All that a mechanism may know: the register of silos, and what the server saw in a round."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating]
Figures = Mapping[str, float]

# An audit's checkpoint is moved by this share of a typical first update: enough that an old
# answer cannot be sent again, too little to change what honest training does.
PERTURBATION = 0.05


@dataclass(frozen=True, kw_only=True)
class Silo:
    """A member as the register shows it.

    `size` is its example count, fixed at enrolment or first contact, and `weight` is that count
    after bounding; both are None until then. `declared` holds the types that the operator
    enrolled and the silo's latest bid. `asked` is the same for silos whose strategy gave them the
    same config at first contact.
    """

    name: str
    size: float | None = None
    weight: float | None = None
    agreed_cost: float = 1.0
    declared: Figures = field(default_factory=dict)
    asked: str | None = None


@dataclass(frozen=True, kw_only=True)
class Update:
    """A well-formed reply: the returned parameters less the sent ones, as one flat vector.

    `claims` are the metrics that the silo reported, and `examples` its count in this reply.
    Nothing vouches for them.
    """

    vector: Vector
    norm: float
    claims: Figures = field(default_factory=dict)
    examples: float | None = None


class Referee(Protocol):
    """The server's validation data, applied to one model moved by `step` (None: not moved)."""

    @property
    def labels(self) -> NDArray[np.integer] | None:
        """The true classes, or None for a task that has only a loss."""

    def loss(self, step: Vector | None = None) -> float: ...

    def logits(self, step: Vector | None = None) -> Vector:
        """Return one row of scores an example. Needs `labels`."""

    def accuracy(self, step: Vector | None = None) -> float:
        """Return the share of examples classified rightly. Needs `labels`."""

    def gradient(self, step: Vector | None = None) -> Vector | None:
        """Return the gradient of the loss, or None if the project supplies none."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One round as the server saw it.

    `live` updates were trained from the current model, which `current` judges. `audits` were
    trained from the starting checkpoint, which `start` judges; a first contact is among them,
    and in round 1 every update is in both. A silo that is audited beside its work has another
    update in each, or a fault in `audit_faults`. The referees are None without validation data.

    `bought` holds the figures of the quote under which each paying silo was served. `absent`
    silos were due to answer and did not; `malformed` maps the unreadable replies to their
    faults; `declined` silos turned this round's offer down. `rounding` is the largest change
    that floating-point rounding alone can make to an update.
    """

    round: int
    silos: Mapping[str, Silo]
    live: Mapping[str, Update] = field(default_factory=dict)
    audits: Mapping[str, Update] = field(default_factory=dict)
    bought: Mapping[str, Figures] = field(default_factory=dict)
    absent: Set[str] = frozenset()
    malformed: Mapping[str, str] = field(default_factory=dict)
    audit_faults: Mapping[str, str] = field(default_factory=dict)
    declined: Set[str] = frozenset()
    current: Referee | None = None
    start: Referee | None = None
    rounding: float = 0.0
    observing: bool = False  # no verdict is acted on, and no audit will be sent
