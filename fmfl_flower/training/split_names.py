"""Which files, folders or sheets are a data set's splits, going by their names."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

Item = TypeVar("Item")

TRAIN = "train"
# In the order in which they are taken for testing.
HELD_OUT = ("test", "validation")
WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
}
# These mean a split even with no `train` beside them, unlike `dev.csv` or `test_results.csv`.
UNMISTAKABLE = re.compile(r"(test|validation|val)([-_.]\d.*)?", re.IGNORECASE)


def split_word(name: str) -> str:
    """Return the word for a split in a name such as `seg_train` or `TestSet`, if it has one."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = [re.sub("(set|data)$", "", word.lower()) for word in words]
    found = [word for word in found if word in WORDS]
    return found[0] if len({WORDS[word] for word in found}) == 1 else ""


def split_of(name: str) -> str:
    return WORDS.get(split_word(name), "")


def group_by_split(names: Mapping[Item, Sequence[str]]) -> dict[str, list[Item]]:
    """Group tables, each given with the names on its path. Those of no split are for training."""
    words = {item: next(filter(None, map(split_word, path)), "") for item, path in names.items()}
    present = set(words.values())
    # Among hr.csv and sales.csv, training.csv and dev.csv are two more departments.
    has_train = TRAIN in present or ("training" in present and "" not in present)
    splits: dict[str, list[Item]] = {}
    for item, path in names.items():
        certain = any(UNMISTAKABLE.fullmatch(name) for name in path)
        split = WORDS.get(words[item], TRAIN) if has_train or certain else TRAIN
        splits.setdefault(split, []).append(item)
    return splits if TRAIN in splits else {TRAIN: list(names)}
