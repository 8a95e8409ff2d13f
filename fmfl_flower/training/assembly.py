"""Joining tables, which may come from several silos, into rows with one label vocabulary."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from fmfl_flower.errors import FmflError
from fmfl_flower.training import pictures
from fmfl_flower.training.columns import Columns, categories, find_column, find_columns, known_names
from fmfl_flower.training.corpus import Corpus
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.rows import Example, Indices, Rows
from fmfl_flower.training.sources import Table, open_source
from fmfl_flower.training.task import Kind, TaskSpec

MOST_CLASSES = 100_000
IMAGES_MEASURED = 32


def assemble(settings: DataSettings, task: TaskSpec | None) -> Corpus:
    known = known_names(settings)
    tables: list[Table] = []
    held_out: list[Table] = []
    silos: dict[str, Indices] = {}
    for silo, source in (settings.silos or {"": settings.path}).items():
        train, test = open_source(source, known=known, subset=settings.subset)
        silos[silo] = _count(tables) + np.arange(_count(train))
        tables += train
        held_out += test
    if settings.test:
        whole, split = open_source(settings.test, known=known, subset=settings.subset)
        held_out = split or whole
    if not settings.silos:
        silos = _group_by(tables, settings.silo_column) if settings.silo_column else {}

    parts = _columns_of(tables, settings, task.kind if task else None)
    test_parts = _columns_of(held_out, settings, parts[0].kind)
    task = task or _describe(parts, test_parts)
    test_rows = join(test_parts, task) if test_parts else None
    columns = tuple(dict.fromkeys(part.roles for part in parts))
    return Corpus(task, join(parts, task), test_rows, silos or None, columns)


def _count(tables: Iterable[Table]) -> int:
    return sum(len(table.data) for table in tables)


def _columns_of(tables: list[Table], settings: DataSettings, kind: Kind | None) -> list[Columns]:
    parts: list[Columns] = []
    for table in tables:
        if not len(table.data):
            raise FmflError(f"{table.name} has no rows.")
        parts.append(find_columns(table, settings, kind))
        kind = parts[0].kind
    return parts


def _group_by(tables: list[Table], column: str) -> dict[str, Indices]:
    found = [categories(t, find_column(t, column, setting="data.silo_column")) for t in tables]
    silos = _vocabulary((name for names, _ in found for name in names), "silos")
    numbers = {name: number for number, name in enumerate(silos)}
    owners = np.concatenate(
        [np.array([numbers[n] for n in names])[codes] for names, codes in found]
    )
    rows = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
    return dict(zip(silos, rows, strict=True))


def _describe(parts: list[Columns], test_parts: list[Columns]) -> TaskSpec:
    kind = parts[0].kind
    if kind == "instruction-tuning":
        return TaskSpec(kind=kind)
    labels = (name for part in parts + test_parts for name in _labels(part)[0])
    classes = _vocabulary(labels, "labels")
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise FmflError(
            f"{parts[0].table.name}: a classifier needs 2 to {MOST_CLASSES:,} classes, and "
            f"{parts[0].target!r} has {len(classes):,}."
        )
    task = TaskSpec(kind=kind, classes=classes)
    if kind == "text-classification":
        return task
    rows = join(parts, task)
    sample = rows.read(np.linspace(0, len(rows) - 1, IMAGES_MEASURED).astype(np.int64))
    size = np.median([min(pictures.decode(*example).size) for example in sample])
    return task.model_copy(update={"image_size": int(size)})


def _vocabulary(names: Iterable[str], what: str) -> tuple[str, ...]:
    """Sorted, with numbers by value, so that it does not depend on the order of rows or silos."""
    ordered = sorted(
        set(names), key=lambda name: (name.zfill(20) if name.isdigit() else name, name)
    )
    spellings: dict[str, str] = {}
    for name in ordered:
        loose = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        # Single letters are exempt: `a` and `A` are two classes of handwriting.
        if len(name) > 1 and (other := spellings.setdefault(loose, name)) != name:
            raise FmflError(
                f"The {what} {other!r} and {name!r} differ only in case, spacing or a full stop. "
                "Spell them alike, or give them different names."
            )
    return tuple(ordered)


def _labels(part: Columns) -> tuple[list[str], Indices]:
    assert part.target is not None
    return categories(part.table, part.target)


def _class_numbers(part: Columns, classes: Sequence[str]) -> Indices:
    names, codes = _labels(part)
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers.get(name, -1) for name in names])[codes]
    if labels.min() < 0:
        row = int(labels.argmin())
        shown = ", ".join(classes[:20]) + (", ..." if len(classes) > 20 else "")
        raise FmflError(
            f"{part.table.places([row])[0]}: the label {names[codes[row]]!r} is not one of the "
            f"federation's classes ({shown})."
        )
    return labels


def join(parts: Sequence[Columns], task: TaskSpec) -> Rows:
    starts = np.cumsum([0, *(len(part.table.data) for part in parts)])

    def read(indices: Indices) -> list[Example]:
        owners = np.searchsorted(starts, indices, side="right") - 1
        examples: dict[int, Example] = {}
        for owner in np.unique(owners):
            wanted = indices[owners == owner]
            found = parts[owner].examples((wanted - starts[owner]).tolist())
            examples.update(zip(wanted.tolist(), found, strict=True))
        return [examples[index] for index in indices.tolist()]

    labels = None
    if task.classes and parts[0].target:
        labels = np.concatenate([_class_numbers(part, task.classes) for part in parts])
    return Rows(read, np.arange(starts[-1]), labels)
