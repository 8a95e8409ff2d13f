"""A folder of images, with one subfolder a class, as tables of paths and labels."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from fmfl_flower.errors import FmflError
from fmfl_flower.training.inventory import Unused
from fmfl_flower.training.records import LINE
from fmfl_flower.training.split_names import TRAIN, split_of
from fmfl_flower.training.tables import Table

Parts = tuple[str, ...]

LEVELS = ("folder", "subfolder")
"""The columns in place of `label`, where either level of folders could be the classes."""


def list_images(folder: Path, images: Sequence[Path], unused: list[Unused]) -> dict[str, Table]:
    """Return a table for each split."""
    depth = len(folder.parts)
    paths = [image.parts[depth:] for image in images]
    level = _splits_level(paths)
    if level is None:
        return {TRAIN: _table(folder, paths, _class_level(paths, 0, folder.resolve().name))}
    groups: dict[str, list[Parts]] = {}
    for path in paths:
        groups.setdefault(path[level], []).append(path)
    tables: dict[str, list[Table]] = {}
    for name, members in groups.items():
        split, start = split_of(name), _class_level(members, level + 1, name)
        place = str(folder.joinpath(*members[0][: level + 1]))
        if split != TRAIN and all(len(path) < start + 2 for path in members):
            unused.append(Unused(place, "images in no class's folder"))
        elif not split:
            unused.append(Unused(place, "beside the splits, and not named as one"))
        else:
            tables.setdefault(split, []).append(_table(folder, members, start))
    return {
        split: Table(
            str(folder),
            pa.concat_tables([t.data for t in parts], promote_options="default"),
            folder,
        )
        for split, parts in tables.items()
    }


def _splits_level(paths: Sequence[Parts]) -> int | None:
    """How far down the folders of the splits lie. `train` is a class if it holds only images."""
    for level in range(min(map(len, paths))):
        names = {path[level] for path in paths}
        splits = {name: split_of(name) for name in names}
        nested = any(splits[path[level]] == TRAIN and len(path) > level + 2 for path in paths)
        if nested and (len(names) == 1 or len(set(splits.values()) - {""}) > 1):
            below = (
                _splits_level([path[level + 1 :] for path in paths]) if len(names) == 1 else None
            )
            return level if below is None else level + 1 + below
        if len(names) > 1:
            break
    return None


def _class_level(paths: Sequence[Parts], level: int, parent: str) -> int:
    """Pass the folder that unpacking an archive doubles, as in seg_train/seg_train/forest."""
    doubled = all(len(path) > level + 1 and path[level] == parent for path in paths)
    deeper = any(len(path) > level + 2 for path in paths)
    return level + 1 if doubled and (deeper or level) else level


def _table(folder: Path, paths: Sequence[Parts], level: int) -> Table:
    for path in paths:
        if len(path) < level + 2:
            raise FmflError(
                f"{folder.joinpath(*path)} has no label. Put it in a subfolder for its class."
            )
    names = ["/".join(path) for path in paths]
    labels = {"label": [path[level] for path in paths]}
    if _repeats_subfolders(paths, level):
        labels = {name: [path[level + n] for path in paths] for n, name in enumerate(LEVELS)}
    return Table(str(folder), pa.table({"image": names, **labels, LINE: names}), folder)


def _repeats_subfolders(paths: Sequence[Parts], level: int) -> bool:
    """Whether it is laid out like north/cat, north/dog, south/cat and south/dog."""
    if any(len(path) < level + 3 for path in paths):
        return False
    inner: dict[str, set[str]] = {}
    for path in paths:
        inner.setdefault(path[level], set()).add(path[level + 1])
    shared = {name for name in set.intersection(*inner.values()) if not split_of(name)}
    return len(inner) > 1 and len(shared) > 1
