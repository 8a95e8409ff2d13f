"""Loading a stock transformers model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training.task import Kind, TaskSpec

AUTO_CLASSES: dict[Kind, str] = {
    "image-classification": "AutoModelForImageClassification",
    "text-classification": "AutoModelForSequenceClassification",
    "instruction-tuning": "AutoModelForCausalLM",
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
    except torch.OutOfMemoryError as error:
        raise FmflError(
            f"The model {name!r} does not fit in the GPU's memory. Choose a smaller model, or "
            "use the CPU by setting CUDA_VISIBLE_DEVICES to an empty value."
        ) from error
    except Exception as error:
        cause = gist(error) or type(error).__name__
        raise FmflError(
            f"Cannot load the model {name!r}: {cause}. model.name must be a folder or a hub name "
            "with safetensors weights, for this kind of task, that needs no remote code."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_model(
    name: str, task: TaskSpec, dtype: torch.dtype, *, revision: str | None = None
) -> tuple[Any, set[str]]:
    """Return the frozen model, and the names of the weights that its checkpoint lacks.

    The model stays in evaluation mode: no dropout, and batch norm keeps its statistics.
    """
    if Path(name, "adapter_config.json").is_file():
        raise FmflError(f"{name} holds an adapter. To go on from it, name it in start_from.")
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
            revision=revision,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **classes,
        )
    if getattr(model.config, "quantization_config", None):
        raise FmflError(f"The model {name!r} is quantised. Name the model that it was made from.")
    lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    return model.eval().requires_grad_(False), lacking


def choose_device(wanted: str | None) -> torch.device:
    device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise FmflError(f"train.device is {wanted!r}, but there is no such GPU here.")
    return device


def choose_dtype(device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bf16 else torch.float32
