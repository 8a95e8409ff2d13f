"""A frozen model that runs with any adapter: what the fast and the plain path have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fmfl_flower.training.layers import AdaptedLayers
from fmfl_flower.training.layout import Layout
from fmfl_flower.training.objective import Objective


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


class HeadLayer(SiloLayer):
    """A linear layer that each silo trains in full, in fp32. `base` is the checkpoint's layer."""

    def __init__(self, base: nn.Module, *, gives: torch.dtype) -> None:
        super().__init__(base)
        self._gives = gives

    def forward(self, x: Tensor) -> Tensor:
        weight, *bias = self.tensors
        y = torch.bmm(x.reshape(len(weight), -1, x.shape[-1]).float(), weight.mT)
        if bias:
            y = y + bias[0][:, None]
        return y.view(*x.shape[:-1], -1).to(self._gives)


class AdaptedModel(ABC):
    """Changes `objective.model` in place. Subclasses add LoRA; the head is the same for all."""

    batches_silos = False
    """Whether one pass may hold several silos, each with its own adapter."""
    compiles = False
    """Whether a GPU may record and compile its passes."""

    def __init__(self, objective: Objective, layers: AdaptedLayers, layout: Layout) -> None:
        self.objective, self.model = objective, objective.model
        self.layers, self.layout = layers, layout
        self._dtype = self.model.dtype
        self._installed: list[tuple[SiloLayer, list[str]]] = []
        for name in layers.head:
            base = self.model.get_submodule(name)
            # Screening reads small changes in the logits, which 16 bits would round away.
            gives = torch.float32 if name in layers.output else self._dtype
            names = [key for key in (f"{name}.weight", f"{name}.bias") if key in layout.shapes]
            self._install(name, HeadLayer(base, gives=gives), names)

    def logits(self, adapters: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        """(silos, predictions, classes) in fp32, where silo s uses the adapter in row s.

        Gradients flow back to `adapters`.
        """
        with self._use_adapters(adapters):
            return self._forward(inputs).float().unflatten(0, (len(adapters), -1))

    @abstractmethod
    def _forward(self, inputs: tuple[Tensor, ...]) -> Tensor: ...

    def _split(self, adapters: Tensor) -> list[Tensor]:
        """One part for each tensor of the layout."""
        return list(adapters.split(self.layout.sizes, dim=1))

    def _install(self, name: str, layer: SiloLayer, tensor_names: list[str]) -> None:
        self.model.set_submodule(name, layer)
        self._installed.append((layer, tensor_names))

    @contextmanager
    def _use_adapters(self, adapters: Tensor) -> Iterator[None]:
        parts = zip(self.layout.shapes.items(), self._split(adapters), strict=True)
        tensors = {name: part.unflatten(1, shape) for (name, shape), part in parts}
        for layer, names in self._installed:
            layer.tensors = tuple(tensors[name] for name in names)
        try:
            yield
        finally:
            for layer, _ in self._installed:
                layer.tensors = ()
