"""Loading a stock transformers model, and finding its head and the layers for LoRA."""

import difflib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training.dense import Dense
from fmfl_flower.training.task import Kind, TaskSpec

AUTO_CLASSES: dict[Kind, str] = {
    "image-classification": "AutoModelForImageClassification",
    "text-classification": "AutoModelForSequenceClassification",
    "instruction-tuning": "AutoModelForCausalLM",
}
# BERT's pooler was trained for another purpose, and left frozen it starves the classifier.
POOLER = "pooler.dense"
QUERY_AND_VALUE = {
    *("q_proj", "v_proj", "query", "value", "q_lin", "v_lin", "query_proj", "value_proj", "q", "v"),
    # Where query, key and value are one layer.
    *("qkv", "qkv_proj", "query_key_value", "c_attn", "Wqkv"),
}


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the libraries' complaints about a model into one message, and keep them quiet."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except FmflError:
        raise
    except Exception as error:
        cause = gist(error)
        raise FmflError(
            f"Cannot load the model {name!r}: {cause}. model.name must be a folder or a hub name "
            "with safetensors weights, for this kind of task, that needs no remote code."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_model(name: str, task: TaskSpec, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """Return the frozen model and the names of its head's layers, with the last one last.

    The head is the layer that gives the classes, any pooler, and any that the checkpoint lacks.
    The model stays in evaluation mode: no dropout, and batch norm keeps its statistics.
    """
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise FmflError(f"model.name: there is no folder {name}.")
    if Path(name, "adapter_config.json").is_file():
        raise FmflError(f"{name} holds an adapter. `fmfl export` makes a model of it.")
    # Otherwise transformers asks a service on the hub to convert pickled weights.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    classes = {}
    if task.classes:
        classes = {
            "id2label": dict(enumerate(task.classes)),
            "label2id": {label: number for number, label in enumerate(task.classes)},
            "problem_type": "single_label_classification",
        }
    with loading(name):
        model, report = getattr(transformers, AUTO_CLASSES[task.kind]).from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **classes,
        )
    if getattr(model.config, "quantization_config", None):
        raise FmflError(f"The model {name!r} is quantised. Name the model that it was made from.")
    model.eval().requires_grad_(False)
    lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    head: list[str] = []
    if task.classes:
        linear = [key for key, layer in model.named_modules() if isinstance(layer, nn.Linear)]
        # PEFT finds a head by the ending of its name, so `classifier` takes in `pre_classifier`.
        endings = POOLER, linear[-1]
        head = [key for key in linear if key.endswith(endings) or f"{key}.weight" in lacking]
    # Any other weight left to chance would differ from silo to silo. A norm's is constant.
    unset = [
        key
        for key, weight in model.named_parameters()
        if key in lacking and key.rpartition(".")[0] not in head and weight.min() != weight.max()
    ]
    if unset:
        raise FmflError(f"The model {name!r} does not suit {task.kind}: it lacks {unset[0]}.")
    return model, head


def find_targets(model: Any, wanted: Sequence[str], head: Sequence[str]) -> list[str]:
    """The layers whose names end in one of `wanted`, which is PEFT's rule.

    With none wanted: query and value; failing that, every linear layer; or else every convolution.
    """
    output = model.get_output_embeddings()
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Dense) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
        if name not in head and layer is not output
    }
    if not wanted:
        dense = [name for name, layer in layers.items() if isinstance(layer, Dense)]
        attention = [name for name in dense if name.rpartition(".")[2] in QUERY_AND_VALUE]
        return attention or dense or list(layers)
    for ending in wanted:
        if not any(f".{name}".endswith(f".{ending}") for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            nearest = difflib.get_close_matches(ending, known, n=len(known), cutoff=0)
            raise FmflError(
                f"model.targets: the model has no layer {ending!r}. It has {', '.join(nearest)}."
            )
    endings = tuple(f".{ending}" for ending in wanted)
    return [name for name in layers if f".{name}".endswith(endings)]
