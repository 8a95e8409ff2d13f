"""Frozen layers on an x86 CPU: their products go to oneDNN, with the weights laid out once.

torch's own route rearranges a weight at every call, and on AMD chips leaves AVX-512 unused. A
frozen weight never changes, so it is packed once for each direction. The numbers stay in fp32.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fmfl_flower.training.dense import matrix_of

# Packing takes two more copies. A larger model's weights are rearranged at each call.
MOST_BYTES_PACKED = 1 << 30


class FrozenProduct:
    """Takes the place of a frozen linear layer's `forward`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, packs: bool) -> None:
        self._weight, self.bias, self._packs = weight, bias, packs
        self._outputs = len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        # Shaped out here, as autograd forbids changing in place a view that a Function made.
        return _Product.apply(x.reshape(-1, x.shape[-1]), self).view(*x.shape[:-1], self._outputs)

    @cached_property
    def onward(self) -> Tensor:
        return self._laid_out(self._weight)

    @cached_property
    def back(self) -> Tensor:
        return self._laid_out(self._weight.T)

    def _laid_out(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight) if self._packs else weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenProduct) -> Tensor:
        ctx.layer = layer
        return _linear(x, layer.onward, layer.bias)

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor, None]:
        return _linear(by_output, ctx.layer.back, None), None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def is_supported() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    # The operators are those of torch's own compiler. A build without oneDNN lacks them.
    return x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def pack_frozen_layers(model: Any) -> None:
    if model.device.type != "cpu" or not is_supported():
        return
    layers = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D)]
    packs = sum(layer.weight.nbytes for layer in layers) <= MOST_BYTES_PACKED
    for layer in layers:
        layer.forward = FrozenProduct(matrix_of(layer), layer.bias, packs=packs)
