"""New inputs for a trained model, read as its training data was."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fmfl_flower.errors import FmflError
from fmfl_flower.terminal import printable
from fmfl_flower.training import pictures
from fmfl_flower.training.assembly import join
from fmfl_flower.training.columns import find_columns, known_names
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.inventory import Unused, listed
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.sources import files_under
from fmfl_flower.training.tables import TABLE_SUFFIXES, open_file, suffix_of
from fmfl_flower.training.task import TaskSpec

log = logging.getLogger(__name__)


def unlabelled_rows(
    paths: Sequence[Path], texts: Sequence[str], task: TaskSpec, *, column: str | None = None
) -> list[Rows]:
    """Read images, tables and folders of either, and take `texts` as they are."""
    sees = task.kind == "image-classification"
    if sees and texts:
        raise FmflError("This model classifies images. Name image files or a folder.")
    settings = DataSettings(input_column=column)
    images: list[Path] = []
    unused: list[Unused] = []
    typed = texts if task.classes else [[{"role": "user", "content": text}] for text in texts]
    found = [Rows.of(typed)] if typed else []
    for path in paths:
        files = [path]
        if path.is_dir():
            files = files_under(path, pictures.SUFFIXES if sees else TABLE_SUFFIXES, unused)
        if not files or not path.exists():
            raise FmflError(f"There is nothing for this model to read at {path}.")
        for file in files:
            if sees and suffix_of(file) not in TABLE_SUFFIXES:
                images.append(file)
                continue
            for table in open_file(file, known_names(settings), unused):
                found.append(join([find_columns(table, settings, task.kind, labelled=False)], task))
    if images:
        examples = pictures.with_ranges([(str(i), i) for i in images], task.pixel_ranges)
        found.append(Rows.of([image for _, image in examples], places=list(map(str, images))))
    if unused:
        log.warning("Not read: %s.", printable(listed([entry.name for entry in unused])))
    return found
