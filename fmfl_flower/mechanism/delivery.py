"""How much of the effort that a silo was assigned shows in its update.

An update's length grows as effort^¾: between a random walk's ½ and a straight line's 1. Each
silo's length per unit of effort is set against the cohort's median, so the measure follows the
model, the optimiser and the schedule. It needs no validation data.
"""

from collections.abc import Mapping
from statistics import median_low

import numpy as np

from fmfl_flower.mechanism.evidence import Evidence
from fmfl_flower.mechanism.protocol import State

GROWTH = 0.75


class Gauge(State):
    """`size_slope` is how length grows with a silo's size: 0 by fixed steps, more by epochs."""

    size_slope: float = 0.0

    def measure(self, evidence: Evidence, efforts: Mapping[str, float]) -> dict[str, float]:
        """Return each live update's length as a share of what its effort should have given."""
        norms = {
            name: update.norm
            for name, update in evidence.live.items()
            if update.norm > evidence.rounding and efforts.get(name, 1.0) > 0
        }
        sizes = {name: evidence.silos[name].weight or 1.0 for name in norms}
        if evidence.round == 1:
            self.size_slope = _slope(sizes, norms)
        rates = {
            name: norm / efforts.get(name, 1.0) ** GROWTH / sizes[name] ** self.size_slope
            for name, norm in norms.items()
        }
        # The lower median: of two silos, one that boosts must not make the other look idle.
        usual = median_low(rates.values()) if rates else 1.0
        return {name: rates.get(name, 0.0) / usual for name in evidence.live}


def _slope(sizes: Mapping[str, float], norms: Mapping[str, float]) -> float:
    """Return the log-log slope between the medians of the smaller and the larger half."""
    if len(sizes) < 2:
        return 0.0
    points = np.log([(sizes[name], norms[name]) for name in sorted(sizes, key=sizes.__getitem__)])
    smaller, larger = (np.median(half, axis=0) for half in np.array_split(points, 2))
    run, rise = larger - smaller
    return float(np.clip(rise / run, 0, 1)) if run > 0 else 0.0
