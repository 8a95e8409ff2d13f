"""A user's data as rows with one label vocabulary. Loads no torch."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from fmfl_flower.errors import FmflError
from fmfl_flower.training.data_settings import DIGITS, DataSettings
from fmfl_flower.training.rows import Indices, Rows
from fmfl_flower.training.task import Kind, TaskSpec

IMAGES: Kind = "image-classification"


@dataclass(frozen=True, eq=False)
class Corpus:
    task: TaskSpec
    train: Rows
    test: Rows | None
    silos: dict[str, Indices] | None
    """Each real silo's rows of `train`, if the data names silos."""
    columns: tuple[str, ...] = ()
    """Which columns were read, in words: once for each way in which the tables name them."""


def load_corpus(settings: DataSettings, task: TaskSpec | None = None) -> Corpus:
    """Read the data. Given a `task`, as at a real silo, the labels must be among its classes."""
    if settings.path == DIGITS and not settings.silos:
        return _digits(settings, task)
    # The demo does without `datasets`, which takes seconds to import.
    from fmfl_flower.training.assembly import assemble

    return assemble(settings, task)


def _digits(settings: DataSettings, task: TaskSpec | None) -> Corpus:
    """The 1,797 handwritten digits of Alpaydin and Kaynak that ship with scikit-learn."""
    from sklearn.datasets import load_digits

    if settings != DataSettings(task=settings.task) or settings.task not in (None, IMAGES):
        raise FmflError("data.path is still the demo's `digits`. Set it to your data.")
    own = TaskSpec(kind=IMAGES, classes=tuple("0123456789"), image_size=8)
    if task and (task.kind, task.classes) != (own.kind, own.classes):
        raise FmflError("The data is the demo's `digits`, which does not fit this task.")
    digits = load_digits()
    grey = np.round(digits.images * (255 / 16)).astype(np.uint8)
    rows = Rows.of([Image.fromarray(image) for image in grey], digits.target)
    return Corpus(task or own, rows, None, None)
