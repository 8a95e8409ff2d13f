"""The layers that an adapter changes, found by building and running the model."""

import copy
import difflib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from fmfl_flower.errors import FmflError
from fmfl_flower.training.dense import Dense
from fmfl_flower.training.jobs import Vector
from fmfl_flower.training.layout import LORA_A, LORA_B, Layout
from fmfl_flower.training.objective import Objective
from fmfl_flower.training.revision import hub_revision

# BERT's pooler was trained for another purpose, and left frozen it starves the classifier.
POOLER = "pooler.dense"
ALL_LINEAR = "all-linear"
QUERY_AND_VALUE = {
    *("q_proj", "v_proj", "query", "value", "q_lin", "v_lin", "query_proj", "value_proj", "q", "v"),
    # Where query, key and value are one layer.
    *("qkv", "qkv_proj", "query_key_value", "c_attn", "Wqkv"),
}


@dataclass(frozen=True)
class AdaptedLayers:
    """Layers by name, in the model's own order, which is also their order in a flat adapter."""

    targets: tuple[str, ...]
    """They get LoRA."""
    head: tuple[str, ...]
    """Linear layers that each silo trains in full."""
    output: tuple[str, ...]
    """The layers of the head that give the logits: one, or two in a distilled model that averages
    them, or none in a language model."""

    def layout(self, model: nn.Module, rank: int) -> Layout:
        a_shapes, b_shapes = {}, {}
        for name in self.targets:
            layer = model.get_submodule(name)
            shape = tuple(layer.get_parameter("weight").shape)
            outputs, *inputs = shape[::-1] if isinstance(layer, Conv1D) else shape
            a_shapes[name + LORA_A] = (rank, *inputs)
            b_shapes[name + LORA_B] = (outputs, rank, *[1] * (len(inputs) - 1))
        head_shapes = {
            key: tuple(tensor.shape)
            for name in self.head
            for key, tensor in model.get_submodule(name).named_parameters(name)
        }
        return Layout(a_shapes | b_shapes | head_shapes)


def find_layers(objective: Objective, lacking: Collection[str]) -> AdaptedLayers:
    """The head is the output layer, any pooler, and any linear layer that the checkpoint lacks."""
    model, task, settings = objective.model, objective.task, objective.settings
    output, head = [], []
    if task.classes:
        output = _output_layers(model)
        linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
        # PEFT finds a head by the ending of its name, so `classifier` takes in `pre_classifier`.
        endings = (POOLER, *output, *(name for name in linear if f"{name}.weight" in lacking))
        head = [name for name in linear if name.endswith(endings)]
    # Any other weight left to chance would differ from silo to silo. A norm's is constant.
    unset = [
        key
        for key, weight in model.named_parameters()
        if key in lacking and key.rpartition(".")[0] not in head and weight.min() != weight.max()
    ]
    if unset:
        raise FmflError(
            f"The model {settings.name!r} does not suit {task.kind}: it lacks {unset[0]}."
        )
    candidates = {name: layer for name, layer in lora_layers(objective).items() if name not in head}
    if not candidates:
        raise FmflError(
            f"The model {settings.name!r} has no layer that LoRA can be merged into. That takes a "
            "linear layer or a 2-D convolution that neither transforms nor shares its weight."
        )
    return AdaptedLayers(_choose_targets(candidates, settings.targets), tuple(head), tuple(output))


def lora_layers(objective: Objective) -> dict[str, nn.Module]:
    """The layers that the task runs, and for which adding BAx equals adding BA to the weight.

    That leaves out an unused vision tower, a layer whose weight the model reads directly or
    shares with another, and one that standardises its weight.
    """
    model = objective.model
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    vocabulary = model.get_output_embeddings()
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Dense) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
        if layer is not vocabulary and uses[id(layer.weight)] == 1
        # Mamba's fused kernels read this weight directly, so PEFT refuses the layer.
        if not (name.endswith(".out_proj") and hasattr(_parent(model, name), "A_log"))
    }
    ran, unusual = set(), set()

    def watch(name: str, layer: nn.Module, arguments: tuple[Tensor, ...], result: Any) -> None:
        ran.add(_role(name))
        if not _computes_as_its_base_class(layer, arguments, result):
            unusual.add(name)

    with torch.no_grad(), ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        objective.stock_logits(*objective.collate([objective.probe()], width=2).inputs)
    return {n: layer for n, layer in layers.items() if _role(n) in ran and n not in unusual}


def _parent(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _role(name: str) -> str:
    """A name without its indices, so that an expert that the probe did not reach counts as run."""
    return re.sub(r"\d+(?=\.)", "", name)


def _computes_as_its_base_class(layer: Any, arguments: tuple[Tensor, ...], result: Any) -> bool:
    base: Any = next(kind for kind in (nn.Linear, Conv1D, nn.Conv2d) if isinstance(layer, kind))
    if type(layer).forward is base.forward:
        return True
    if len(arguments) != 1 or not isinstance(result, Tensor):
        return False
    usual = base.forward(layer, arguments[0].to(layer.weight.dtype))
    return usual.shape == result.shape and bool((usual - result).norm() <= 0.02 * result.norm())


def _output_layers(model: Any) -> list[str]:
    """The layers that transformers builds differently for one more class."""
    config = copy.deepcopy(model.config)
    config.num_labels += 1
    with torch.device("meta"):
        shapes = {key: weight.shape for key, weight in type(model)(config).named_parameters()}
    names = dict.fromkeys(
        key.rpartition(".")[0]
        for key, weight in model.named_parameters()
        if weight.shape != shapes[key]
    )
    if not names or not all(isinstance(model.get_submodule(name), nn.Linear) for name in names):
        raise FmflError(
            f"The model {model.name_or_path!r} has no linear layer that gives the classes. "
            "Choose another model."
        )
    return list(names)


def _choose_targets(layers: dict[str, nn.Module], wanted: Sequence[str]) -> tuple[str, ...]:
    """The layers whose names end in one of `wanted`, which is PEFT's rule.

    With none wanted: query and value; failing that, every linear layer; or else every convolution.
    """
    dense = [name for name, layer in layers.items() if isinstance(layer, Dense)]
    if tuple(wanted) == (ALL_LINEAR,):
        return tuple(dense or layers)
    if not wanted:
        attention = [name for name in dense if name.rpartition(".")[2] in QUERY_AND_VALUE]
        return tuple(attention or dense or layers)
    for ending in wanted:
        if not any(f".{name}".endswith(f".{ending}") for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            nearest = difflib.get_close_matches(ending, known, n=len(known), cutoff=0)
            raise FmflError(
                f"model.targets: for LoRA, the model has no layer {ending!r}. "
                f"It has {', '.join(nearest)}."
            )
    endings = tuple(f".{ending}" for ending in wanted)
    return tuple(name for name in layers if f".{name}".endswith(endings))


def trained_head(
    objective: Objective, layers: AdaptedLayers, lacking: Collection[str]
) -> dict[str, Vector]:
    """The checkpoint's head by layout name, if it was trained for the task's very classes."""
    model, settings, classes = objective.model, objective.settings, objective.task.classes
    weights = {
        key: weight
        for name in layers.head
        for key, weight in model.get_submodule(name).named_parameters(name)
    }
    if not weights or not weights.keys().isdisjoint(lacking):
        return {}
    saved, _ = PreTrainedConfig.get_config_dict(model.name_or_path, revision=hub_revision(settings))
    rows = {label: int(number) for number, label in (saved.get("id2label") or {}).items()}
    if rows.keys() != set(classes):
        return {}
    order = [rows[label] for label in classes]
    return {
        key: (weight[order] if key.rpartition(".")[0] in layers.output else weight)
        .float()
        .numpy(force=True)
        for key, weight in weights.items()
    }
