"""Finding the tables behind a path or a hub name. Every file is read, or named as unused."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training import pictures
from fmfl_flower.training.image_folders import list_images
from fmfl_flower.training.inventory import Unused
from fmfl_flower.training.split_names import HELD_OUT, TRAIN, group_by_split, split_of
from fmfl_flower.training.tables import (
    FORMATS,
    TABLE_SUFFIXES,
    Table,
    class_names,
    open_file,
    stem_of,
    suffix_of,
)

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# What operating systems, file servers and Office leave behind.
LITTER = re.compile(
    r"\._.*|\.ds_store|~\$.*|__macosx|thumbs\.db|desktop\.ini|\$recycle\.bin|lost\+found"
    r"|system volume information|@eadir|@recycle|@recently-snapshot|#recycle|#snapshot",
    re.IGNORECASE,
)
NOT_DATA = re.compile(r"dataset[-_](infos?|dict|metadata)\.json|sample_?submission\..*", re.I)


@dataclass(frozen=True)
class HeldOut:
    """A split that could serve for testing. It is opened only if it is wanted."""

    names: list[str]
    open: Callable[[], list[Table]]


@dataclass(frozen=True)
class Source:
    train: list[Table]
    held_out: list[HeldOut] = field(default_factory=list)
    """With the best for testing first."""


def open_source(
    source: str, *, known: Collection[str], unused: list[Unused], subset: str | None = None
) -> Source:
    """`known` are names that mark a header row. Whatever is not read is added to `unused`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _open_folder(path, known, unused)
    if path.exists():
        tables = open_file(path, known, unused)
        return _from_splits(group_by_split({table: [table.sheet] for table in tables}))
    looks_local = suffix_of(path) in TABLE_SUFFIXES or path.parent.is_dir()
    if looks_local or not HUB_NAME.fullmatch(source):
        raise FmflError(f"There is no file or folder {source}. A hub name has the form owner/name.")
    return _open_hub(source, subset, unused)


def files_under(folder: Path, suffixes: Collection[str], unused: list[Unused]) -> list[Path]:
    """Return the files with these suffixes, in a fixed order."""
    found = []
    for path in _walk(folder, unused, frozenset()):
        if NOT_DATA.fullmatch(path.name):
            unused.append(Unused(str(path), "about the data, and no part of it"))
        elif (suffix := suffix_of(path)) in suffixes:
            found.append(path)
        else:
            unused.append(Unused(str(path), f"{suffix or 'no suffix'}, which is not read"))
    return found


def _walk(folder: Path, unused: list[Unused], above: frozenset[Path]) -> Iterator[Path]:
    above |= {folder.resolve()}
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        path = folder / entry.name
        if LITTER.fullmatch(entry.name):
            continue
        if entry.name.startswith("."):
            unused.append(Unused(str(path), "hidden"))
        elif entry.is_file():
            yield path
        elif not entry.is_dir():
            unused.append(Unused(str(path), "a broken link, or no plain file"))
        elif not any(parent.is_relative_to(path.resolve()) for parent in above):
            yield from _walk(path, unused, above)


def _from_splits(splits: dict[str, list[Table]]) -> Source:
    held_out = (splits[split] for split in HELD_OUT if split in splits)
    return Source(splits[TRAIN], [HeldOut([t.name for t in each], each.copy) for each in held_out])


def _open_folder(folder: Path, known: Collection[str], unused: list[Unused]) -> Source:
    files = files_under(folder, {*TABLE_SUFFIXES, *pictures.SUFFIXES}, unused)
    images = [file for file in files if file.suffix.lower() in pictures.SUFFIXES]
    tables = [file for file in files if file.suffix.lower() not in pictures.SUFFIXES]
    if not files:
        raise FmflError(f"{folder} holds no images and no {FORMATS} files.")
    in_classes = len({image.parent for image in images} - {folder}) > 1
    if in_classes:
        # Beside folders of images, JSON is some tool's notes.
        notes = {file for file in tables if file.suffix.lower() == ".json"}
        unused += [Unused(str(file), "JSON beside images") for file in sorted(notes)]
        tables = [file for file in tables if file not in notes]
    if tables:
        source = _open_tables(folder, tables, known, unused)
        # A short table that names no image, such as a list of the classes, is not the data.
        is_short = 2 * sum(map(len, source.train)) < len(images)
        if not (in_classes and is_short and not any(map(_image_columns, source.train))):
            unused += _unlisted(images, source)
            return source
        unused += [Unused(str(file), "beside images, of which it lists none") for file in tables]
    splits = list_images(folder, images, unused)
    held_out = [
        HeldOut([f"{folder} ({split})"], [splits[split]].copy)
        for split in HELD_OUT
        if split in splits
    ]
    return Source([splits[TRAIN]], held_out)


def _open_tables(
    folder: Path, files: list[Path], known: Collection[str], unused: list[Unused]
) -> Source:
    def names(file: Path) -> list[str]:
        return [*file.relative_to(folder).parts[:-1], stem_of(file)]

    def opened(files: list[Path]) -> list[Table]:
        return [table for file in files for table in open_file(file, known, unused)]

    splits = group_by_split({file: names(file) for file in files})
    sheets = _from_splits(group_by_split({t: [t.sheet] for t in opened(splits[TRAIN])}))
    held_out = [
        HeldOut(list(map(str, splits[split])), partial(opened, splits[split]))
        for split in HELD_OUT
        if split in splits
    ]
    return Source(sheets.train, held_out + sheets.held_out)


def holds_images(table: Table, column: str) -> bool:
    first = table.first(column)
    if isinstance(first, str):
        return table.folder is not None and first.strip().lower().endswith(pictures.SUFFIXES)
    return isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)


def image_path(table: Table, cell: str) -> Path:
    """A list of images that was written on Windows has backslashes."""
    return (table.folder or Path()) / cell.strip().replace("\\", "/")


def _image_columns(table: Table) -> list[str]:
    return [column for column in table.columns if holds_images(table, column)]


def _unlisted(images: list[Path], source: Source) -> list[Unused]:
    tables = list(source.train)
    if images and any(map(_image_columns, tables)):
        tables += [table for split in source.held_out for table in split.open()]
    listed = {
        os.path.abspath(image_path(table, cell))  # noqa: PTH100 (resolving every link is slow)
        for table in tables
        if images
        for column in _image_columns(table)
        if isinstance(table.first(column), str)
        for cell in table.data.column(column).drop_null().to_pylist()
    }
    return [
        Unused(str(image), "images that no table lists")
        for image in images
        if os.path.abspath(image) not in listed  # noqa: PTH100
    ]


def _open_hub(name: str, subset: str | None, unused: list[Unused]) -> Source:
    # It takes seconds to import, and local files do without it.
    import datasets

    # Otherwise every load is announced to a download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:
        raise FmflError(
            f"{name} is no file or folder, nor did the hub give it: {gist(error)}."
        ) from error
    tables = {
        split: Table(
            f"{name} ({split})",
            rows.with_format("arrow")[:],
            None,
            class_names(rows.features.to_dict()),
        )
        for split, rows in splits.items()
    }
    named_train = (split for split in tables if split_of(split) == TRAIN)
    train = tables.pop(TRAIN if TRAIN in tables else next(named_train, next(iter(tables))))
    held_out = [
        HeldOut([tables[split].name], [tables[split]].copy)
        for kind in HELD_OUT
        for split in sorted(tables, key=lambda split: split != kind)
        if split_of(split) == kind
    ]
    unused += [
        Unused(table.name, "another split")
        for split, table in tables.items()
        if split_of(split) not in HELD_OUT
    ]
    return Source([train], held_out)
