"""From an adapter's folder to an ordinary transformers model."""

import tempfile
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D

from fmfl_flower.errors import FmflError
from fmfl_flower.training.backbone import load_model
from fmfl_flower.training.layout import LORA_A, LORA_B
from fmfl_flower.training.objective import Objective
from fmfl_flower.training.saving import find_adapter, read_tensors
from fmfl_flower.training.trainer import OBJECTIVES


def merge(folder: Path) -> Objective:
    """The base model with W + (α / r) BA for each W, and with the trained head.

    It is in fp32, as rounding the sum to 16 bits would lose much of a small BA.
    """
    adapter, card = find_adapter(folder)
    tensors = {name: torch.tensor(values) for name, values in read_tensors(adapter).items()}
    assert card.model.name is not None
    model, _ = load_model(card.model.name, card.task, torch.float32)
    objective = OBJECTIVES[card.task.kind](model, card.model, card.task)
    try:
        for name, tensor in tensors.items():
            if name.endswith(LORA_A):
                target = name.removesuffix(LORA_A)
                layer = model.get_submodule(target)
                change = card.model.scale * tensors[target + LORA_B].flatten(1) @ tensor.flatten(1)
                layer.weight += (
                    change.T if isinstance(layer, Conv1D) else change.view_as(layer.weight)
                )
            elif not name.endswith(LORA_B):
                model.get_parameter(name).copy_(tensor)
    except (AttributeError, KeyError, RuntimeError) as error:
        raise FmflError(f"{adapter} does not fit the model {card.model.name}: {error}") from None
    return objective


def export(folder: Path, out: Path) -> None:
    """Write the merged model, its class names and its preprocessing: all of it or nothing."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FmflError(f"{out} already exists. Name a new folder.")
    merged = merge(folder)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        draft = Path(scratch, "model")
        merged.model.save_pretrained(draft)
        merged.save_preprocessor(draft)
        draft.replace(out)
