"""Finding the tables behind a path or a hub name. `datasets` maps each from disk."""

import glob
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.exceptions import DatasetGenerationError

from fmfl_flower.errors import FmflError
from fmfl_flower.training import pictures
from fmfl_flower.training.records import LINE, Record, read_csv, read_json

READERS = {
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
}
TABLE_SUFFIXES = (*READERS, ".parquet")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# train.csv and test-00001-of-00002.parquet belong to a split, and test_results.csv to none.
SPLIT_FILE = re.compile(r"(train|test|validation|valid|val|dev)([-_.]\d.*)?")
HELD_OUT = ("test", "validation", "valid", "val", "dev")
NOT_DATA = {"dataset_info.json", "dataset_infos.json"}


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    data: datasets.Dataset
    folder: Path | None
    """What the image paths in it are relative to. None on the hub, whose text is never a path."""
    _views: dict[str, datasets.Dataset] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [column for column in self.data.column_names if column != LINE]

    def cells(self, column: str, rows: Sequence[int]) -> list[Any]:
        if column not in self._views:
            self._views[column] = self.data.select_columns(column).with_format("arrow")
        return self._views[column][rows][column].to_pylist()

    def places(self, rows: Sequence[int]) -> list[str]:
        if LINE in self.data.column_names:
            return [f"{self.name}, {line}" for line in self.cells(LINE, rows)]
        return [f"{self.name}, row {row + 1}" for row in rows]


def open_source(
    source: str, *, known: Collection[str], subset: str | None = None
) -> tuple[list[Table], list[Table]]:
    """Return its training tables and its test tables. `known` are names that mark a header row."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _open_folder(path, known)
    if path.exists():
        return [_open_file(path, known)], []
    looks_local = path.suffix.lower() in TABLE_SUFFIXES or path.parent.is_dir()
    if looks_local or not HUB_NAME.fullmatch(source):
        raise FmflError(f"There is no file or folder {source}. A hub name has the form owner/name.")
    return _open_hub(source, subset)


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """In a fixed order, through links that make no loop, without what systems leave behind."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")) or path.name in NOT_DATA:
            continue
        if path.is_dir():
            if not folder.resolve().is_relative_to(path.resolve()):
                found += files_under(path, suffixes)
        elif path.suffix.lower() in suffixes:
            found.append(path)
    return found


def _open_folder(folder: Path, known: Collection[str]) -> tuple[list[Table], list[Table]]:
    files = files_under(folder, (*TABLE_SUFFIXES, *pictures.SUFFIXES))
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    if len(tables) < len(files):
        # Beside images, JSON is some tool's notes, while any other table lists the images.
        tables = [table for table in tables if table.suffix.lower() != ".json"]
        files = [file for file in files if file.suffix.lower() != ".json"]
    if not files:
        raise FmflError(f"{folder} holds no images and no CSV, JSON Lines or Parquet files.")
    splits: dict[str, list[Path]] = {}
    for file in tables or files:
        names = [*file.relative_to(folder).parts[:-1][:1], *([file.stem] if tables else [])]
        matches = filter(None, (SPLIT_FILE.fullmatch(name.lower()) for name in names))
        splits.setdefault(next((match[1] for match in matches), ""), []).append(file)
    # Without a `train` beside it, a folder of images called `test` or `valid` is a class.
    if "train" not in splits and not (tables and "" in splits):
        splits = {"train": tables or files}
    train = splits.get("train", []) + splits.get("", [])
    test = next((splits[name] for name in HELD_OUT if name in splits), [])
    if tables:
        return [_open_file(file, known) for file in train], [_open_file(f, known) for f in test]
    depth = 1 if (split_folders := len(splits) > 1) else 0
    if split_folders and "" in splits:
        raise FmflError(f"{splits[''][0]} lies beside the folder `train`. Move it into a split.")
    return [_list_images(folder, train, depth)], [_list_images(folder, test, depth)] if test else []


def _list_images(folder: Path, images: list[Path], depth: int) -> Table:
    """A class is the first folder below the split's."""
    paths = [image.relative_to(folder) for image in images]
    if all(path.parts[0].lower() == "train" for path in paths) and len(paths[0].parts) > 2:
        depth = 1
    for path in paths:
        if len(path.parts) < depth + 2:
            raise FmflError(f"{folder / path} has no label. Put it in a subfolder for its class.")
    names = [str(path) for path in paths]
    columns = {"image": names, "label": [path.parts[depth] for path in paths], LINE: names}
    return Table(str(folder), datasets.Dataset.from_dict(columns), folder)


def _open_file(path: Path, known: Collection[str]) -> Table:
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise FmflError(f"{path} is not a .csv, .jsonl or .parquet file. Save it as one of these.")
    # The copy that `datasets` maps loses its name at once, so no data is left in a cache.
    with _quiet(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            if suffix == ".parquet":
                # `datasets` would read brackets and stars in a file's name as a pattern.
                data = datasets.Dataset.from_parquet(glob.escape(str(path)), cache_dir=scratch)
            else:
                data = _spill(partial(READERS[suffix], path, known), scratch)
        except (DatasetGenerationError, pa.ArrowException, ValueError) as error:
            cause = error.__cause__ or error
            if isinstance(cause, FmflError):
                raise cause from None
            raise FmflError(f"Cannot read {path}: {cause}") from error
    return Table(str(path), data, path.parent)


def _spill(records: Callable[[], Iterator[Record]], scratch: str) -> datasets.Dataset:
    features = datasets.Features({name: datasets.Value("string") for name in next(records())})
    return datasets.Dataset.from_generator(records, features, scratch, fingerprint="records")


def _open_hub(name: str, subset: str | None) -> tuple[list[Table], list[Table]]:
    # Otherwise every load is announced to a download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise FmflError(f"{name} is no file or folder, nor did the hub give it: {cause}") from error
    train = "train" if "train" in splits else next(iter(splits))
    others = (split for split in HELD_OUT if split in splits and split != train)
    test = [split for split in others if not _hides_labels(splits[split])][:1]
    tables = [Table(f"{name} ({split})", splits[split], None) for split in (train, *test)]
    return tables[:1], tables[1:]


def _hides_labels(split: datasets.Dataset) -> bool:
    """Competitions publish their test split with -1 for every label."""
    labels = (
        name for name, kind in split.features.items() if isinstance(kind, datasets.ClassLabel)
    )
    return any(split.unique(name) == [-1] for name in labels)


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.logging.set_verbosity(verbosity)
