"""Joining tables, which may come from several silos, into rows with one label vocabulary."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fmfl_flower.errors import FmflError
from fmfl_flower.training import labels, pictures
from fmfl_flower.training.columns import (
    TUNING,
    Columns,
    find_column,
    find_columns,
    known_names,
    lacks_targets,
)
from fmfl_flower.training.corpus import Corpus
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.inventory import FileRead, Provenance, Unused, listed
from fmfl_flower.training.labels import MOST_CLASSES, Categories
from fmfl_flower.training.records import plain
from fmfl_flower.training.rows import Example, Indices, Rows
from fmfl_flower.training.sources import HeldOut, Source, open_source
from fmfl_flower.training.tables import Table
from fmfl_flower.training.task import Kind, TaskSpec

IMAGES_MEASURED = 32


def assemble(settings: DataSettings, task: TaskSpec | None) -> Corpus:
    unused: list[Unused] = []
    notes: list[str] = []
    held, test_parts = _open(settings, task.kind if task else None, unused)
    parts = [part for each in held.values() for part in each]
    found = {part: _labels(part) for part in parts + test_parts if part.kind != TUNING}
    if task is None:
        task = _describe(parts, found, notes, trusted=settings.task is not None)

    def rows(parts: list[Columns]) -> Rows:
        numbers = [found[part].numbers(task.classes) for part in parts if task.classes]
        return join(parts, task, np.concatenate(numbers) if numbers else None)

    silos = None
    if settings.silos:
        sizes = [sum(len(part.table) for part in each) for each in held.values()]
        silos = dict(zip(held, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True))
    elif settings.silo_column:
        silos = _group_by([part.table for part in parts], settings.silo_column, notes)
    files = [
        _record(part, settings, silo=silo or None) for silo, each in held.items() for part in each
    ]
    files += [_record(part, settings, test=True) for part in test_parts]
    used = {file.name for file in files}
    left = tuple(dict.fromkeys(entry for entry in unused if entry.name not in used))
    test = rows(test_parts) if test_parts else None
    return Corpus(task, rows(parts), test, silos, Provenance(tuple(files), left, tuple(notes)))


def _open(
    settings: DataSettings, kind: Kind | None, unused: list[Unused]
) -> tuple[dict[str, list[Columns]], list[Columns]]:
    """Return each source's tables for training, and all the tables for testing."""

    def opened(path: str) -> Source:
        return open_source(path, known=known_names(settings), unused=unused, subset=settings.subset)

    def columns(tables: list[Table]) -> list[Columns]:
        nonlocal kind
        parts = []
        for table in tables:
            if not len(table) and any(tables):
                unused.append(Unused(table.name, "no rows"))
                continue
            parts.append(find_columns(table, settings, kind))
            kind = parts[-1].kind
        return parts

    held: dict[str, list[Columns]] = {}
    test: list[Table] = []
    for silo, path in (settings.silos or {"": settings.path}).items():
        source = opened(path)
        held[silo] = columns(source.train)
        if settings.test:
            names = (name for split in source.held_out for name in split.names)
            unused += [Unused(name, "data.test takes its place") for name in names]
        else:
            test += _choose_test(source.held_out, held[silo][0], unused)
    if settings.test:
        source, like = opened(settings.test), next(iter(held.values()))[0]
        test = _choose_test(source.held_out, like, unused) or source.train
        if all(lacks_targets(table, like) for table in test):
            raise FmflError(f"{settings.test} (data.test) has no labels or responses to test on.")
        if test is not source.train:
            unused += [Unused(table.name, "data.test's training split") for table in source.train]
        held = {silo: _apart(parts, test) for silo, parts in held.items()}
    return held, columns(test)


def _apart(parts: list[Columns], test: list[Table]) -> list[Columns]:
    """A file that data.test names is not trained on, even if it lies in the training folder."""
    files = {Path(table.name).resolve() for table in test}
    return [part for part in parts if Path(part.table.name).resolve() not in files] or parts


def _choose_test(splits: list[HeldOut], like: Columns, unused: list[Unused]) -> list[Table]:
    chosen: list[Table] = []
    for split in splits:
        reason = "another split serves for testing"
        if not chosen:
            tables = split.open()
            if not all(lacks_targets(table, like) for table in tables):
                chosen = tables
                continue
            reason = "a split without labels"
        unused += [Unused(name, reason) for name in split.names]
    return chosen


def _record(
    part: Columns, settings: DataSettings, *, silo: str | None = None, test: bool = False
) -> FileRead:
    table = part.table
    silo_column = [c for c in table.columns if plain(c) == plain(settings.silo_column or "(none)")]
    used = (*part.inputs, *filter(None, [part.target]), *silo_column)
    others = tuple(column for column in table.columns if column not in used)
    return FileRead(
        table.name, len(table), silo, test, part.roles, used, others, tuple(table.skipped)
    )


def _group_by(tables: list[Table], column: str, notes: list[str]) -> dict[str, Indices]:
    found = [Categories.of(t, find_column(t, column, setting="data.silo_column")) for t in tables]
    silos = labels.vocabulary(found, "silos", notes)
    owners = np.concatenate([names.numbers(silos) for names in found])
    rows = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
    return dict(zip(silos, rows, strict=True))


def _labels(part: Columns) -> Categories:
    assert part.target is not None
    found = Categories.of(part.table, part.target)
    labels.require_whole_rows(part, found)
    labels.require_no_total(part, found)
    return found


def _describe(
    parts: list[Columns], found: dict[Columns, Categories], notes: list[str], *, trusted: bool
) -> TaskSpec:
    """`trusted` says that the user named the task, so that the labels are classes as they are."""
    kind, columns = parts[0].kind, list(found.values())
    if kind == TUNING:
        return TaskSpec(kind=kind)
    sees = kind == "image-classification"
    # Folders, unlike cells, were made to be classes.
    if not trusted and not Path(parts[0].table.name).is_dir():
        labels.require_classes(columns, kind)
    classes = labels.vocabulary(columns, "labels", notes, letters=sees)
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise FmflError(
            f"{parts[0].table.name}: a classifier needs 2 to {MOST_CLASSES:,} classes, and "
            f"{parts[0].target!r} has {len(classes):,} ({listed(classes, most=3)})."
        )
    labels.compare_tables(columns, notes)
    labels.note_placeholders(classes, notes)
    task = TaskSpec(kind=kind, classes=classes)
    if not sees:
        return task
    rows = join(parts, task)
    sample = rows.read(np.linspace(0, len(rows) - 1, IMAGES_MEASURED).astype(np.int64))
    size = np.median([min(pictures.decode(*example).size) for example in sample])
    ranges = pictures.measure_ranges(rows)
    return task.model_copy(update={"image_size": int(size), "pixel_ranges": ranges})


def join(parts: Sequence[Columns], task: TaskSpec, classes: Indices | None = None) -> Rows:
    starts = np.cumsum([0, *(len(part.table) for part in parts)])

    def read(indices: Indices) -> list[Example]:
        owners = np.searchsorted(starts, indices, side="right") - 1
        examples: dict[int, Example] = {}
        for owner in np.unique(owners):
            wanted = indices[owners == owner]
            found = parts[owner].examples((wanted - starts[owner]).tolist())
            examples.update(zip(wanted.tolist(), found, strict=True))
        return pictures.with_ranges([examples[i] for i in indices.tolist()], task.pixel_ranges)

    return Rows(read, np.arange(starts[-1]), classes)
