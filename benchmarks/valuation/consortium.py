"""Consortia whose members' data are worth very different amounts, for known reasons."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.screening.bed import load

MEMBERS = 8
FEWEST_ROWS, MOST_ROWS = 40, 2000
VALIDATION_ROWS, TEST_ROWS = 500, 2000
WRONG_LABELS = (0.25, 0.5)  # the shares of two members' rows
COPIED, OFF_TOPIC = 0.8, 0.5  # the shares of one member's rows each


@dataclass(frozen=True)
class Rows:
    x: np.ndarray
    y: np.ndarray

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return Rows(self.x[index], self.y[index])

    def __add__(self, other):
        return Rows(np.vstack([self.x, other.x]), np.r_[self.y, other.y])


@dataclass(frozen=True)
class Consortium:
    members: tuple[Rows, ...]
    roles: tuple[str, ...]
    validation: Rows
    test: Rows
    classes: int

    def with_member(self, index, rows):
        return replace(self, members=(*self.members[:index], rows, *self.members[index + 1 :]))


def draw(data, sizes, rng, *, dirichlet=None, sole_holder=None):
    """Deal out rows in these numbers. `sole_holder` alone gets class 0, in a third of its rows."""
    everything = Rows(*load(data))
    everything = everything[rng.permutation(len(everything))]
    classes = everything.y.max() + 1
    held_out = min(VALIDATION_ROWS, len(everything) // 6), min(TEST_ROWS, len(everything) // 5)
    validation, test, pool = np.split(np.arange(len(everything)), np.cumsum(held_out))
    members = [None] * len(sizes)
    for member in np.argsort(sizes, kind="stable"):
        taste = rng.dirichlet([dirichlet] * classes) + 1e-6 if dirichlet else np.ones(classes)
        if sole_holder is not None:
            taste[0] = taste[1:].sum() / 2 if member == sole_holder else 0
        chances = taste[everything.y[pool]]
        taken = rng.choice(pool, sizes[member], replace=False, p=chances / chances.sum())
        members[member], pool = everything[taken], np.setdiff1d(pool, taken)
    roles = ("plain",) * len(sizes)
    return Consortium(tuple(members), roles, everything[validation], everything[test], classes)


def unequal(data, seed):
    """Eight members of 40 to 2,000 rows, two of them with wrong labels.

    One more mostly holds copies of a larger member's rows, one is the sole holder of a class, and
    one has off-topic rows. Who is which differs by seed and data set. Odd seeds skew the classes.
    """
    rng = np.random.default_rng([seed, *Path(data).stem.encode()])
    sizes = np.geomspace(FEWEST_ROWS, MOST_ROWS, MEMBERS).round().astype(int)
    copier = rng.integers(MEMBERS - 1)
    copied = rng.integers(copier + 1, MEMBERS)
    *mislabelled, holder, stray = rng.permutation(np.setdiff1d(range(MEMBERS), [copier, copied]))[
        :4
    ]
    dirichlet = 1.0 if seed % 2 else None
    drawn = draw(data, sizes, rng, dirichlet=dirichlet, sole_holder=holder)
    members, roles = list(drawn.members), list(drawn.roles)
    for member, share in zip(mislabelled, WRONG_LABELS, strict=True):
        members[member] = _mislabelled(members[member], share, drawn.classes, rng)
        roles[member] = "wrong labels"
    members[copier] = copying(members[copier], members[copied], COPIED)
    members[stray] = _off_topic(members[stray], rng)
    roles[copier], roles[copied] = "copier", "copied"
    roles[holder], roles[stray] = "own class", "off-topic"
    return replace(drawn, members=tuple(members), roles=tuple(roles))


def copying(own, other, share):
    """Return `own` with this share of its rows replaced by the first rows of `other`."""
    count = round(share * len(own))
    return own[count:] + other[:count]


def _mislabelled(rows, share, classes, rng):
    wrong = rng.random(len(rows)) < share
    return Rows(rows.x, (rows.y + wrong * rng.integers(1, classes, len(rows))) % classes)


def _off_topic(rows, rng):
    """Turn some rows' features about their mean: as orderly as before, but of another subject."""
    features = rows.x[:, :-1].copy()
    strays, centre = rng.random(len(rows)) < OFF_TOPIC, features.mean(axis=0)
    rotation = np.linalg.qr(rng.normal(size=(len(centre), len(centre))))[0]
    features[strays] = centre + (features[strays] - centre) @ rotation
    return Rows(np.c_[features, rows.x[:, -1]], rows.y)
