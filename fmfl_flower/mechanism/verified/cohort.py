"""What is usual among the silos, and how far from it an honest silo may lie."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fmfl_flower.mechanism.evidence import Vector

# An update's norm grows as size^slope: not at all under fixed steps, in proportion under whole
# epochs, and faster while momentum builds up.
SLOPES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


def typical(values: Iterable[float], default: float = 0.0) -> float:
    """Return the upper median: with half the silos holding back, it is still an honest one's."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2] if ordered else default


@dataclass(frozen=True)
class Peers:
    """A figure's centre and standard deviation among `count` silos."""

    centre: float
    spread: float
    count: int

    @classmethod
    def of(cls, figures: Sequence[float] | Vector) -> "Peers | None":
        if len(figures) < 2:
            return None
        return cls(float(np.mean(figures)), float(np.std(figures, ddof=1)), len(figures))

    def tolerance(self, z: float) -> float:
        """Return z standard deviations, widened as Student's t is to first order (Fisher, 1925)."""
        return z * (1 + (z**2 + 1) / (4 * self.count)) * self.spread


def majority(figures: Vector, *, members: int, z: float, margin: float) -> Peers | None:
    """Return the silos that are alike in a figure, if they are more than half of all `members`.

    They lie within half a tolerance of the typical figure: half of `margin`, or z/2 deviations.
    """
    if figures.size < 2:
        return None
    gaps = np.abs(figures - typical(figures))
    alike = gaps <= margin / 2
    while peers := Peers.of(figures[alike]):
        wider = alike | (gaps <= z / 2 * peers.spread)
        if wider.sum() == peers.count:
            return peers if 2 * peers.count > members else None
        alike = wider
    return None


@dataclass(frozen=True)
class Fit:
    """Log norms, less `slope` times the log sizes, and the range of those sizes."""

    slope: float
    peers: Peers
    smallest: float
    largest: float

    def usual(self, size: float) -> tuple[float, float]:
        """Return the lowest and highest log norm that may be the usual one at this size.

        Beyond the sizes of the peers, the slope may be steeper.
        """
        log_size = math.log(max(size, 1))
        nearest = min(max(log_size, self.smallest), self.largest)
        known = self.peers.centre + self.slope * nearest
        beyond = (log_size - nearest) * max(1.0, min(2 * self.slope, SLOPES[-1]))
        return known + min(beyond, 0), known + max(beyond, 0)


def fits(
    norms: Vector, sizes: Vector, *, members: int, z: float, margin: float, delta: float
) -> list[Fit]:
    """Return each way in which norm may grow with size: the likelihood interval of the slope."""
    log_norms, log_sizes = np.log(norms), np.log(np.maximum(sizes, 1))
    found = []
    for slope in SLOPES:
        figures = log_norms - slope * log_sizes
        if peers := majority(figures, members=members, z=z, margin=margin):
            nearest = log_sizes[np.argsort(np.abs(figures - peers.centre))[: peers.count]]
            found.append(Fit(slope, peers, float(nearest.min()), float(nearest.max())))
    least = min((fit.peers.spread for fit in found), default=0.0)
    found = [f for f in found if f.peers.spread <= least * math.exp(delta**2 / 2 / f.peers.count)]
    most = max((fit.peers.count for fit in found), default=0)
    # A slope that fits only by leaving a silo out is no rival. The rest move what is usual at a
    # size, and the best of them tells how far silos differ.
    found = [fit for fit in found if fit.peers.count == most]
    least = min((fit.peers.spread for fit in found), default=0.0)
    return [replace(fit, peers=replace(fit.peers, spread=least)) for fit in found]
