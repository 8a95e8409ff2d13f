"""Models with random weights and made-up data, for timings and tests that need no download."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from fmfl_flower.training.backbone import AUTO_CLASSES, loading
from fmfl_flower.training.task import Kind, TaskSpec

WORDS = [f"w{number}" for number in range(50)]
SPECIAL = ["<unknown>", "<end>", "User:", "Assistant:"]


def save_random_model(folder: Path, kind: Kind, architecture: str, **shape: Any) -> str:
    config = transformers.AutoConfig.for_model(architecture, **shape)
    torch.manual_seed(0)
    with loading(architecture):
        getattr(transformers, AUTO_CLASSES[kind]).from_config(config).save_pretrained(folder)
    if kind == "image-classification":
        size = {"size": getattr(config, "image_size", 64)}
        (folder / "preprocessor_config.json").write_text(json.dumps(size))
    else:
        vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
        words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
        tokenizer.save_pretrained(folder)
    return str(folder)


def random_data(kind: Kind, rows: int, *, size: int, classes: int) -> tuple[TaskSpec, list, Any]:
    """The task, inputs and labels. `size` is an image's side, or a text's median length."""
    rng = np.random.default_rng(0)

    def text() -> str:
        return " ".join(rng.choice(WORDS, 1 + int(size * rng.lognormal(0, 0.4))))

    if kind == "instruction-tuning":
        roles = ("user", "assistant")
        chats = [[{"role": role, "content": text()} for role in roles] for _ in range(rows)]
        return TaskSpec(kind=kind), chats, None
    names, labels = tuple(map(str, range(classes))), rng.integers(classes, size=rows)
    if kind == "text-classification":
        return TaskSpec(kind=kind, classes=names), [text() for _ in range(rows)], labels
    pixels = rng.integers(256, size=(rows, size, size, 3), dtype=np.uint8)
    task = TaskSpec(kind=kind, classes=names, image_size=size)
    return task, [Image.fromarray(image) for image in pixels], labels
