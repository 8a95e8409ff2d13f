"""Image classification. Images are kept as uint8, and enlarged and normalised on the device."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from transformers import ImageProcessingMixin

from fmfl_flower.errors import FmflError
from fmfl_flower.training import shortcuts
from fmfl_flower.training.backbone import loading
from fmfl_flower.training.objective import Batch, Objective, Pick
from fmfl_flower.training.pictures import decode
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings
from fmfl_flower.training.shard import Shard, joined
from fmfl_flower.training.task import TaskSpec

# Their position embeddings can be interpolated to any resolution, once.
PLAIN_VITS = {"vit", "deit", "dinov2", "dinov2_with_registers"}
CONVOLUTIONAL_STRIDE = 32
USUAL_RESOLUTION = 224


class _MixedSizes(Exception):
    pass


class ImageClassification(Objective):
    def __init__(self, model: Any, settings: ModelSettings, task: TaskSpec) -> None:
        super().__init__(model)
        with loading(model.name_or_path):
            stock, _ = ImageProcessingMixin.get_image_processor_dict(model.name_or_path)
        normalises = stock.get("do_normalize", True)
        self._mean = stock.get("image_mean", [0.5] * 3) if normalises else [0.0] * 3
        self._std = stock.get("image_std", [0.5] * 3) if normalises else [1.0] * 3
        mean, std = self.upload(np.array([self._mean, self._std], np.float32).reshape(2, -1, 1, 1))
        self._gain, self._offset = 1 / (255 * std), -mean / std
        self._dtype = model.dtype
        self._side = settings.resolution or choose_resolution(model, stock, task.image_size)
        self.settings = settings.model_copy(update={"resolution": self._side})
        set_resolution(model, self._side)
        patch = model.config.patch_size if model.config.model_type in PLAIN_VITS else 16
        self._tokens = (self._side // patch) ** 2 + 1

    def encode(self, rows: Rows) -> Shard:
        """Small images of one size stay small. Any others are brought to the resolution now."""
        full = (self._side, self._side)
        size = decode(*rows.read(rows.indices[:1])[0]).size if len(rows) else full
        if max(size) > self._side:
            size = full
        try:
            pixels = joined(self._decode(rows, size), np.uint8)
        except _MixedSizes:
            size = full
            pixels = joined(self._decode(rows, size), np.uint8)
        images = pixels.reshape(len(rows), size[1], size[0], 3)
        return Shard(images, np.full(len(rows), self._tokens), rows.labels)

    def _decode(self, rows: Rows, size: tuple[int, int]) -> Iterator[NDArray[np.uint8]]:
        for block in rows.blocks():
            for where, source in block:
                image = decode(where, source)
                if image.size != size:
                    if size != (self._side, self._side):
                        raise _MixedSizes
                    image = image.resize(size, Image.Resampling.BICUBIC)
                yield np.asarray(image)

    def collate(self, picks: Sequence[Pick], *, width: int) -> Batch:
        shape = (len(picks), width, 3, self._side, self._side)
        pixels = torch.empty(shape, dtype=self._dtype, device=self.device)
        for place, (shard, rows) in zip(pixels, picks, strict=True):
            images = self.upload(shard.values[np.resize(rows, width)]).permute(0, 3, 1, 2)
            torch.addcmul(self._offset, enlarge(images, self._side), self._gain, out=place)
        return Batch(self.class_targets(picks, width=width), (pixels.flatten(0, 1),))

    def logits(self, *inputs: Tensor) -> Tensor:
        return self.model(pixel_values=inputs[0]).logits

    def padded(self, length: int) -> int:
        return length

    def take_shortcuts(self) -> None:
        shortcuts.drop_attention_mask(self.model)
        shortcuts.multiply_patches(self.model)
        shortcuts.skip_unread_tokens(self.model)

    def save_preprocessor(self, folder: Path) -> None:
        processor = {
            "image_processor_type": "ViTImageProcessor",
            "do_convert_rgb": True,
            "size": {"height": self._side, "width": self._side},
            "resample": int(Image.Resampling.BICUBIC),
            "image_mean": self._mean,
            "image_std": self._std,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))


def choose_resolution(model: Any, processor: dict[str, Any], image_size: int | None) -> int:
    """The model's own resolution, or less where the images are small or there is no GPU.

    Enlarging helps a pretrained model, at a price. A GPU enlarges up to 7 times (32 px to 224),
    and a CPU up to twice and never beyond half of the usual resolution.
    """
    config = model.config
    sizes = processor.get("crop_size") or processor.get("size") or USUAL_RESOLUTION
    own = min(filter(None, sizes.values())) if isinstance(sizes, dict) else sizes
    if config.model_type in PLAIN_VITS:
        unit = config.patch_size
    elif _has_positions(model):
        return _fixed_size(config) or own
    else:
        unit = CONVOLUTIONAL_STRIDE
    side = image_size or own
    wanted = 7 * side if model.device.type == "cuda" else min(2 * side, 8 * unit, 128)
    return min(own, max(2, wanted // unit) * unit)


def set_resolution(model: Any, side: int) -> None:
    """Interpolate a plain vision transformer's position embeddings now, and not at every step."""
    config = model.config
    if config.model_type not in PLAIN_VITS:
        if side != (own := _fixed_size(config) or side) and _has_positions(model):
            raise FmflError(f"model.resolution is {side}, but this model takes only {own}.")
        return
    if side % config.patch_size:
        raise FmflError(
            f"model.resolution is {side}, but must be a multiple of this model's patch size, "
            f"{config.patch_size}."
        )
    embeddings = model.base_model.embeddings
    patches, table = embeddings.patch_embeddings, embeddings.position_embeddings
    count = (side // config.patch_size) ** 2
    tokens = table.new_empty(1, table.shape[1] - patches.num_patches + count, table.shape[2])
    resized = embeddings.interpolate_pos_encoding(tokens, side, side)
    embeddings.position_embeddings = nn.Parameter(resized.contiguous(), requires_grad=False)
    embeddings.image_size = patches.image_size = (side, side)
    patches.num_patches, config.image_size = count, side


def _fixed_size(config: Any) -> int | None:
    size = getattr(getattr(config, "vision_config", config), "image_size", None)
    return size if isinstance(size, int) else None


def _has_positions(model: nn.Module) -> bool:
    return any("pos" in name for name, _ in model.named_parameters())


def enlarge(images: Tensor, side: int) -> Tensor:
    """Pillow's bicubic resize as two matrix products, rounded after each as Pillow rounds."""
    pixels = images.to(torch.float32, memory_format=torch.contiguous_format)
    height, width = images.shape[2:]
    if width != side:
        pixels = (pixels @ _bicubic(width, side, images.device)).add_(0.5).floor_().clamp_(0, 255)
    if height != side:
        pixels = (
            (_bicubic(height, side, images.device).T @ pixels).add_(0.5).floor_().clamp_(0, 255)
        )
    return pixels


@cache
def _bicubic(before: int, after: int, device: torch.device) -> Tensor:
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    weights = np.array(identity.resize((after, before), Image.Resampling.BICUBIC))
    return torch.from_numpy(weights).to(device)
