"""A study's file, and the runs that it stands for."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.settings import Settings
from fmfl_flower.settings.faults import explain, nearest
from fmfl_flower.settings.sources import anchored, merged, parse_overrides, read_toml, validated
from fmfl_flower.study.measures import MEASURES

Size = Literal["small", "full"]
Tree = dict[str, Any]

MOST_RUNS = 100_000
PAPERS_RECIPE = {"recipe": "paper"}


class Procedure(Frozen):
    """The `study` keys, which may stand wherever a run's settings do."""

    linear_head: bool = Field(
        default=False, description="Train only a linear head, on the frozen model's features."
    )
    rows: int = Field(default=6000, ge=100, description="The training rows under `linear_head`.")
    tasks: int = Field(default=1, ge=1, le=1000, description="Runs that share their reputations.")
    tampered: float = Field(
        default=0.0, ge=0, le=1, description="The share of silos that raise their stored scores."
    )
    degree: float = Field(default=1.0, ge=0, le=1, description="How far toward 1 they raise them.")
    chain: bool = Field(default=False, description="Keep the records on a local test chain too.")

    @model_validator(mode="after")
    def _records_exist(self) -> Self:
        if self.tasks == 1 and (self.tampered or self.chain):
            raise ValueError("tampering and the chain act between tasks: set study.tasks above 1")
        return self


class Design(Frozen):
    """`grid` maps each axis to its labelled choices, and each choice to the settings it makes."""

    title: str = Field(min_length=1)
    measures: tuple[str, ...] = Field(min_length=1)
    seeds: tuple[int, ...] = Field(default=(0, 1, 2), min_length=1)
    settings: Tree = Field(default_factory=dict)
    small: Tree = Field(default_factory=dict)
    full: Tree = Field(default_factory=dict)
    grid: dict[str, dict[str, Tree]] = Field(min_length=1)

    @field_validator("measures")
    @classmethod
    def _known_measures(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in MEASURES:
                raise ValueError(f"{name!r} is not a measure. {nearest(name, MEASURES)}")
        return names


@dataclass(frozen=True)
class Trial:
    """One cell of the grid at one seed."""

    labels: Mapping[str, str]
    settings: Settings
    procedure: Procedure

    @property
    def key(self) -> str:
        """Names the trial by all that decides its result, so that an edit reruns only its own."""
        facts = self.settings.model_dump_json() + self.procedure.model_dump_json()
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def __str__(self) -> str:
        return ", ".join([*self.labels.values(), f"seed {self.settings.seed}"])


@dataclass(frozen=True)
class Study:
    design: Design
    size: Size
    trials: Sequence[Trial]


def load_study(
    file: Path,
    *,
    size: Size = "small",
    overrides: Sequence[str] = (),
    data: Mapping[str, str] | None = None,
    only: Sequence[str] = (),
    seeds: Sequence[int] = (),
) -> Study:
    """Return a study with every trial's settings checked.

    Later layers win: `settings`, the size's table, each axis in turn, then `overrides`. `data`
    replaces data sets by name, and `only` narrows each axis that has any of those labels.
    """
    if not file.is_file():
        raise FmflError(f"there is no study file {file}")
    try:
        design = Design.model_validate(read_toml(file))
    except ValidationError as error:
        raise FmflError(f"{file}: {explain(error, Design)}") from None
    axes = _narrowed(design.grid, only)
    seeds = list(dict.fromkeys(seeds or design.seeds))
    if not 0 < (runs := len(seeds) * prod(map(len, axes.values()))) <= MOST_RUNS:
        raise FmflError(f"{file} has {runs:,} runs, where 1 to {MOST_RUNS:,} are allowed")
    changes = anchored(parse_overrides(overrides), Path.cwd())
    trials, unused = [], dict(data or {})
    for chosen, seed in product(product(*axes.values()), seeds):
        labels = dict(zip(axes, chosen, strict=True))
        choices = [design.grid[axis][label] for axis, label in labels.items()]
        tree = reduce(merged, [PAPERS_RECIPE, design.settings, getattr(design, size), *choices])
        source = tree.get("data")
        if data and isinstance(source, dict) and (name := str(source.get("path"))) in data:
            unused.pop(name, None)
            tree = merged(tree, anchored({"data": {"path": data[name]}}, Path.cwd()))
        tree = merged(anchored(tree, file.absolute().parent), changes)
        if "seed" in tree:
            raise FmflError("a study's seeds come from its list `seeds`, or from --seed")
        trials.append(_trial(labels, tree | {"seed": seed}))
    if data and len(unused) == len(data):
        raise FmflError(f"--data: {file} uses none of {', '.join(data)}")
    return Study(design, size, trials)


def _narrowed(grid: Mapping[str, Tree], only: Sequence[str]) -> dict[str, list[str]]:
    labels = [label for choices in grid.values() for label in choices]
    for label in only:
        if label not in labels:
            raise FmflError(f"--only: {label!r} is not in the grid. {nearest(label, labels)}")
    return {
        axis: [label for label in choices if label in only] or list(choices)
        for axis, choices in grid.items()
    }


def _trial(labels: Mapping[str, str], tree: Tree) -> Trial:
    where = ", ".join(labels.values())
    try:
        procedure = Procedure.model_validate(tree.pop("study", {}))
        return Trial(labels, validated(tree), procedure)
    except ValidationError as error:
        raise FmflError(f"{where}: {explain(error, Procedure, table='study')}") from None
    except FmflError as error:
        raise FmflError(f"{where}: {error}") from None
