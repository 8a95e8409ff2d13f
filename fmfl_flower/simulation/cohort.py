"""Who takes part in a simulation: each silo's rows, behaviour and private types.

All of it follows from the settings and the data, so every process works out the same cohort.
Each kind of draw has its own generator: other cheaters or another mechanism meet the same silos.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fmfl_flower.app.client import seed_from, training_size
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.records import Enrolment
from fmfl_flower.settings import Settings
from fmfl_flower.settings.faults import nearest
from fmfl_flower.settings.model import DEFAULT_SILOS
from fmfl_flower.simulation.partition import Indices, dirichlet
from fmfl_flower.simulation.split import Split, restore_split, split_off, strata_of
from fmfl_flower.terminal import printable_lines
from fmfl_flower.training.fingerprints import digest

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Corpus

HONEST = "honest"
TYPES = ("value", "compute_cost", "link_cost", "efficiency", "round_time")


@dataclass(frozen=True)
class Member:
    name: str
    rows: Indices
    behaviour: str
    types: Mapping[str, float]

    def enrolment(self, known: tuple[str, ...]) -> Enrolment:
        """Return what the operator knows: the size, and the types that the game is to know."""
        return Enrolment(
            size=training_size(len(self.rows)),
            declared={name: self.types[name] for name in known if name in self.types},
            behaviour=self.behaviour,
        )


@dataclass(frozen=True)
class Cohort:
    settings: Settings
    corpus: "Corpus"
    split: Split
    members: tuple[Member, ...]

    def __str__(self) -> str:
        return f"{self.corpus.inventory}\n{self.shares}"

    @property
    def shares(self) -> str:
        """Return who holds how many rows, in words."""
        counts = Counter(member.behaviour for member in self.members)
        named = sorted(counts.keys() | self.settings.cheaters.keys(), key=lambda n: (-counts[n], n))
        mix = ", ".join(f"{counts[name]} {name}" for name in named)
        rows = sum(len(member.rows) for member in self.members)
        silos = f"{len(self.members)} silos ({mix}) hold {rows:,} rows, besides the server's."
        return f"{printable_lines(str(self.split))}\n{silos}"

    @property
    def digests(self) -> dict[str, str]:
        """Return the corpus's digests, and that of the server's own validation data."""
        own, classes = self.split.validation, self.corpus.task.classes
        if own.source != "validation":
            return self.corpus.digests
        rows = np.arange(len(own.population))
        return self.corpus.digests | {"the validation data": digest(own.population, rows, classes)}


def assemble(
    settings: Settings, corpus: "Corpus | None" = None, *, stored_split: str | None = None
) -> Cohort:
    """With the text of a run's split.json, the server and every silo hold the rows they had."""
    if corpus is None:
        from fmfl_flower.training.corpus import load_corpus

        corpus = load_corpus(settings.data)

    def rng(*purpose: str) -> np.random.Generator:
        return np.random.default_rng(seed_from(settings.seed, *purpose))

    silos = len(corpus.silos) if corpus.silos else settings.silos or DEFAULT_SILOS
    if settings.silos not in (None, silos):
        raise FmflError(f"the data names {silos} silos, but {settings.silos} are asked for")
    if stored_split is None:
        split = split_off(settings, corpus, silos=silos, rng=rng("split"))
    else:
        split = restore_split(stored_split, settings, corpus)
    if corpus.silos:
        holdings = {name: np.intersect1d(rows, split.left) for name, rows in corpus.silos.items()}
    else:
        labels, alpha = strata_of(corpus.train)[split.left], settings.partition.dirichlet
        shares = dirichlet(labels, silos=silos, alpha=alpha, rng=rng("partition"))
        holdings = {
            f"silo-{number:0{len(str(silos))}}": split.left[share]
            for number, share in enumerate(shares, start=1)
        }
    for name in sorted(settings.participation.silos.keys() - holdings.keys()):
        advice = nearest(name, holdings)
        raise FmflError(f"participation.silos: there is no silo {name!r}. {advice}")
    behaviours = rng("behaviours").permutation(cast(settings.cheaters, silos)).tolist()
    members = []
    for name, behaviour in zip(sorted(holdings), behaviours, strict=True):
        ranges = {kind: getattr(settings.participation, kind) for kind in TYPES}
        types = {kind: rng(kind, name).uniform(*bounds) for kind, bounds in ranges.items()}
        types["value"] = settings.participation.own(name).get("value", types["value"])
        members.append(Member(name, holdings[name], behaviour, types))
    return Cohort(settings, corpus, split, tuple(members))


def cast(shares: Mapping[str, float], silos: int) -> list[str]:
    """Return a behaviour for each silo: the nearest whole numbers, by largest remainder.

    Rounding never costs the honest silos a majority that the shares leave them.
    """
    exact = {name: round(shares[name] * silos, 9) for name in sorted(shares)}
    counts = {name: math.floor(number) for name, number in exact.items()}
    wanted = round(sum(exact.values()), 6)
    cheaters = min(math.floor(wanted + 0.5), (silos - 1) // 2 if 2 * wanted < silos else silos)
    by_remainder = sorted(exact, key=lambda name: counts[name] - exact[name])
    for name in by_remainder[: cheaters - sum(counts.values())]:
        counts[name] += 1
    return [*Counter(counts).elements(), *[HONEST] * (silos - cheaters)]
