"""LoRA's sum, made in place.

Autograd and the compiler would both copy a frozen layer's output before they add to it. As one
operator with its own derivative, the sum costs no copy.
"""

from typing import Any

import torch
from torch import Tensor, nn


@torch.library.custom_op("fmfl::linear_plus_product", mutates_args=())
def linear_plus_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, b: Tensor
) -> Tensor:
    """x · weightᵀ + bias + low · bᵀ, where x, low and b have a leading axis of silos."""
    return nn.functional.linear(x, weight, bias).baddbmm_(low, b.mT)


@linear_plus_product.register_fake
def _shape(x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, b: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], len(weight))


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    _, weight, _, low, b = inputs
    ctx.save_for_backward(weight, low, b)


def _differentiate(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
    weight, low, b = ctx.saved_tensors
    by_x = by_output @ weight if ctx.needs_input_grad[0] else None
    return by_x, None, None, by_output @ b, by_output.mT @ low


linear_plus_product.register_autograd(_differentiate, setup_context=_remember)
