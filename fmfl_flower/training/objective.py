"""The one interface behind which the three tasks differ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fmfl_flower.training import shortcuts
from fmfl_flower.training.rows import Indices, Rows
from fmfl_flower.training.settings import ModelSettings
from fmfl_flower.training.shard import Shard
from fmfl_flower.training.task import TaskSpec

IGNORED = -100
"""The target of padding."""


class Pick(NamedTuple):
    """One silo's part of a batch."""

    shard: Shard
    rows: Indices

    @property
    def length(self) -> int:
        return int(self.shard.lengths[self.rows].max())


class Batch(NamedTuple):
    targets: Tensor
    """(silos, predictions): a class for each example, or a token for each place in a response."""
    inputs: tuple[Tensor, ...]


class Objective(ABC):
    """Turns rows into shards, shards into batches, and batches into logits."""

    settings: ModelSettings
    """With the choices filled in that the user left open."""
    compiles = True

    def __init__(self, model: Any, task: TaskSpec) -> None:
        self.model, self.task = model, task
        self.device: torch.device = model.device

    @abstractmethod
    def encode(self, rows: Rows) -> Shard: ...

    @abstractmethod
    def collate(self, picks: Sequence[Pick], *, width: int) -> Batch:
        """Lay the picks one after another on the device, each padded to `width` examples."""

    @abstractmethod
    def probe(self) -> Pick:
        """Two made-up examples."""

    @abstractmethod
    def stock_logits(self, *inputs: Tensor) -> Tensor:
        """One row of logits for each target, in order, from an ordinary call of the model."""

    @abstractmethod
    def unpadded_logits(self, *inputs: Tensor) -> Tensor:
        """`stock_logits` with each example run alone, as `transformers.pipeline` runs it."""

    def logits(self, *inputs: Tensor) -> Tensor:
        """`stock_logits` as the fast path computes them."""
        return self.stock_logits(*inputs)

    def check_probe(self, logits: Tensor) -> None:  # noqa: B027
        """Refuse a model whose logits for the probe show that it cannot learn this task."""

    def take_shortcuts(self) -> None:
        """Speed the model up in ways that spoil it for export."""
        shortcuts.multiply_patches(self.model)
        shortcuts.skip_unread_tokens(self.model)

    def drop_attention_mask(self) -> None:
        """Only a GPU gains from it, and only in a task whose fast path passes no mask."""
        if self.device.type == "cuda" and self.compiles:
            inputs = self.collate([self.probe()], width=2).inputs
            shortcuts.drop_attention_mask(self.model, lambda: self.logits(*inputs))

    @abstractmethod
    def save_preprocessor(self, folder: Path) -> None: ...

    def padded(self, length: int) -> int:
        """A GPU keeps a graph for each shape, so it rounds lengths up: 16, 24, 32, 48, 64, ..."""
        if self.device.type != "cuda":
            return length
        step = max(8, 1 << max(0, length.bit_length() - 2))
        return max(16, -(-length // step) * step)

    def upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type != "cuda":
            return tensor
        # From pinned memory the copy is queued, so the next batch is built while the GPU works.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def class_targets(self, picks: Sequence[Pick], *, width: int) -> Tensor:
        targets = np.full((len(picks), width), IGNORED)
        for silo, (shard, rows) in enumerate(picks):
            if shard.labels is not None:
                targets[silo, : len(rows)] = shard.labels[rows]
        return self.upload(targets)
