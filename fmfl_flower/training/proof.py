"""Choosing the fastest way to run a model that gives the stock model's output.

The reference is the stock model with a random adapter merged into its weights, as in an export,
run on each example alone and without padding.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training.adapted import AdaptedModel
from fmfl_flower.training.dense import oriented
from fmfl_flower.training.layers import AdaptedLayers
from fmfl_flower.training.layout import LORA_A, LORA_B, Layout
from fmfl_flower.training.lora import BatchedLora, weight_change
from fmfl_flower.training.objective import Objective, Pick

# The norm of the difference that rounding may explain, as a share of the norm of the logits.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}
# With no other path left, only a difference that rounding could never explain refuses a model.
LAST_TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 0.5}
# The probe's BA, as a share of the norm of the weight that it is added to. A much stronger
# one makes a deep model magnify its rounding errors.
PROBE_STRENGTH = 0.05


class PathDiffers(Exception):
    pass


class PaddedPick(Pick):
    """As if it shared its batch with a longer text."""

    @property
    def length(self) -> int:
        return super().length + 3


class Reference:
    """The stock model's logits for a probe batch. Make it before anything changes the model."""

    def __init__(self, objective: Objective, layers: AdaptedLayers) -> None:
        model, self._probe = objective.model, objective.probe()
        self.layout = layers.layout(model, objective.settings.rank)
        self._dtype = model.dtype
        tensors = _random_adapter(model, self.layout, objective.settings.scale)
        self._adapter = torch.cat([tensor.flatten() for tensor in tensors.values()])
        inputs = objective.collate([self._probe], width=2).inputs
        with torch.no_grad(), _merged(model, tensors, objective.settings.scale):
            self.logits = objective.unpadded_logits(*inputs).float()
        if not self.logits.isfinite().all():
            raise FmflError(f"The model {model.name_or_path!r} gives logits that are not finite.")
        objective.check_probe(self.logits)

    def fault(
        self,
        adapted: AdaptedModel,
        *,
        silos: int = 1,
        tolerance: dict[torch.dtype, float] = TOLERANCE,
    ) -> str | None:
        """Why `adapted` cannot stand for the stock model, or None if it can.

        The other silos in the batch have adapters of NaN, so the slightest leak from them shows.
        """
        adapters = self._adapter.repeat(silos, 1)
        adapters[:-1] = math.nan
        inputs = adapted.objective.collate([PaddedPick(*self._probe)] * silos, width=2).inputs
        try:
            with torch.enable_grad():
                logits = adapted.logits(adapters.requires_grad_(), inputs)[-1]
                (gradients,) = torch.autograd.grad(logits.logsumexp(dim=1).sum(), adapters)
            difference, norm = (logits.detach() - self.logits).norm(), self.logits.norm()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"it fails with {type(error).__name__}: {gist(error)}"
        if not difference <= tolerance[self._dtype] * norm:
            return f"its logits differ from the stock model's by {difference / norm:.2%}"
        if not gradients[-1].isfinite().all():
            return "its gradient is not finite"
        # Reformer computes its own gradients, and gives none to a layer on frozen inputs.
        if norm > 0 and not gradients[-1, : self.layout.count(LORA_A)].any():
            return "no gradient reaches LoRA"
        return None


def fast_path(objective: Objective, layers: AdaptedLayers, reference: Reference) -> AdaptedModel:
    """If it raises `PathDiffers`, the objective's model is spoilt and must be loaded again."""
    objective.drop_attention_mask()
    adapted = BatchedLora(objective, layers, reference.layout)
    try:
        adapted.take_shortcuts()
    except (AttributeError, IndexError) as error:
        raise PathDiffers(f"the model is not built as expected: {gist(error)}") from None
    adapted.batches_silos = reference.fault(adapted, silos=2) is None
    if not adapted.batches_silos and (fault := reference.fault(adapted)):
        raise PathDiffers(fault)
    return adapted


def plain_path(objective: Objective, layers: AdaptedLayers, reference: Reference) -> AdaptedModel:
    # Importing PEFT is slow, and most runs never need it.
    from fmfl_flower.training.plain import PeftLora

    adapted = PeftLora(objective, layers, reference.layout)
    if reference.fault(adapted):
        adapted.pads = False
        if fault := reference.fault(adapted, tolerance=LAST_TOLERANCE):
            raise FmflError(
                f"The model {objective.settings.name!r} cannot be trained with LoRA: under plain "
                f"PEFT, {fault}. Choose other model.targets, or another model."
            )
    return adapted


def _random_adapter(model: nn.Module, layout: Layout, scale: float) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    device = next(model.parameters()).device
    tensors = {}
    for name, shape in layout.shapes.items():
        tensor = torch.randn(shape, generator=generator).to(device)
        if name.endswith(LORA_B):
            weight = model.get_parameter(name.removesuffix(LORA_B) + ".weight")
            tensor *= PROBE_STRENGTH * weight.norm().float() / tensor.norm() / scale
        else:
            # A bias would hide the logits of a model whose features are small.
            tensor *= 0 if name.endswith(".bias") else 1 / math.sqrt(tensor[0].numel())
        tensors[name] = tensor
    return tensors


class _Computed(nn.Module):
    def __init__(self, compute: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = compute


@contextmanager
def _merged(model: nn.Module, tensors: dict[str, Tensor], scale: float) -> Iterator[None]:
    """Each changed weight is computed when it is read, so the model is never held twice."""

    def with_lora(target: str, layer: nn.Module, weight: Tensor) -> Tensor:
        change = weight_change(tensors[target + LORA_A], tensors[target + LORA_B], scale)
        return (weight + oriented(change, layer)).to(weight.dtype)

    changed = []
    try:
        for name, tensor in tensors.items():
            if name.endswith(LORA_B):
                continue
            compute: Callable[[Tensor], Tensor] = tensor.to
            if name.endswith(LORA_A):
                target, key = name.removesuffix(LORA_A), "weight"
                compute = partial(with_lora, target, model.get_submodule(target))
            else:
                target, _, key = name.rpartition(".")
            layer = model.get_submodule(target)
            parametrize.register_parametrization(layer, key, _Computed(compute), unsafe=True)
            changed.append((layer, key))
        yield
    finally:
        for layer, key in changed:
            parametrize.remove_parametrizations(layer, key, leave_parametrized=False)
