"""A user's data as rows with one label vocabulary. Loads no torch."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from PIL import Image

from fmfl_flower.errors import FmflError
from fmfl_flower.training.data_settings import DIGITS, DataSettings
from fmfl_flower.training.fingerprints import digest
from fmfl_flower.training.inventory import Inventory, Provenance, take_inventory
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
    provenance: Provenance = field(default_factory=Provenance)

    @cached_property
    def inventory(self) -> Inventory:
        """What was read, and what was not. This reads every row."""
        return take_inventory(self)

    @cached_property
    def digests(self) -> dict[str, str]:
        """A digest of each part's rows, labels and order, under a name that suits a message."""
        everything = {"the training data": np.arange(len(self.train))}
        parts = {f"silo {name}": rows for name, rows in (self.silos or {}).items()} or everything
        digests = {
            name: digest(self.train, rows, self.task.classes) for name, rows in parts.items()
        }
        if self.test is not None:
            digests["the test data"] = digest(
                self.test, np.arange(len(self.test)), self.task.classes
            )
        return digests

    @cached_property
    def digest(self) -> str:
        """One digest of all the data, which does not depend on where or how it is stored."""
        places = {f"silo {name}": rows[0].item() for name, rows in (self.silos or {}).items()}
        return hashlib.sha256(
            json.dumps([self.digests, places], sort_keys=True).encode()
        ).hexdigest()

    def without_test(self) -> "Corpus":
        """Return the corpus for a party that trains on it and never tests."""
        return replace(self, test=None, provenance=self.provenance.without_test())


def load_corpus(settings: DataSettings, task: TaskSpec | None = None) -> Corpus:
    """Read the data. Given a `task`, as at a real silo, the labels must be among its classes."""
    if settings.path == DIGITS and not settings.silos:
        return _digits(settings, task)
    # The demo does without Arrow, which is slow to import.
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
