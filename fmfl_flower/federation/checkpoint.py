"""The starting checkpoint, as it is sent at first contact and in audits."""

from collections.abc import Collection, Iterable
from itertools import cycle
from statistics import median

import numpy as np
from pydantic import BaseModel

from fmfl_flower.federation.accounts import Configs
from fmfl_flower.federation.models import Layout, Model, length
from fmfl_flower.mechanism.evidence import PERTURBATION


class StartingConditions(BaseModel, ser_json_inf_nan="constants", defer_build=True):
    """What it takes to put a silo back at the start, whatever the schedule has done since."""

    shared_configs: Configs | None = None
    update_norm: float = 0.0

    def note_configs(self, sent: Collection[Configs]) -> None:
        """Remember the config values that were the same for every node in the first round."""
        if self.shared_configs is None and sent:
            self.shared_configs = {
                record: {
                    key: value
                    for key, value in values.items()
                    if all(other.get(record, {}).get(key) == value for other in sent)
                }
                for record, values in next(iter(sent)).items()
            }

    def note_updates(self, norms: Iterable[float]) -> None:
        if not self.update_norm:
            self.update_norm = median([norm for norm in norms if norm] or [0.0])

    def own_part(self, configs: Configs) -> Configs:
        """Return a silo's configs without the shared values, which are saved only once."""
        shared = self.shared_configs or {}
        return {
            record: {
                key: value for key, value in values.items() if key not in shared.get(record, {})
            }
            for record, values in configs.items()
        }

    def configs_for(self, own: Configs) -> Configs:
        """Return a silo's own configs, with the shared values as they were at the start."""
        shared = self.shared_configs or {}
        return {record: values | shared.get(record, {}) for record, values in own.items()}

    def perturb(self, start: Model, layout: Layout, rng: np.random.Generator) -> Model:
        return layout.perturb(start, norm=PERTURBATION * self.update_norm, rng=rng)


def as_at_the_start(further: Model, *, current: Model, start: Model) -> Model:
    """Return what stands in for arrays that are sent beside the model and would give it away.

    A model, such as a teacher, becomes the start, and a correction, such as a control variate,
    becomes zero. Arrays that are not shaped like the model's stay, and so does a mask.
    """
    names = list(further if further.keys() <= current.keys() else current)
    pairs = list(zip(further.values(), cycle(names)))
    if len(pairs) % max(1, len(names)) or any(a.shape != current[key].shape for a, key in pairs):
        return further
    floats = [(array, current[key]) for array, key in pairs if array.dtype.kind == "f"]
    if all(np.isin(array, (0, 1)).all() for array, _ in floats):
        return further
    is_model = sum(length(a - model) ** 2 - length(a) ** 2 for a, model in floats) < 0
    return {
        name: start[key].astype(array.dtype) if is_model else np.zeros_like(array)
        for name, (array, key) in zip(further, pairs, strict=True)
    }
