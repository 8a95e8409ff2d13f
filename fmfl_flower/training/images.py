"""Image classification. Images are kept as uint8, and enlarged and normalised on the device."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from fmfl_flower.errors import FmflError
from fmfl_flower.training import pixels
from fmfl_flower.training.objective import Batch, Objective, Pick
from fmfl_flower.training.pictures import decode
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings
from fmfl_flower.training.shard import Shard, joined
from fmfl_flower.training.task import TaskSpec

# Their position embeddings can be interpolated to any resolution, once.
PLAIN_VITS = {"vit", "deit", "dinov2", "dinov2_with_registers"}
CONVOLUTIONAL_STRIDE = 32


class _MixedSizes(Exception):
    pass


class ImageClassification(Objective):
    def __init__(
        self, model: Any, settings: ModelSettings, task: TaskSpec, source: str, revision: str | None
    ) -> None:
        super().__init__(model, task)
        self._dtype = model.dtype
        self._has_batch_norm = any(isinstance(one, nn.BatchNorm2d) for one in model.modules())
        stock = AutoImageProcessor.from_pretrained(
            source, revision=revision, backend="pil", trust_remote_code=False
        )
        own = pixels.own_resolution(stock)
        self._use(stock, settings.resolution or choose_resolution(model, own, task.image_size))
        if model.config.model_type in PLAIN_VITS:
            interpolate_positions(model, self._side)
        elif self._side != own and not self._runs():
            own = _fixed_size(model.config) or own
            if settings.resolution not in (None, own):
                raise FmflError(
                    f"model.resolution is {self._side}, which this model does not take. "
                    f"Its own is {own}."
                )
            self._use(stock, own)
        self.settings = settings.model_copy(update={"resolution": self._side})

    def _use(self, stock: Any, side: int) -> None:
        self._side, self.processor = side, pixels.at_resolution(stock, side)
        self._fast = pixels.find_fast_pixels(self.processor, side, self.device)
        example = pixels.process(self.processor, pixels.probe_images()[0])
        self._names = list(example)
        self._record = np.dtype([(name, part.dtype, part.shape) for name, part in example.items()])
        config = self.model.config
        patch = config.patch_size if config.model_type in PLAIN_VITS else 16
        self._tokens = (side // patch) ** 2 + 1

    @torch.no_grad()
    def _runs(self) -> bool:
        try:
            self.stock_logits(*self.collate([self.probe()], width=2).inputs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError):
            return False
        return True

    def encode(self, rows: Rows) -> Shard:
        if self._fast is None:
            values = joined(map(self._processed, _decoded(rows)), self._record)
        else:
            values = self._as_uint8(rows, self._fast.geometry)
        return Shard(values, np.full(len(rows), self._tokens), rows.labels)

    def _processed(self, image: Image.Image) -> NDArray[Any]:
        return np.array(tuple(pixels.process(self.processor, image).values()), self._record)

    def _as_uint8(self, rows: Rows, geometry: pixels.Geometry) -> NDArray[np.uint8]:
        """Small images of one size stay small. Any others are brought to the resolution now."""
        full = (self._side, self._side)
        size = next(_decoded(rows.select([0]))).size if len(rows) else full
        if size != full and max(size) <= self._side:
            try:
                return _stacked(_decoded(rows), size)
            except _MixedSizes:
                pass
        return _stacked(map(geometry.apply, _decoded(rows)), full)

    def probe(self) -> Pick:
        return Pick(self.encode(Rows.of(pixels.probe_images())), np.arange(2))

    def collate(self, picks: Sequence[Pick], *, width: int) -> Batch:
        if self._has_batch_norm and len(picks) * width == 1:
            # For a lone image in some memory layouts, torch gets batch norm's gradient wrong.
            width = 2
        targets = self.class_targets(picks, width=width)
        parts = [shard.values[np.resize(rows, width)] for shard, rows in picks]
        if self._fast is None:
            records = np.concatenate(parts)
            fields = (self.upload(records[name].copy()) for name in self._names)
            inputs = (x.to(self._dtype) if x.is_floating_point() else x for x in fields)
            return Batch(targets, tuple(inputs))
        shape = (len(picks), width, 3, self._side, self._side)
        batch = torch.empty(shape, dtype=self._dtype, device=self.device)
        for place, images in zip(batch, parts, strict=True):
            self._fast.finish(self.upload(images), out=place)
        return Batch(targets, (batch.flatten(0, 1),))

    def stock_logits(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self._names, inputs, strict=True))).logits

    def unpadded_logits(self, *inputs: Tensor) -> Tensor:
        examples = zip(*(part.split(1) for part in inputs), strict=True)
        return torch.cat([self.stock_logits(*example) for example in examples])

    def padded(self, length: int) -> int:
        return length

    def save_preprocessor(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)


def _decoded(rows: Rows) -> Iterator[Image.Image]:
    return (decode(*example) for block in rows.blocks() for example in block)


def _stacked(images: Iterable[Image.Image], size: pixels.Size) -> NDArray[np.uint8]:
    def checked(image: Image.Image) -> NDArray[np.uint8]:
        if image.size != size:
            raise _MixedSizes
        return np.asarray(image)

    return joined(map(checked, images), np.uint8).reshape(-1, size[1], size[0], 3)


def choose_resolution(model: Any, own: int, image_size: int | None) -> int:
    """The model's own resolution, or less where the images are small or there is no GPU.

    Enlarging helps a pretrained model, at a price. A GPU enlarges up to 7 times (32 px to 224),
    and a CPU up to twice and never beyond half of the usual resolution.
    """
    config = model.config
    if config.model_type in PLAIN_VITS:
        unit = config.patch_size
    elif _has_positions(model):
        return _fixed_size(config) or own
    else:
        unit = CONVOLUTIONAL_STRIDE
    side = image_size or own
    wanted = 7 * side if model.device.type == "cuda" else min(2 * side, 8 * unit, 128)
    return min(own, max(2, wanted // unit) * unit)


def interpolate_positions(model: Any, side: int) -> None:
    """Interpolate a plain vision transformer's position embeddings now, and not at every step."""
    config = model.config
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
