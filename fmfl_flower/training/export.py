"""From an adapter's folder to an ordinary transformers model."""

import copy
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training.dense import oriented
from fmfl_flower.training.layers import lora_layers
from fmfl_flower.training.layout import LORA_A, LORA_B
from fmfl_flower.training.lora import ConvLora, weight_change
from fmfl_flower.training.objective import Objective
from fmfl_flower.training.pretrained import load_objective
from fmfl_flower.training.revision import pin_revision
from fmfl_flower.training.saving import find_adapter, read_tensors, writing

CPU = torch.device("cpu")


def merge(folder: Path, device: torch.device = CPU, *, to_save: bool = False) -> Objective:
    """The base model with W + (α / r) BA for each W, and with the trained head.

    It is in fp32, as rounding the sum to 16 bits would lose much of a small BA.
    """
    adapter, card = find_adapter(folder)
    tensors = {name: torch.tensor(x, device=device) for name, x in read_tensors(adapter).items()}
    settings = pin_revision(card.model)
    objective, lacking = load_objective(settings, card.task, device, torch.float32, adapter=adapter)
    model = objective.model
    names = CurrentNames(model, dict(model.named_parameters()))
    try:
        for target in _nonlinear_targets(objective, tensors) if card.version == 1 else ():
            if to_save:
                raise FmflError(
                    f"{adapter} cannot be merged, because {target} transforms its weight before "
                    "it uses it. Use `fmfl predict`, or load the adapter with PEFT."
                )
            layer = ConvLora(model.get_submodule(target))
            a, b = (tensors.pop(target + factor)[None] for factor in (LORA_A, LORA_B))
            layer.tensors = a, settings.scale * b
            model.set_submodule(target, layer)
        for name, tensor in tensors.items():
            if name.endswith(LORA_A):
                target = name.removesuffix(LORA_A)
                change = weight_change(tensor, tensors[target + LORA_B], settings.scale)
                for key, part in names.convert(f"{target}.weight", change):
                    layer = model.get_submodule(key.removesuffix(".weight"))
                    layer.weight.add_(oriented(part, layer))
            elif not name.endswith(LORA_B):
                for key, part in names.convert(name, tensor):
                    model.get_parameter(key).copy_(part)
                    lacking.discard(key)
        for key, weight in model.named_parameters():
            if key in lacking and weight.min() != weight.max():
                raise KeyError(f"neither holds {key}")
    except (AttributeError, KeyError, RuntimeError) as error:
        saved = card.libraries.get("transformers")
        raise FmflError(
            f"{adapter} does not fit the model {settings.name}: {gist(error)}."
            + (f" It was saved under transformers {saved}." if saved else "")
        ) from None
    return objective


def _nonlinear_targets(objective: Objective, tensors: dict[str, Tensor]) -> list[str]:
    """Version 1 put LoRA on convolutions that standardise their weights, such as BiT's."""
    unusual = [
        name
        for name, layer in objective.model.named_modules()
        if name + LORA_A in tensors and isinstance(layer, torch.nn.Conv2d)
    ]
    mergeable = lora_layers(objective) if unusual else {}
    return [name for name in unusual if name not in mergeable]


class CurrentNames:
    """Follows transformers' own record of the layers that it has renamed or split."""

    def __init__(self, model: Any, weights: Mapping[str, Any]) -> None:
        self._model, self._weights = model, dict(weights)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]

    def renamed(self, name: str) -> tuple[str, str | None]:
        """Return a weight's name now, and the pattern of the conversion that it needs, if any."""
        if name in self._weights:
            return name, None
        prefix = self._model.base_model_prefix
        return rename_source_key(name, self._renamings, self._converters, prefix, self._weights)

    def convert(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield what a weight, or a change to it, has become in the installed transformers."""
        model, (current, pattern) = self._model, self.renamed(name)
        if pattern is None:
            yield current, tensor
            return
        matching = (one for one in self._converters if pattern in one.source_patterns)
        converter: Any = copy.deepcopy(next(matching))
        converter.add_tensor(current, name, pattern, tensor)
        for key, part in converter.convert(current, model=model, config=model.config).items():
            yield key, part[0] if isinstance(part, list) else part


def export(folder: Path, out: Path) -> None:
    """Write the merged model, its class names and its preprocessing: all of it or nothing.

    The adapter goes along in a folder of its own, so that a later run can start from the export.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FmflError(f"{out} already exists. Name a new folder.")
    merged = merge(folder, to_save=True)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            draft = Path(scratch, "model")
            merged.model.save_pretrained(draft)
            merged.save_preprocessor(draft)
            adapter = find_adapter(folder)[0]
            (draft / "adapter").mkdir()
            for file in filter(Path.is_file, adapter.iterdir()):
                shutil.copyfile(file, draft / "adapter" / file.name)
            draft.replace(out)
