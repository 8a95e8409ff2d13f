"""The plain path: the stock model with PEFT's own LoRA layers, one silo at a time."""

import warnings
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor
from torch.func import functional_call

from fmfl_flower.training.adapted import AdaptedModel, SiloLayer
from fmfl_flower.training.layers import AdaptedLayers
from fmfl_flower.training.layout import LORA_A, LORA_B, Layout
from fmfl_flower.training.objective import Objective


class PeftFactor(SiloLayer):
    """PEFT's layer for A or B, with its weight taken from the flat adapter."""

    def forward(self, x: Tensor) -> Tensor:
        return functional_call(self.base, {"weight": self.tensors[0][0]}, x)


class PeftLora(AdaptedModel):
    pads = True
    """False for a model whose output depends on padding: it runs each example alone."""

    def __init__(self, objective: Objective, layers: AdaptedLayers, layout: Layout) -> None:
        super().__init__(objective, layers, layout)
        options: Any = {"r": objective.settings.rank, "lora_alpha": objective.settings.alpha}
        config = LoraConfig(target_modules=list(layers.targets), **options)
        # PEFT warns that it has noticed GPT-2's transposed weights.
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(config, self.model).requires_grad_(False)
        for target in layers.targets:
            for factor in (target + LORA_A, target + LORA_B):
                name = factor.removesuffix("weight") + "default"
                self._install(name, PeftFactor(self.model.get_submodule(name).float()), [factor])

    def _forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        forward = self.objective.stock_logits if self.pads else self.objective.unpadded_logits
        return forward(*inputs)
