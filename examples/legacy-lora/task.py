"""DINOv2 with a LoRA adapter and a new head, on scikit-learn's digits."""

from functools import cache

import torch
from peft import LoraConfig, get_peft_model
from sklearn.datasets import load_digits
from transformers import AutoModelForImageClassification

MODEL = "facebook/dinov2-small"
LAYERS = ["q_proj", "v_proj", "query", "value"]  # their names differ among transformers releases
SIDE = 28  # four patches an image, so that a laptop's CPU will do
VALIDATION_ROWS = 128


@cache
def model():
    """Load the model once a process. Nodes share it, so each call sets the adapter first."""
    torch.manual_seed(0)
    base = AutoModelForImageClassification.from_pretrained(MODEL, num_labels=10)
    config = LoraConfig(r=4, target_modules=LAYERS, modules_to_save=["classifier"])
    return get_peft_model(base, config)


@cache
def examples(index=None, count=None):
    """Return one of `count` partitions, or else the server's validation data."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    rows = order[:VALIDATION_ROWS] if index is None else order[VALIDATION_ROWS + index :: count]
    grey = torch.tensor(digits.images, dtype=torch.float32)[rows, None] / 8 - 1
    images = torch.nn.functional.interpolate(grey, SIDE, mode="bilinear").expand(-1, 3, -1, -1)
    return images, torch.tensor(digits.target)[rows]


def get_adapter():
    return [weight.detach().numpy().copy() for weight in _trainable()]


def set_adapter(arrays):
    for weight, array in zip(_trainable(), arrays, strict=True):
        weight.data.copy_(torch.tensor(array))


def fit(arrays, images, labels, *, steps=8, batch_size=16):
    set_adapter(arrays)
    optimiser = torch.optim.AdamW(_trainable(), lr=2e-3)
    for batch in torch.randint(len(labels), (steps, batch_size)):
        optimiser.zero_grad()
        model()(pixel_values=images[batch], labels=labels[batch]).loss.backward()
        optimiser.step()
    return get_adapter()


@torch.no_grad()
def logits(arrays, images):
    set_adapter(arrays)
    return model()(pixel_values=images).logits.numpy()


def _trainable():
    return [weight for weight in model().parameters() if weight.requires_grad]
