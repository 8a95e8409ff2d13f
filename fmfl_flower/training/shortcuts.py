"""Changes to a stock model that save work and leave its logits and gradients as they were."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

UNMASKED, WATCHED = "fmfl_unmasked", "fmfl_watched"

# For architectures whose head reads only the first token: the parts of a block that come after
# attention and treat each token alone.
AFTER_ATTENTION = {
    "bert": ("attention.output.dense", "intermediate"),
    "roberta": ("attention.output.dense", "intermediate"),
    "xlm-roberta": ("attention.output.dense", "intermediate"),
    "distilbert": ("attention.out_lin", "ffn"),
}


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [block for block in model.modules() if isinstance(block, GradientCheckpointingLayer)]


def drop_attention_mask(model: Any, run: Callable[[], object]) -> None:
    """For images, and for causal models padded on the right, where no padding is ever attended to.

    Under graph capture or compilation, transformers builds a mask that hides nothing, and that
    rules out the fast attention kernels. It builds none for an attention of another name.
    The mask stays if, in a `run` of the model, transformers needs one or is told of a window.
    """
    if model.config._attn_implementation != "sdpa" or not model._supports_attention_backend:
        return
    needed = []

    def watched_mask(*arguments: Any, **options: Any) -> Tensor | None:
        mask = sdpa_mask(*arguments, **options)
        needed.append(mask is not None or options.get("local_size") is not None)
        return mask

    AttentionMaskInterface.register(WATCHED, watched_mask)
    for name in (WATCHED, UNMASKED):
        AttentionInterface.register(name, sdpa_attention_forward)
    model.set_attn_implementation(WATCHED)
    try:
        with torch.no_grad():
            run()
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        needed.append(True)
    model.set_attn_implementation("sdpa" if any(needed) else UNMASKED)


class FirstTokenOnly(nn.Module):
    """The residual sum that follows spreads the one result over the tokens that nobody reads."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, hidden: Tensor) -> Tensor:
        return self.inner(hidden[:, :1])


class LastVitBlock(GradientCheckpointingLayer):
    """Computes the class token alone. The other tokens serve only as its keys and values."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.attention, self.mlp = block.attention, block.mlp
        self.before, self.after = block.layernorm_before, block.layernorm_after

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        attention, normed = self.attention, self.before(hidden)
        query, key, value = (
            part.unflatten(2, (-1, attention.head_dim))
            for part in (
                attention.q_proj(normed[:, :1]),
                attention.k_proj(normed),
                attention.v_proj(normed),
            )
        )
        # With one query, plain sums are faster than the attention kernels.
        scores = (query * key).sum(dim=3, keepdim=True, dtype=torch.float32) * attention.scaling
        mixed = (scores.softmax(dim=1).to(value.dtype) * value).sum(dim=1, keepdim=True)
        first = hidden[:, :1] + attention.o_proj(mixed.flatten(2))
        return first + self.mlp(self.after(first))


def skip_unread_tokens(model: Any) -> None:
    if model.config.model_type == "vit":
        model.vit.layers[-1] = LastVitBlock(model.vit.layers[-1])
    for name in AFTER_ATTENTION.get(model.config.model_type, ()):
        last = blocks_of(model)[-1]
        last.set_submodule(name, FirstTokenOnly(last.get_submodule(name)))


class PatchProduct(nn.Module):
    """A convolution over patches that do not overlap, as the one matrix product that it is."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, pixels: Tensor) -> Tensor:
        height, width = self.weight.shape[2:]
        patches = pixels.unfold(2, height, height).unfold(3, width, width)
        flat = patches.permute(0, 2, 3, 1, 4, 5).flatten(3)
        return nn.functional.linear(flat, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def multiply_patches(model: nn.Module) -> None:
    for name, conv in list(model.named_modules()):
        if name.endswith("patch_embeddings.projection") and isinstance(conv, nn.Conv2d):
            apart = conv.kernel_size == conv.stride and conv.padding == (0, 0)
            if apart and conv.groups == 1:
                model.set_submodule(name, PatchProduct(conv))
