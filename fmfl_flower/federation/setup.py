"""The arguments that both strategy faces take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import JsonValue

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.validation import Validation
from fmfl_flower.ledger.outcome import Outcome
from fmfl_flower.ledger.records import Enrolment, Round
from fmfl_flower.mechanism.protocol import Mechanism

ReplyKind = Literal["models", "updates", "gradients"]


@dataclass(frozen=True, kw_only=True)
class Setup:
    # The server's own data. Without it, only the checks that need none are run.
    validation: Validation | None = None
    # None is the verified default.
    mechanism: Mechanism | None = None
    # The folder for ledger.sqlite and summary.json. Without it nothing is written.
    out: str | Path | None = None
    # Measure, price and report, but change nothing and charge nobody.
    observe: bool = False
    # Go on from the last whole round in `out`.
    resume: bool = False
    # Makes audits repeatable. None times them by a secret that derives from the operator's key.
    seed: int | None = None
    # What the operator knows of each silo beforehand, by name.
    enrolments: Mapping[str, Enrolment] = field(default_factory=dict)
    # Whether a client that never answers offers accepts them all.
    standing_orders: bool = True
    # test(model, round, is_last) scores a round for the record; by default the validation data do.
    test: Callable[[Any, int, bool], Mapping[str, float]] | None = None
    # Called with each round once it is in the ledger.
    on_round: Callable[[Round], None] | None = None
    # Deliver and return the model with the lowest validation loss, and not the last one.
    keep_best: bool = False
    # The loss of a model by which to choose that one. By default the validation loss.
    selection_loss: Callable[[Any], float] | None = None
    # Given the lowest such loss, the margin within which a later model is still preferred.
    selection_noise: Callable[[float], float] = lambda lowest: 0.0
    # Asked after each round. A reason that it returns ends the run, and goes on record.
    stop: Callable[[], str] | None = None
    # Called once at the close, before the final model is sent. Its result goes on record.
    outcome: Callable[[], Outcome] | None = None
    # What a train reply's arrays are: the trained model, that less the model that was sent, or the
    # model that was sent less the trained one.
    replies: ReplyKind = "models"
    # Show the strategy no failures and only replies of the model's exact form. If it raises all
    # the same, keep the model and go on.
    shield: bool = False
    # Save what changes in the strategy with every round, and restore it on resuming.
    keep_state: bool = True
    # Recorded with the terms. Resuming with other values is refused; further keys are added.
    settings: Mapping[str, JsonValue] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.replies not in get_args(ReplyKind):
            raise FmflError(f"replies= is models, updates or gradients, not {self.replies!r}")
