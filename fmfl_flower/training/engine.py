"""Forward and backward passes for groups of silos, in groups that suit the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fmfl_flower.training.adapted import AdaptedModel
from fmfl_flower.training.graphs import Replayer, Tensors
from fmfl_flower.training.objective import IGNORED, Batch, Pick
from fmfl_flower.training.shortcuts import blocks_of

# Beyond these, a larger group is no faster: a CPU's caches overflow, and a GPU is already full.
CPU_TOKENS = 1024
GPU_TOKENS = 131_072
# A pass over the model, however small, costs a CPU about as much as this many tokens.
CPU_TOKENS_A_PASS = 64
# Tokens times parameters in a run at which compiling starts to save more than it costs.
WORK_THAT_REPAYS_COMPILING = 1e16


class Engine:
    def __init__(self, adapted: AdaptedModel) -> None:
        self._adapted, self._objective = adapted, adapted.objective
        self.device = self._objective.device
        self.on_gpu = self.device.type == "cuda"
        self.token_budget = _tokens_that_fit(adapted.model) if self.on_gpu else CPU_TOKENS
        self._records = self.on_gpu and adapted.compiles
        self._step: Callable[..., Tensors] = self._differentiate
        if self._records:
            self._step = Replayer(self._differentiate)
        self._compiled_silos: int | None = None

    def groups(self, picks: Sequence[Pick], *, width: int) -> Iterator[tuple[list[int], Batch]]:
        """Yield batches that hold each pick once, with the places of the picks in each.

        On a GPU every pick is padded to `width` and a group's size is a power of two, so that a
        few recorded shapes serve any number of silos.
        """
        lengths = [pick.length for pick in picks]
        waiting = sorted(range(len(picks)), key=lambda at: (-lengths[at], -len(picks[at].rows)))
        while waiting:
            size = self._group_size(
                len(waiting), width * self._objective.padded(lengths[waiting[0]])
            )
            if not self.on_gpu:
                size = _least_wasteful_size([lengths[at] * width for at in waiting[:size]])
            group, waiting = waiting[:size], waiting[size:]
            members = [picks[at] for at in group]
            needed = width if self.on_gpu else max(len(pick.rows) for pick in members)
            yield group, self._objective.collate(members, width=needed)

    def _group_size(self, silos: int, tokens_each: int) -> int:
        if not self._adapted.batches_silos:
            return 1
        size = max(1, min(silos, self.token_budget // tokens_each))
        return 1 << (size.bit_length() - 1) if self.on_gpu else size

    @torch.no_grad()
    def logits(self, adapters: Tensor, batch: Batch) -> Tensor:
        """(silos, predictions, classes), in fp32."""
        with self._compiler(wanted=False):
            return self._adapted.logits(adapters, batch.inputs)

    def gradients(self, adapters: Tensor, batch: Batch) -> Tensors:
        """Each silo's mean loss, and its gradient by that silo's adapter."""
        return self._step(adapters, batch.targets, *batch.inputs)

    def _differentiate(self, adapters: Tensor, targets: Tensor, *inputs: Tensor) -> Tensors:
        adapters = adapters.detach().requires_grad_()
        with torch.enable_grad(), self._compiler(wanted=len(adapters) == self._compiled_silos):
            totals = summed_loss(self._adapted.logits(adapters, inputs), targets)
            losses = totals / (targets != IGNORED).sum(dim=1)
            (gradients,) = torch.autograd.grad(losses.sum(), adapters)
        return losses.detach(), gradients

    def consider_compiling(self, *, silos: int, tokens_each: int, steps: int, force: bool) -> None:
        """Compile for the run's usual group if its `steps`, of all silos together, repay that.

        The few silos left over in a round run uncompiled, so their number never causes a compile.
        The blocks are compiled one by one; they are alike, so the compiler works on only a few.
        """
        if not (self._records and self._objective.compiles) or self._compiled_silos is not None:
            return
        if force or steps * tokens_each * self._parameters >= WORK_THAT_REPAYS_COMPILING:
            self._compiled_silos = self._group_size(silos, tokens_each)
            for block in blocks_of(self._adapted.model):
                block.compile(options={"deterministic": True})

    @cached_property
    def _parameters(self) -> int:
        return sum(weight.numel() for weight in self._adapted.model.parameters())

    def _compiler(self, *, wanted: bool) -> Any:
        if wanted or self._compiled_silos is None:
            return nullcontext()
        return torch.compiler.set_stance("force_eager")


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Each silo's cross-entropy, summed over its predictions."""
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).sum(dim=1)


def _least_wasteful_size(tokens: Sequence[int]) -> int:
    """How many of these picks, longest first, to run together. All are padded to the first."""
    cost = CPU_TOKENS_A_PASS + tokens[0] * np.arange(1, len(tokens) + 1)
    return 1 + int(np.argmax(np.cumsum(tokens) / cost))


def _tokens_that_fit(model: Any) -> int:
    """Reckons with every layer's input and output, about twice what a frozen model keeps."""
    widths = sum(sum(weight.shape[:2]) for weight in model.parameters() if weight.ndim > 1)
    output = model.get_output_embeddings()
    bytes_a_token = model.dtype.itemsize * widths + (
        0 if output is None else 16 * len(output.weight)
    )
    free, _ = torch.cuda.mem_get_info(model.device)
    return min(GPU_TOKENS, int(0.55 * free / bytes_a_token))
