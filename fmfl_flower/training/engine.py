"""Forward and backward passes for groups of silos, in groups that suit the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fmfl_flower.training.graphs import Replayer, Tensors
from fmfl_flower.training.lora import SharedModel
from fmfl_flower.training.objective import IGNORED, Batch, Objective, Pick
from fmfl_flower.training.shortcuts import blocks_of

# Beyond these, a larger group is no faster: a CPU's caches overflow, and a GPU is already full.
CPU_TOKENS = 1024
GPU_TOKENS = 131_072
# A pass over the model, however small, costs a CPU about as much as this many tokens.
CPU_TOKENS_A_PASS = 64
# Tokens times parameters in a run at which compiling starts to save more than it costs.
WORK_THAT_REPAYS_COMPILING = 1e16


class Engine:
    def __init__(self, shared: SharedModel, objective: Objective) -> None:
        self._shared, self._objective = shared, objective
        self.device = objective.device
        self.on_gpu = self.device.type == "cuda"
        self.token_budget = _tokens_that_fit(shared.model) if self.on_gpu else CPU_TOKENS
        self._step: Callable[..., Tensors] = self._differentiate
        if self.on_gpu:
            self._step = Replayer(self._differentiate)
        self._separates: bool | None = None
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
            if size > 1 and not self._keeps_silos_apart(picks[waiting[0]]):
                size = 1
            group, waiting = waiting[:size], waiting[size:]
            members = [picks[at] for at in group]
            needed = width if self.on_gpu else max(len(pick.rows) for pick in members)
            yield group, self._objective.collate(members, width=needed)

    def _group_size(self, silos: int, tokens_each: int) -> int:
        size = max(1, min(silos, self.token_budget // tokens_each))
        return 1 << (size.bit_length() - 1) if self.on_gpu else size

    def _keeps_silos_apart(self, sample: Pick) -> bool:
        """Whether a change to one silo's adapter leaves its neighbour's logits exactly the same.

        It fails for a model that reorders its batch inside, such as a mixture of experts.
        """
        if self._separates is None:
            batch = self._objective.collate([Pick(sample.shard, sample.rows[:2])] * 2, width=2)
            shape = (3, self._shared.layout.size)
            noise = 0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
            try:
                both, other_second, other_first = (
                    self.logits(noise[pair].to(self.device), batch)
                    for pair in ([0, 1], [0, 2], [2, 1])
                )
                self._separates = both[0].equal(other_second[0]) and both[1].equal(other_first[1])
            except RuntimeError:
                self._separates = False
        return self._separates

    @torch.no_grad()
    def logits(self, adapters: Tensor, batch: Batch) -> Tensor:
        """(silos, predictions, classes), in fp32."""
        with self._compiler(wanted=False):
            return self._forward(adapters, batch.inputs)

    def gradients(self, adapters: Tensor, batch: Batch) -> Tensors:
        """Each silo's mean loss, and its gradient by that silo's adapter."""
        return self._step(adapters, batch.targets, *batch.inputs)

    def _forward(self, adapters: Tensor, inputs: Tensors) -> Tensor:
        with self._shared.wearing(adapters):
            return self._objective.logits(*inputs).float().unflatten(0, (len(adapters), -1))

    def _differentiate(self, adapters: Tensor, targets: Tensor, *inputs: Tensor) -> Tensors:
        adapters = adapters.detach().requires_grad_()
        with torch.enable_grad(), self._compiler(wanted=len(adapters) == self._compiled_silos):
            totals = summed_loss(self._forward(adapters, inputs), targets)
            losses = totals / (targets != IGNORED).sum(dim=1)
            (gradients,) = torch.autograd.grad(losses.sum(), adapters)
        return losses.detach(), gradients

    def consider_compiling(self, *, silos: int, tokens_each: int, steps: int, force: bool) -> None:
        """Compile for the run's usual group if its `steps`, of all silos together, repay that.

        The few silos left over in a round run uncompiled, so their number never causes a compile.
        The blocks are compiled one by one; they are alike, so the compiler works on only a few.
        """
        if not (self.on_gpu and self._objective.compiles) or self._compiled_silos is not None:
            return
        if force or steps * tokens_each * self._parameters >= WORK_THAT_REPAYS_COMPILING:
            self._compiled_silos = self._group_size(silos, tokens_each)
            for block in blocks_of(self._shared.model):
                block.compile(options={"deterministic": True})

    @cached_property
    def _parameters(self) -> int:
        return sum(weight.numel() for weight in self._shared.model.parameters())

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
