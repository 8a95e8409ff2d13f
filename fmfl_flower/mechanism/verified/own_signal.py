"""A signal of the operator's own, which joins the built-in ones in the same test."""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from fmfl_flower.frozen import Frozen
from fmfl_flower.mechanism.evidence import Evidence, Referee, Update
from fmfl_flower.mechanism.verified.cohort import majority

Statistic = Callable[[Update, Referee | None], float | None]


class Signal(Frozen):
    """A figure for each live update, of which more is better.

    An update draws a strike if its figure is below the other silos' in that round by more than
    `margin`, and by more than their own spread allows. All but `statistic` goes in the terms.
    """

    name: str = Field(pattern=r"^[\w-]{1,40}$")
    meaning: str = Field(min_length=1, description="What a low figure shows, in plain words.")
    margin: float = Field(gt=0, description="The least shortfall that counts, in its own unit.")
    statistic: Annotated[SkipJsonSchema[Statistic | None], Field(exclude=True)] = None

    def trials(self, evidence: Evidence, *, z: float) -> dict[str, str]:
        """Return the silos that it could measure, each with the grounds for a strike or nothing."""
        assert self.statistic is not None, "the mechanism has checked that"
        figures = {
            name: float(figure)
            for name, update in evidence.live.items()
            if (figure := self.statistic(update, evidence.current)) is not None
            and math.isfinite(figure)
        }
        values = np.array(list(figures.values()))
        peers = majority(values, members=len(figures), z=z, margin=self.margin)
        if peers is None:
            return {}
        least = peers.centre - max(self.margin, peers.tolerance(z))
        others = f"others reach {peers.centre:.3g}, and {least:.3g} is allowed"
        return {
            name: f"{self.meaning} ({self.name} {figure:.3g}; {others})" if figure < least else ""
            for name, figure in figures.items()
        }
