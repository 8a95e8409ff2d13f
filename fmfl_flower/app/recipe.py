"""The two training recipes: what each chooses for the settings that the user left open."""

from typing import Any, TypeVar

from pydantic import BaseModel

from fmfl_flower.app.metrics import Labels, is_unbalanced
from fmfl_flower.settings import Settings
from fmfl_flower.training.task import TaskSpec

Model = TypeVar("Model", bound=BaseModel)

PAPER_STEPS = 10
PATIENCE = 12
BALANCE = 0.5
# Lower than a trainer's own defaults, as the server's momentum about triples each round's step.
ADAMW_RATES = {
    "image-classification": 1e-3,
    "text-classification": 3e-4,
    "instruction-tuning": 5e-4,
}
# Noise limits the head's rate, so it grows with the batch, until curvature limits it instead.
HEAD_RATE_PER_EXAMPLE = 0.008
HEAD_RATE_LIMIT = 0.25
SERVER_RATES = {"mean": 1.0, "momentum": 1.0, "adam": 0.01}


def with_work(settings: Settings) -> Settings:
    """Under the tuned recipe the steps stay open, which makes them follow each silo's size."""
    if settings.recipe == "tuned":
        return settings
    return settings.model_copy(update={"train": _filled(settings.train, steps=PAPER_STEPS)})


def with_recipe(settings: Settings, task: TaskSpec) -> Settings:
    tuned, train = settings.recipe == "tuned", with_work(settings).train
    # SCAFFOLD reads gradients off plain steps, so neither the head nor the server may bend them.
    accelerated = tuned and settings.aggregator != "scaffold"
    if tuned and train.optimiser == "adamw":
        train = _filled(train, rate=ADAMW_RATES[task.kind])
    if accelerated and task.classes:
        rate = min(HEAD_RATE_PER_EXAMPLE * train.batch_size, HEAD_RATE_LIMIT)
        train = _filled(train, head_rate=rate)
    server = _filled(settings.server, optimiser="momentum" if accelerated else "mean")
    tables = {
        "train": train,
        "server": _filled(server, rate=SERVER_RATES[str(server.optimiser)]),
        "compare": _filled(settings.compare, alone=tuned),
    }
    return _filled(
        settings.model_copy(update=tables),
        schedule="linear" if tuned else "constant",
        patience=PATIENCE if tuned else 0,
        backtrack=accelerated,
        keep="best" if tuned else "last",
    )


def with_balance(settings: Settings, labels: Labels | None) -> Settings:
    """A silo with few rows of a rare class would otherwise teach the model never to name it."""
    wanted = settings.recipe == "tuned" and labels is not None and is_unbalanced(labels)
    train = _filled(settings.train, balance=BALANCE if wanted else 0.0)
    return settings.model_copy(update={"train": train})


def rate_scale(settings: Settings, round_number: int) -> float:
    """Return the factor on the silos' learning rates in a round."""
    scale = settings.rate_decay ** (round_number - 1)
    if settings.schedule == "linear":
        scale *= min(1.0, 2 * (settings.rounds - round_number + 1) / settings.rounds)
    return scale


def _filled(table: Model, **choices: Any) -> Model:
    return table.model_copy(update={k: v for k, v in choices.items() if getattr(table, k) is None})
