"""The one sequential test, and how its level is spent.

Each signal keeps an e-process against "this silo is honest". By Ville's inequality their mean ever
reaches 2/level with a chance of at most level/2 (Ramdas et al., 2023, "Game-theoretic statistics
and safe anytime-valid inference"). That holds for a silo that draws a strike with a chance of at
most Φ(−δ) in each trial. The other half of the level covers the honest silos that are so unlike
their peers that they draw more, and it fixes the tolerance.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Marks = NDArray[np.bool_]

STAKE = 0.8  # the share of the evidence that is bet on a strike, and lost without one
LONGEST_SPELL = 4
# Rounds on and rounds off, with at least half of them off.
TIMETABLES = np.array(
    [(on, off) for off in range(1, LONGEST_SPELL + 1) for on in range(1, off + 1)]
)
SLIP = 0.02  # the chance that a silo departs from its timetable in a round


@dataclass(frozen=True, kw_only=True)
class SequentialTest:
    level: float
    delta: float
    signals: int

    @property
    def limit(self) -> float:
        """The mean e-value at which a silo is suspended."""
        return 2 / self.level

    @property
    def z(self) -> float:
        """The tolerance, in standard deviations of the peers' figures.

        Let a figure be a silo's lasting trait plus noise, both normal. Whatever their variances,
        a silo draws too many strikes only if its trait lies √(z² − δ²) deviations out.
        """
        return math.hypot(NormalDist().inv_cdf(self.level / 2 / self.signals), self.delta)

    def bet(self, evidence: float, *, trial: int, strike: bool) -> float:
        """Return the e-value after trial 1, 2 and so on. Cheating may begin at any of them."""
        chance = NormalDist().cdf(-self.delta)
        return (evidence + 1 / (trial * (trial + 1))) * (1 - STAKE + STAKE * strike / chance)


def timetable_evidence(
    rounds: NDArray[np.integer], absent: Marks, *, earlier_arrivals: int
) -> float:
    """Return the e-value of "it keeps a timetable" against "its connection fails by chance".

    Chance is any Markov chain in which absence makes further absence no less likely, so neither
    frequent nor long outages are evidence. The ratio is taken against the likeliest such chain
    (Wasserman et al., 2020, "Universal inference"). A timetable may begin at any arrival.
    """
    evidence = 0.0
    on, off = TIMETABLES.T[..., None]
    for number, start in enumerate(arrivals(absent), earlier_arrivals + 1):
        marks = absent[start + 1 :]
        expected = (rounds[start + 1 :] - rounds[start]) % (on + off) >= on
        slips = np.sum(expected != marks, axis=1)
        timetable = slips * math.log(SLIP) + (marks.size - slips) * math.log1p(-SLIP)
        ratios = np.exp(timetable - _likeliest_chance(absent[start:-1], marks))
        evidence += float(ratios.mean()) / (number * (number + 1))
    return evidence


def arrivals(absent: Marks) -> NDArray[np.integer]:
    return np.flatnonzero(~absent & np.append(True, absent[:-1]))


def _likeliest_chance(before: Marks, after: Marks) -> float:
    groups = [after[before], after[~before]]
    if not all(group.size for group in groups) or groups[0].mean() < groups[1].mean():
        groups = [after]
    counts = [(n, g.size) for g in groups for n in (int(g.sum()), int((~g).sum())) if n]
    return sum(count * math.log(count / total) for count, total in counts)
