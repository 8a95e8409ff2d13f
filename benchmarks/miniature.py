"""Models with random weights and images from a seed, for runs that need no download."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.training_models import save_random_model
from fmfl_flower.training.corpus import Corpus
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.task import TaskSpec

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
SMALL = {"hidden_size": 128, "num_hidden_layers": 4, "image_size": 32, "patch_size": 8}
VIT_B16 = {"hidden_size": 768, "num_hidden_layers": 12, "image_size": 224, "patch_size": 16}
CLASSES = 10


def random_vit(folder: Path, shape: dict[str, int]) -> Path:
    """Save a vision transformer as a model folder, and return the folder."""
    width = shape["hidden_size"]
    save_random_model(
        folder,
        "image-classification",
        "vit",
        **shape,
        num_attention_heads=max(2, width // 64),
        intermediate_size=4 * width,
        initializer_range=width**-0.5,  # with the usual 0.02, a small one's output is near constant
    )
    return folder


def patterns(rows: int, *, side: int) -> Corpus:
    """Return noisy copies of one random picture for each class."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=rows)
    pixels = rng.integers(128, size=(CLASSES, side, side, 3), dtype=np.uint8)[labels]
    pixels += rng.integers(128, size=pixels.shape, dtype=np.uint8)
    classes = tuple(map(str, range(CLASSES)))
    task = TaskSpec(kind="image-classification", classes=classes, image_size=side)
    return Corpus(task, Rows.of(list(map(Image.fromarray, pixels)), labels), None, None)
