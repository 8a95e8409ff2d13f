"""A guard against a learning rate that is too high for the model and the data at hand.

How far a round can safely go depends on how much the silos' gradients agree, which no default can
know. So a step that plainly raises the validation loss is taken back, and the rates are halved.
"""

from collections.abc import Callable

from fmfl_flower.training.jobs import Vector

# A rise by this share of the untuned model's loss is more than the noise between rounds.
SETBACK = 0.1
SHARES_TRIED = (1.0, 0.5, 0.25)


class Backtracking:
    def __init__(self, loss: Callable[[Vector], float], *, untuned: Vector) -> None:
        self._loss = loss
        self._tolerance = SETBACK * loss(untuned)

    def is_setback(self, adapter: Vector, proposed: Vector) -> bool:
        # Written so that a loss that is not a number is a setback too.
        return not self._loss(adapter) + self._tolerance >= self._loss(proposed)

    def shortened(self, adapter: Vector, mean: Vector) -> Vector:
        """Return the best of some shares of the plain step toward `mean`, or else no step."""
        steps = (adapter + share * (mean - adapter) for share in SHARES_TRIED)
        return min((adapter, *steps), key=self._loss)
