"""Going on from the model of an earlier run."""

from pathlib import Path
from typing import TYPE_CHECKING

from fmfl_flower.errors import FmflError
from fmfl_flower.settings import Settings
from fmfl_flower.training.inventory import listed
from fmfl_flower.training.jobs import Vector
from fmfl_flower.training.settings import ModelSettings
from fmfl_flower.training.task import TaskSpec

if TYPE_CHECKING:
    from fmfl_flower.training.trainer import Trainer

# The settings that give an adapter's numbers their meaning.
SHAPING = ("revision", "rank", "alpha", "targets", "resolution")


def model_settings(settings: Settings, task: TaskSpec) -> ModelSettings:
    """Return the run's model settings. With `start_from`, they follow the earlier adapter's.

    `model.name` may still be given, for a base model that has moved. The revision identifies it.
    """
    if settings.start_from is None:
        return settings.model
    from fmfl_flower.training.saving import find_adapter

    card = find_adapter(Path(settings.start_from))[1]
    if card.task.kind != task.kind:
        raise FmflError(f"start_from names a model for {card.task.kind}, not for {task.kind}.")
    earlier = {"name": settings.model.name or card.model.name}
    for key in SHAPING:
        given, theirs = getattr(settings.model, key), getattr(card.model, key)
        if theirs is not None and given not in (theirs, ModelSettings.model_fields[key].default):
            raise FmflError(
                f"model.{key} is {given!r}, but the adapter in start_from has {theirs!r}. "
                "Leave it out."
            )
        earlier[key] = given if theirs is None else theirs
    return settings.model.model_copy(update=earlier)


def earlier_adapter(folder: Path, trainer: "Trainer") -> tuple[Vector, list[str]]:
    """Return the earlier adapter in this run's layout, and what the user should know about it.

    The head's rows follow their classes' names. A class that is new starts as an average one.
    """
    from fmfl_flower.training.saving import find_adapter

    adapter, card = find_adapter(folder)
    tensors = trainer.read(adapter)
    before, now = card.task.classes, trainer.task.classes
    rows = {label: row for row, label in enumerate(before)}
    for name, tensor in tensors.items():
        if name.rpartition(".")[0] in trainer.layers.output:
            tensors[name] = tensor[[rows.get(label, 0) for label in now]]
            tensors[name][[label not in rows for label in now]] = tensor.mean(axis=0)
    if {name: tensor.shape for name, tensor in tensors.items()} != trainer.layout.shapes:
        raise FmflError(f"The adapter in {adapter} does not fit {trainer.model_settings.name}.")
    notes = []
    if added := [label for label in now if label not in rows]:
        notes.append(f"The earlier model did not know these classes: {listed(added, most=10)}.")
    if lost := sorted(set(before) - set(now)):
        names = listed(lost, most=10)
        notes.append(f"The data lacks these earlier classes, so they are dropped: {names}.")
    return trainer.layout.pack(tensors), notes
