"""The silo's side of the game: equations (12) and (13) of the Stackelberg paper.

    join if  α·ΔL ≥ β·D + C + p

The paper's ΔL is one round's fall in loss, which is too noisy to act on and differs in scale
from model to model. Here it is a forecast: a moving average of the fall in the best held-out loss
so far, as a share of the loss at the start.
"""

from pathlib import Path

from pydantic import BaseModel, Field

from fmfl_flower.frozen import Frozen
from fmfl_flower.mechanism.evidence import Figures

# A silo that has seen nothing yet expects this share of its loss to go in a round.
FIRST_FORECAST = 0.05
SMOOTHING = 0.1


class Participation(Frozen):
    """A silo's private costs and limits. Amounts are in the federation's currency."""

    value: float | None = Field(
        default=None, ge=0, description="α: what losing the whole starting loss is worth to it."
    )
    compute_cost: float = Field(default=0.0, ge=0, description="β: cost per example and round.")
    link_cost: float = Field(default=0.0, ge=0, description="C: fixed cost of a round.")
    size: float | None = Field(default=None, gt=0, description="D; by default, as reported.")
    price_limit: float | None = Field(
        default=None,
        description="The most it pays for a round. A list price is spread over the planned rounds.",
    )
    catch_up_limit: float | None = Field(
        default=None, ge=0, description="The most for a missed round; by default the price limit."
    )
    budget: float | None = Field(default=None, ge=0, description="The most it pays in all.")
    declared: dict[str, float] = Field(default_factory=dict, description="Its types, bid if asked.")
    folder: Path | None = Field(default=None, description="Keeps its key, receipts and models.")
    operator_key: str | None = Field(default=None, description="The only operator it deals with.")

    def cost(self, *, size: float, effort: float, figures: Figures) -> float:
        """Return what a round costs it: β·D·effort + C, or q²/(1 + 2θ) under a contract."""
        if "output" in figures and "efficiency" in self.declared:
            return figures["output"] ** 2 / (1 + 2 * self.declared["efficiency"])
        return self.compute_cost * (self.size or size) * effort + self.link_cost


class Forecast(BaseModel, defer_build=True):
    """The share of its starting loss that a silo expects the next round to remove."""

    gain: float = FIRST_FORECAST
    first_loss: float | None = None
    best_loss: float | None = None
    round: int = 0

    def observe(self, loss: float, round_number: int) -> None:
        """Take in the held-out loss of the federation's model."""
        if self.first_loss and self.best_loss is not None and round_number > self.round:
            # A silo keeps every model that it bought, so a worse one takes nothing from it.
            rounds = round_number - self.round
            gain = max(0.0, self.best_loss - loss) / abs(self.first_loss) / rounds
            self.gain += (1 - (1 - SMOOTHING) ** rounds) * (gain - self.gain)
        self.first_loss = self.first_loss or loss
        self.best_loss = loss if self.best_loss is None else min(loss, self.best_loss)
        self.round = round_number


def utility(*, value: float, gain: float, cost: float, price: float) -> float:
    """Return (12), U = α·ΔL − cost − p. By (13) a silo joins where it is not negative."""
    return value * gain - cost - price
