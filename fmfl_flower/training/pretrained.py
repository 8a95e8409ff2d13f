"""A model with the preprocessing of its task."""

from collections.abc import Callable
from pathlib import Path

import torch

from fmfl_flower.training.backbone import load_model, loading
from fmfl_flower.training.images import ImageClassification
from fmfl_flower.training.objective import Objective
from fmfl_flower.training.revision import hub_revision
from fmfl_flower.training.settings import ModelSettings
from fmfl_flower.training.task import Kind, TaskSpec
from fmfl_flower.training.texts import InstructionTuning, TextClassification

OBJECTIVES: dict[Kind, Callable[..., Objective]] = {
    "image-classification": ImageClassification,
    "text-classification": TextClassification,
    "instruction-tuning": InstructionTuning,
}


def load_objective(
    settings: ModelSettings,
    task: TaskSpec,
    device: torch.device,
    dtype: torch.dtype,
    *,
    adapter: Path | None = None,
) -> tuple[Objective, set[str]]:
    """Also return the weights that the checkpoint lacks. `settings` come from `pin_revision`.

    With an `adapter`'s folder, inputs are prepared as they were when it was trained.
    """
    assert settings.name is not None
    revision = hub_revision(settings)
    model, lacking = load_model(settings.name, task, dtype, revision=revision)
    source = (str(adapter), None) if adapter else (settings.name, revision)
    with loading(settings.name):
        return OBJECTIVES[task.kind](model.to(device), settings, task, *source), lacking
