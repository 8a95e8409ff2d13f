"""The protocol that every mechanism implements, built in or your own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, get_type_hints

import numpy as np
from pydantic import BaseModel, ConfigDict

from fmfl_flower.mechanism.evidence import Evidence, Figures, Silo, Vector
from fmfl_flower.mechanism.settlement import Credit, Tariff
from fmfl_flower.mechanism.terms import Terms


class Action(StrEnum):
    SERVE = "serve"  # gets the current model, if it accepted an offer for this round
    AUDIT = "audit"  # gets the starting checkpoint, free; its reply is not aggregated
    BAR = "bar"  # gets nothing


@dataclass(frozen=True)
class Admission:
    """With `audit`, a silo that is served also gets the starting checkpoint, just before."""

    action: Action = Action.SERVE
    reason: str = ""
    audit: bool = False


@dataclass(frozen=True, kw_only=True)
class Quote:
    """The basis of an offer. The amounts follow from `figures` alone, so anyone can check them.

    `effort` scales the silo's usual local training.
    """

    figures: Figures
    reason: str
    effort: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """A mechanism's view of one silo after a round.

    `scale` multiplies the silo's live update before aggregation; 0 withholds it. `delivered`
    is the share of the amount on delivery that falls due. A `contribution` of None leaves the
    silo's last one standing. `credit` is for a mechanism with a tariff.
    """

    suspended: bool = False
    contribution: float | None = None
    scale: float = 1.0
    delivered: float = 1.0
    credit: Credit | None = None
    figures: Figures = field(default_factory=dict)
    reason: str = ""


class State(BaseModel):
    """What a mechanism remembers. It is saved as JSON with every round, so that runs resume."""

    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants", defer_build=True)


class Mechanism:
    """Who is served, what each silo gives, and what each pays.

    Each round calls `screen`, `quote`, `review` and `settle`, in that order. Override those you
    need: the defaults serve everyone for nothing. To add settings or memory, annotate `terms`
    or `state` with a subclass of your own. Silos always come sorted by name, and amounts are
    whole minor units, positive where the silo pays the server.
    """

    name: ClassVar[str] = "custom"
    # False skips offers and first contact: every silo simply gets the current model.
    gated: ClassVar[bool] = True
    # The private types that a complete-information game is declared to know.
    knows: ClassVar[tuple[str, ...]] = ()
    # The figures that each silo is asked to bid. They arrive in `Silo.declared`.
    asks: ClassVar[tuple[str, ...]] = ()
    # False spares our clients the scoring of their own updates.
    reads_claims: ClassVar[bool] = True

    terms: Terms
    state: State

    def __init__(self, **terms: Any) -> None:
        declared = get_type_hints(type(self))
        self.terms = declared["terms"](**terms)
        self.state = declared["state"]()
        self._used = False

    def start_run(self) -> None:
        """Forget an earlier run, so that one object can serve several in turn."""
        if self._used:
            self.state = type(self.state)()
        self._used = True

    def resume_under(self, recorded: Mapping[str, Any]) -> None:
        """See the terms of the run that is resumed, in case a default has changed since."""

    @property
    def tariff(self) -> Tariff | None:
        """The terms of bills by value, which replace `price` and `catch_up`. Use only `terms`."""
        return None

    def screen(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Admission]:
        """Admit the silos chosen for this round. One left out is served. `rng` is secret."""
        return {}

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        """Quote for `round_number`, the round after the current one. One left out sits it out."""
        return {silo.name: Quote(figures={}, reason="free of charge") for silo in silos}

    def price(self, figures: Figures) -> int:
        """Return the amount due when the model is sent. Use only `figures` and `terms`."""
        return 0

    def on_delivery(self, figures: Figures) -> int:
        """Return the amount due after a full delivery. Use only `figures` and `terms`."""
        return 0

    def catch_up(self) -> int:
        """Return what a silo that misses a round will owe for it. Use only `terms`."""
        return 0

    def review(self, evidence: Evidence, rng: np.random.Generator) -> Mapping[str, Assessment]:
        """Judge the round before it is aggregated. A silo left out keeps its standing."""
        return {}

    def settle(self, step: Vector, cost: int) -> None:
        """Take note of the change in the model, and of what that cost the server."""

    def conclusion(self) -> str:
        """Return why the run should end after this round, or nothing if it should go on."""
        return ""

    def set_standing(self, name: str, *, suspended: bool, reason: str) -> None:
        """Take the operator's word: a reinstatement, or a suspension from an earlier run."""

    def carry_over(self, earlier: str, name: str) -> None:
        """Under a tariff, move a silo's credit to the name under which it has come back."""
