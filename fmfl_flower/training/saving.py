"""An adapter's folder: PEFT's two files, and a card that says what the adapter is for."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.frozen import Frozen
from fmfl_flower.training.jobs import Vector
from fmfl_flower.training.layout import LORA_A
from fmfl_flower.training.revision import hub_revision
from fmfl_flower.training.settings import ModelSettings
from fmfl_flower.training.task import TaskSpec

CARD, CONFIG, WEIGHTS = "fmfl.json", "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "pillow", "numpy")


class Card(Frozen):
    """A card of version 1 has no revision of the model, and no libraries."""

    version: Literal[1, 2] = 2
    task: TaskSpec
    model: ModelSettings
    libraries: dict[str, str] = Field(default_factory=dict)


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


def new_card(task: TaskSpec, model: ModelSettings) -> Card:
    return Card(task=task, model=model, libraries=library_versions())


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """On a full disk, safetensors raises an error of its own, and tokenizers a bare Exception."""
    try:
        yield
    except Exception as error:
        raise FmflError(
            f"Cannot write {folder}: {gist(error)}. Check that the disk has room, and that you "
            "may write there."
        ) from error


def write_adapter(
    folder: Path,
    tensors: Mapping[str, Vector],
    card: Card,
    *,
    head: Sequence[str],
    architecture: type,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    named = {PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}
    save_file(named, folder / WEIGHTS, metadata={"format": "pt"})
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": card.model.name,
        "revision": hub_revision(card.model),
        "r": card.model.rank,
        "lora_alpha": card.model.alpha,
        "target_modules": [name.removesuffix(LORA_A) for name in tensors if name.endswith(LORA_A)],
        "modules_to_save": list(head) or None,
        "inference_mode": True,
        "task_type": None if head else "CAUSAL_LM",
        "auto_mapping": {
            "parent_library": "transformers",
            "base_model_class": architecture.__name__,
        },
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    (folder / CARD).write_text(card.model_dump_json(indent=2), encoding="utf-8")


def find_adapter(folder: Path) -> tuple[Path, Card]:
    """`folder` is a run's folder, or the adapter's own."""
    adapter = folder if (folder / CARD).is_file() else folder / "adapter"
    if not (adapter / CARD).is_file():
        raise FmflError(f"{folder} holds no adapter. Name the folder of a finished run.")
    try:
        return adapter, Card.model_validate_json((adapter / CARD).read_bytes())
    except ValidationError:
        raise FmflError(f"{adapter / CARD} is damaged, or from a newer fmfl-flower.") from None


def read_tensors(adapter: Path) -> dict[str, Vector]:
    """By the names of `Layout`."""
    try:
        tensors = load_file(adapter / WEIGHTS)
    except SafetensorError as error:
        raise FmflError(f"{adapter / WEIGHTS} is damaged: {error}") from None
    return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in tensors.items()}
