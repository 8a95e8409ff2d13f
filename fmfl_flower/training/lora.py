"""Many silos' adapters over one frozen model.

A batch holds the same number of examples from each silo, silo after silo. The frozen layers see
one large batch. Only the layers here tell the silos apart, by reading that batch as
(silos, rows, features), so no architecture has to be rewritten.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fmfl_flower.training.dense import Dense, matrix_of
from fmfl_flower.training.fused import linear_plus_product
from fmfl_flower.training.layout import LORA_A, LORA_B, Layout
from fmfl_flower.training.packed import FrozenProduct


class SiloLayer(nn.Module):
    """Stands in for a frozen layer. It has each silo's tensors only during a forward pass."""

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base = base
        self.tensors: tuple[Tensor, ...] = ()

    @property
    def weight(self) -> Tensor:
        # Some architectures look up a layer's number type this way.
        return self.base.get_parameter("weight")


class DenseLora(SiloLayer):
    """y = Wx + BAx"""

    base: Dense

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.tensors
        rows = x.reshape(len(a), -1, x.shape[-1])
        low = torch.bmm(rows, a.mT)
        if isinstance(self.base.forward, FrozenProduct):
            y = torch.baddbmm(self.base(rows), low, b.mT)
        else:
            y = linear_plus_product(rows, matrix_of(self.base), self.base.bias, low, b)
        return y.view(*x.shape[:-1], -1)


class ConvLora(SiloLayer):
    """A is a convolution like the frozen one, and B is 1 × 1, as in PEFT."""

    base: nn.Conv2d

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.tensors
        conv, silos = self.base, len(a)
        # With the silos' channels side by side, each silo is one group of a grouped convolution.
        wide = x.unflatten(0, (silos, -1)).transpose(0, 1).flatten(1, 2)
        low = nn.functional.conv2d(
            wide, a.flatten(0, 1), None, conv.stride, conv.padding, conv.dilation, silos
        )
        change = nn.functional.conv2d(low, b.flatten(0, 1), groups=silos)
        return conv(x) + change.unflatten(1, (silos, -1)).transpose(0, 1).flatten(0, 1)


class HeadLayer(SiloLayer):
    """A linear layer that each silo trains in full, in fp32."""

    def __init__(self, base: nn.Module, *, gives: torch.dtype) -> None:
        super().__init__(base)
        self._gives = gives

    def forward(self, x: Tensor) -> Tensor:
        weight, *bias = self.tensors
        y = torch.bmm(x.reshape(len(weight), -1, x.shape[-1]).float(), weight.mT)
        if bias:
            y = y + bias[0][:, None]
        return y.view(*x.shape[:-1], -1).to(self._gives)


class SharedModel:
    """A frozen model whose `targets` take LoRA and whose `head` layers each silo owns."""

    def __init__(
        self,
        model: nn.Module,
        *,
        targets: Sequence[str],
        head: Sequence[str],
        rank: int,
        scale: float,
    ) -> None:
        self.model = model
        self._scale = scale
        self._dtype = next(model.parameters()).dtype
        self._layers: list[tuple[SiloLayer, list[str]]] = []
        a_shapes, b_shapes = {}, {}
        head_shapes: dict[str, tuple[int, ...]] = {}
        for name in targets:
            base = model.get_submodule(name)
            a_shapes[name + LORA_A], b_shapes[name + LORA_B] = _factor_shapes(base, rank)
            kind = DenseLora if isinstance(base, Dense) else ConvLora
            self._install(name, kind(base), [name + LORA_A, name + LORA_B])
        for name in head:
            base = model.get_submodule(name)
            shapes = {key: tuple(tensor.shape) for key, tensor in base.named_parameters(name)}
            head_shapes |= shapes
            # Screening reads small changes in the logits, which 16 bits would round away.
            gives = torch.float32 if name == head[-1] else self._dtype
            self._install(name, HeadLayer(base, gives=gives), list(shapes))
        self.layout = Layout(a_shapes | b_shapes | head_shapes)
        self._sizes = self.layout.sizes
        self._count = len(targets)

    def _install(self, name: str, layer: SiloLayer, tensor_names: list[str]) -> None:
        self.model.set_submodule(name, layer)
        self._layers.append((layer, tensor_names))

    @contextmanager
    def wearing(self, adapters: Tensor) -> Iterator[nn.Module]:
        """Give silo s the adapter in row s. Gradients flow back to `adapters`."""
        count, sizes = self._count, self._sizes
        groups = sizes[:count], sizes[count : 2 * count], sizes[2 * count :]
        a, b, head = adapters.split([sum(group) for group in groups], dim=1)
        parts = [
            *a.to(self._dtype).split(groups[0], dim=1),
            *(b * self._scale).to(self._dtype).split(groups[1], dim=1),
            *(head.split(groups[2], dim=1) if groups[2] else ()),
        ]
        tensors = {
            name: part.unflatten(1, shape)
            for (name, shape), part in zip(self.layout.shapes.items(), parts, strict=True)
        }
        for layer, names in self._layers:
            layer.tensors = tuple(tensors[name] for name in names)
        try:
            yield self.model
        finally:
            for layer, _ in self._layers:
                layer.tensors = ()


def _factor_shapes(layer: nn.Module, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = tuple(layer.get_parameter("weight").shape)
    outputs, *inputs = shape[::-1] if isinstance(layer, Conv1D) else shape
    return (rank, *inputs), (outputs, rank, *[1] * (len(inputs) - 1))
