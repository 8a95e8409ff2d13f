"""Shares one data set among simulated silos, and draws the server's samples."""

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.errors import FmflError

Indices = NDArray[np.intp]

FEWEST_ROWS = 2
# Where the data allows, a silo gets this many, so that it has a row to hold out.
ENOUGH_ROWS = 10


def dirichlet(
    labels: NDArray[np.integer], *, silos: int, alpha: float, rng: np.random.Generator
) -> list[Indices]:
    """Return each silo's rows, with each class shared out by a draw from Dirichlet(α).

    This is the label skew of Hsu et al. (2019). A low α leaves some silos nothing, so in place
    of drawing again, which may never end, those short of rows get them from the largest.
    """
    if len(labels) < FEWEST_ROWS * silos:
        raise FmflError(
            f"{len(labels):,} training rows are too few for {silos:,} silos. "
            f"Set silos={max(1, len(labels) // FEWEST_ROWS)} or fewer, or bring more data"
        )
    owner = np.empty(len(labels), dtype=np.intp)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        owner[rows] = rng.choice(silos, size=len(rows), p=rng.dirichlet(np.full(silos, alpha)))
    least = min(ENOUGH_ROWS, len(labels) // silos)
    sizes = np.bincount(owner, minlength=silos)
    for poor in np.flatnonzero(sizes < least):
        while (lack := least - sizes[poor]) > 0:
            rich = sizes.argmax()
            given = min(lack, sizes[rich] - least)
            owner[rng.choice(np.flatnonzero(owner == rich), size=given, replace=False)] = poor
            sizes[rich] -= given
            sizes[poor] += given
    return np.split(np.argsort(owner, kind="stable"), np.cumsum(sizes)[:-1])


def stratified_order(strata: NDArray[np.integer], rng: np.random.Generator) -> Indices:
    """Return the rows shuffled so that every stretch of them has the strata in proportion."""
    place = np.empty(len(strata))
    by_stratum = np.argsort(strata, kind="stable")
    _, counts = np.unique(strata, return_counts=True)
    for rows in np.split(by_stratum, np.cumsum(counts)[:-1]):
        place[rows] = (rng.permutation(len(rows)) + rng.random()) / len(rows)
    return np.argsort(place, kind="stable")
