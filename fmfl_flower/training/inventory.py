"""What was read from a user's data and what was not, as data and in words."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fmfl_flower.terminal import printable

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Corpus

Value = TypeVar("Value")

MOST_LINES = 12
LONGEST_NAME = 160


@dataclass(frozen=True)
class FileRead:
    """A file, a sheet, a folder of images or a split on the hub."""

    name: str
    rows: int
    silo: str | None
    test: bool
    roles: str
    """What is learnt from what, in words."""
    used_columns: tuple[str, ...]
    unused_columns: tuple[str, ...]
    skipped_lines: tuple[str, ...]


@dataclass(frozen=True)
class Unused:
    name: str
    reason: str


@dataclass(frozen=True)
class Provenance:
    files: tuple[FileRead, ...] = ()
    unused: tuple[Unused, ...] = ()
    notes: tuple[str, ...] = ()

    def without_test(self) -> "Provenance":
        reason = "a test split, which only a simulation uses"
        tests = (Unused(file.name, reason) for file in self.files if file.test)
        training = tuple(file for file in self.files if not file.test)
        return Provenance(training, (*self.unused, *tests), self.notes)


@dataclass(frozen=True)
class Inventory:
    kind: str
    provenance: Provenance
    rows: int
    test_rows: int
    classes: Mapping[str, int]
    """Each class's rows for training."""
    unused_turn_fields: tuple[str, ...]
    repeats: Mapping[str, int]
    """For each silo with any, the rows that repeat an earlier one. Without silos, under ""."""
    repeats_between_silos: int
    conflicts: int
    """The inputs that occur under more than one label."""
    test_rows_in_training: int

    def __str__(self) -> str:
        lines = [*self._files(), *self._columns(), *self._classes(), *self._repeats()]
        lines += [*self._unused(), *self.provenance.notes]
        here = f"{Path.cwd()}{os.sep}"
        return "\n".join(printable(line.replace(f" {here}", " ")) for line in lines)

    def _files(self) -> Iterator[str]:
        tests = f" and {counted(self.test_rows, 'test row')}" * bool(self.test_rows)
        yield f"Read {counted(self.rows, 'row')}{tests} for {self.kind}."
        files = self.provenance.files
        groups = _grouped((("test" if f.test else f.silo or "training"), f) for f in files)
        lines = [
            f"  {owner}: " + listed([f"{file.name} ({counted(file.rows, 'row')})" for file in own])
            for owner, own in groups.items()
        ]
        yield from _shortened(lines)

    def _columns(self) -> Iterator[str]:
        files = self.provenance.files
        if roles := list(dict.fromkeys(file.roles for file in files)):
            yield f"The model learns {', or '.join(roles[:MOST_LINES])}."
        yield from _shortened(
            [
                f"Columns not used: {listed(list(map(repr, columns)), most=MOST_LINES)}"
                + (f" in {listed(names, most=3)}." if len(names) < len(files) else ".")
                for columns, names in _grouped((f.unused_columns, f.name) for f in files).items()
                if columns
            ]
        )
        if fields := self.unused_turn_fields:
            yield f"Fields of turns not used: {listed(list(map(repr, fields)), most=MOST_LINES)}."
        skipped = [f"{what} in {file.name}" for file in files for what in file.skipped_lines]
        if skipped:
            yield f"Lines not used: {listed(skipped)}."

    def _classes(self) -> Iterator[str]:
        if not self.classes:
            return
        largest_first = sorted(self.classes, key=lambda name: -self.classes[name])
        shown = [f"{_cut(name)!r} ({self.classes[name]:,})" for name in largest_first]
        # A misspelt label is among the rarest, so both ends are shown.
        if (half := MOST_LINES // 2) < len(shown) - half - 1:
            shown[half:-half] = [f"{len(shown) - 2 * half:,} more"]
        yield f"{len(self.classes):,} classes: {', '.join(shown)}."
        if untaught := [repr(name) for name, count in self.classes.items() if not count]:
            yield f"Classes with no rows to train on: {listed(untaught)}."

    def _repeats(self) -> Iterator[str]:
        where = listed([f"{count:,} in {silo}" for silo, count in self.repeats.items() if silo])
        within = f"within a silo ({where})" if where else "within the training data"
        counts = {
            within: sum(self.repeats.values()),
            "between silos": self.repeats_between_silos,
            "between training and test": self.test_rows_in_training,
        }
        found = ", ".join(f"{count:,} {place}" for place, count in counts.items() if count)
        yield f"Repeated rows: {found or 'none'}."
        if self.conflicts:
            yield f"Inputs that occur under more than one label: {self.conflicts:,}."

    def _unused(self) -> Iterator[str]:
        groups = _grouped((entry.reason, entry.name) for entry in self.provenance.unused)
        lines = [f"Not used ({reason}): {_by_folder(names)}." for reason, names in groups.items()]
        yield from _shortened(lines)


def take_inventory(corpus: "Corpus") -> Inventory:
    train, test = corpus.train, corpus.test
    keys = train.fingerprints.loose
    distinct, groups = np.unique(keys, return_inverse=True)
    silos = corpus.silos or {"": np.arange(len(train))}
    repeats = {name: len(rows) - len(np.unique(keys[rows])) for name, rows in silos.items()}
    counts, conflicts = [], 0
    if (classes := corpus.task.classes) and train.labels is not None:
        counts = np.bincount(train.labels, minlength=len(classes)).tolist()
        pairs = np.unique(groups * len(classes) + train.labels)
        conflicts = int(np.sum(np.bincount(pairs // len(classes)) > 1))
    return Inventory(
        kind=corpus.task.kind,
        provenance=corpus.provenance,
        rows=len(train),
        test_rows=len(test or ()),
        classes=dict(zip(classes, counts, strict=False)),
        unused_turn_fields=tuple(sorted(train.fingerprints.unused_fields)),
        repeats={name: count for name, count in repeats.items() if count},
        repeats_between_silos=len(train) - len(distinct) - sum(repeats.values()),
        conflicts=conflicts,
        test_rows_in_training=int(np.isin(test.fingerprints.loose, distinct).sum()) if test else 0,
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], *, most: int = 6) -> str:
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(map(_cut, names[:most])) + more


def _cut(name: str) -> str:
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def _by_folder(names: Sequence[str]) -> str:
    """Count a folder's files if they are many, so that they do not hide another folder's."""
    shown: list[str] = []
    for folder, files in _grouped((Path(name).parent, name) for name in names).items():
        shown += (
            files if len(files) <= 4 else [f"{files[0]} and {len(files) - 1:,} more in {folder}"]
        )
    return listed(shown, most=MOST_LINES)


def _grouped(pairs: Iterable[tuple[object, Value]]) -> dict:
    groups: dict[object, list[Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def _shortened(lines: list[str]) -> list[str]:
    more = [f"  and {len(lines) - MOST_LINES:,} more"] * (len(lines) > MOST_LINES)
    return lines[:MOST_LINES] + more
