"""The fast path: many silos' adapters over one frozen model.

A batch holds the same number of examples from each silo, silo after silo. The frozen layers see
one large batch. Only the layers here tell the silos apart, by reading that batch as
(silos, rows, features), so no architecture has to be rewritten.
"""

import torch
from torch import Tensor, nn

from fmfl_flower.training.adapted import AdaptedModel, SiloLayer
from fmfl_flower.training.dense import Dense, matrix_of
from fmfl_flower.training.fused import linear_plus_product
from fmfl_flower.training.layers import AdaptedLayers
from fmfl_flower.training.layout import LORA_A, LORA_B, Layout
from fmfl_flower.training.objective import Objective
from fmfl_flower.training.packed import FrozenProduct, pack_frozen_layers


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


class BatchedLora(AdaptedModel):
    compiles = True

    def __init__(self, objective: Objective, layers: AdaptedLayers, layout: Layout) -> None:
        super().__init__(objective, layers, layout)
        self._scale, self._sizes = objective.settings.scale, layout.sizes
        for name in layers.targets:
            base = self.model.get_submodule(name)
            kind = DenseLora if isinstance(base, Dense) else ConvLora
            self._install(name, kind(base), [name + LORA_A, name + LORA_B])

    def take_shortcuts(self) -> None:
        self.objective.take_shortcuts()
        pack_frozen_layers(self.model)

    def _forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return self.objective.logits(*inputs)

    def _split(self, adapters: Tensor) -> list[Tensor]:
        """All of A, and all of B, are scaled and cast at once."""
        count, sizes = len(self.layers.targets), self._sizes
        groups = sizes[:count], sizes[count : 2 * count], sizes[2 * count :]
        a, b, head = adapters.split([sum(group) for group in groups], dim=1)
        return [
            *a.to(self._dtype).split(groups[0], dim=1),
            *(b * self._scale).to(self._dtype).split(groups[1], dim=1),
            *(head.split(groups[2], dim=1) if groups[2] else ()),
        ]


def weight_change(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """(α / r) BA, as (outputs, inputs) or in the shape of a convolution's weight."""
    return (scale * b.flatten(1) @ a.flatten(1)).view(len(b), *a.shape[1:])
