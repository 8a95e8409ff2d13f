"""Reading the validation loss: when to stop, and what to tell the user about the ending.

`losses` holds the loss of the untuned model, and then that of each round. For a classifier it is
the Brier score, which doubles from an even guess to confident answers at random.
"""

from collections.abc import Sequence

import numpy as np

from fmfl_flower.settings import Settings

# Momentum can overshoot for a round, so divergence must last.
DIVERGED_FACTOR, DIVERGED_ROUNDS = 1.5, 2
# The fall in loss over the last quarter of the rounds that is worth more of them.
STILL_IMPROVING = 0.1
LOWER_THE_RATE = (
    "The learning rate is probably too high: lower train.rate, and train.head_rate if you set it. "
    "Screening cannot tell honest silos from cheaters in such a run."
)


def reason_to_stop(losses: Sequence[float], settings: Settings) -> str:
    """Return why no further round is worth running, or nothing."""
    if not settings.patience or len(losses) < 2:
        return ""
    if has_diverged(losses) and not settings.backtrack:
        return "training diverged"
    if len(losses) - 2 - int(np.argmin(losses[1:])) >= settings.patience:
        return f"the model did not improve for {settings.patience} rounds"
    return ""


def has_diverged(losses: Sequence[float]) -> bool:
    latest = losses[1:][-DIVERGED_ROUNDS:]
    return len(latest) == DIVERGED_ROUNDS and min(latest) > DIVERGED_FACTOR * losses[0]


def remarks(losses: Sequence[float], *, halvings: int) -> list[str]:
    """Return what the user should know about how training went."""
    if not halvings:
        return _ending(losses)
    times = {1: "once", 2: "twice"}.get(halvings, f"{halvings} times")
    halved = (
        f"The learning rates were halved {times}, because a step raised the validation loss. A "
        "lower train.rate would avoid that, unless a silo's updates were the cause."
    )
    return [*_ending(losses), halved]


def choice(losses: Sequence[float], *, kept: int) -> list[str]:
    """Explain why the run kept a model that is not its last."""
    if len(losses) <= kept + 1 or kept < 1:
        return []
    return [
        f"The models after round {kept} did worse on the validation data, so that round's was "
        "kept. If that came early in the run, the members have too few rows for so many rounds."
    ]


def _ending(losses: Sequence[float]) -> list[str]:
    if len(losses) < 2:
        return []
    if has_diverged(losses):
        return [f"Training diverged: it ended far worse than the untuned model. {LOWER_THE_RATE}"]
    if min(losses[1:]) >= losses[0]:
        return [f"No round improved on the untuned model. {LOWER_THE_RATE}"]
    lately = max(1, (len(losses) - 1) // 4)
    before = min(losses[:-lately])
    if (fall := 1 - losses[-1] / before if before else 0) > STILL_IMPROVING:
        rounds = "round" if lately == 1 else f"{lately} rounds"
        return [
            f"The model was still improving: its error on the validation data fell by "
            f"{fall:.0%} in the last {rounds}. More rounds should give a better one."
        ]
    return []
