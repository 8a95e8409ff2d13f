"""What is usual among the silos, when up to half of them cheat."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

# Honest silos' first updates differ in length by about this much, in logarithms.
USUAL_SPREAD = 0.17
PRIOR_WEIGHT = 3
# A silo is held to be this many spreads short only by doing less, within these limits.
SPREADS = 4
SHORT_LIMITS = (0.35, 0.55)
PLAINLY_EPOCHS = 0.2  # the lowest slope that the cohort allows is above this


def typical(values: Iterable[float], default: float = 0.0) -> float:
    """Return the upper median: with half the silos holding back, it is still an honest one's."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2] if ordered else default


class Lengths:
    """The lengths of updates from one model, allowing for the size of each silo.

    Under a fixed number of steps, length does not depend on size; under whole epochs it grows as
    size^b, with b up to 1. The slope b comes from the cohort itself, by Theil and Sen's method,
    and each silo gets the benefit of whichever end of its confidence interval suits it. A
    size below one example counts as one.
    """

    def __init__(
        self, norms: Mapping[str, float], sizes: Mapping[str, float], delta: float
    ) -> None:
        names = [name for name, norm in norms.items() if norm > 0]
        self._norms = np.log([norms[name] for name in names])
        self._sizes = np.log([max(sizes[name], 1) for name in names])
        self._slopes = _slope_interval(self._sizes, self._norms, delta)

    def usual(self, size: float) -> tuple[float, float]:
        """Return the usual length at this size, and the share of it below which none is honest."""
        if not self._norms.size:
            return 0.0, SHORT_LIMITS[0]
        at_size = self._at(size)
        peers = at_size.min(axis=0)
        alike = np.abs(peers - typical(peers)) < -math.log(SHORT_LIMITS[1])
        plausible = peers[alike]
        squares = plausible.size * float(at_size[:, alike].var(axis=1).min())
        spread = math.sqrt(
            (squares + PRIOR_WEIGHT * USUAL_SPREAD**2) / (plausible.size - 1 + PRIOR_WEIGHT)
        )
        limit = float(np.clip(math.exp(-SPREADS * spread), *SHORT_LIMITS))
        # Epochs come in whole batches, so one example more can double the steps.
        rounding = 2 if self._slopes[0] > PLAINLY_EPOCHS else 1
        return math.exp(np.median(plausible)), limit / rounding

    def long(self, size: float) -> float:
        """Return the length of a long but ordinary update at this size: the upper quartile.

        It is held to twice the median, or a few boosters would vouch for one another.
        """
        if not self._norms.size:
            return 0.0
        peers = np.sort(self._at(size).max(axis=0))
        last = peers.size - 1
        return math.exp(min(peers[3 * last // 4], peers[last // 2] + math.log(2)))

    def _at(self, size: float) -> np.ndarray:
        """Return each silo's log length as if it had this size, for each slope in the interval."""
        return self._norms + np.outer(self._slopes, math.log(max(size, 1)) - self._sizes)


def _slope_interval(x: np.ndarray, y: np.ndarray, delta: float) -> np.ndarray:
    """Return the lowest, likeliest and highest slope."""
    first, second = np.triu_indices(x.size, 1)
    runs, rises = x[first] - x[second], y[first] - y[second]
    # A difference that no slope from 0 to 1 comes near is cheating, and says nothing of size.
    unexplained = np.abs(rises - runs / 2) - np.abs(runs / 2)
    apart = (runs != 0) & (unexplained < -math.log(SHORT_LIMITS[1]))
    if not apart.any():
        return np.array([0.0, 0.0, 1.0])
    # Sen's interval, from the variance of Kendall's τ. Silos close in size say little.
    margin = delta / 2 * math.sqrt(2 * (2 * x.size + 5) / (9 * x.size * (x.size - 1)))
    levels = np.clip([0.5 - margin, 0.5, 0.5 + margin], 0.05, 0.95)
    slopes = rises[apart] / runs[apart]
    ends = np.quantile(slopes, levels, weights=runs[apart] ** 2, method="inverted_cdf")
    return np.clip(ends, 0, 1)
