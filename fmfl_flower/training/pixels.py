"""From an image to a model's inputs, as the model's own processor makes them.

Most processors resize, crop the centre, and then scale each channel. `FastPixels` does that with
images kept as uint8, and is used only if it reproduces the processor on probe images.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

Size = tuple[int, int]
"""Width and height, as in Pillow."""


def probe_images() -> list[Image.Image]:
    """A wide and a tall image of noise."""
    rng = np.random.default_rng(0)
    shapes = (37, 53, 3), (61, 43, 3)
    return [Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]


def process(processor: Any, image: Image.Image) -> dict[str, NDArray[Any]]:
    return {name: batch[0].numpy() for name, batch in processor(image, return_tensors="pt").items()}


def own_resolution(processor: Any) -> int:
    if patches := getattr(processor, "max_num_patches", None):
        return round(patches**0.5) * processor.patch_size
    crops = getattr(processor, "do_center_crop", None)
    size = processor.crop_size if crops else processor.size
    return size.get("shortest_edge") or min(size["height"], size["width"])


def at_resolution(processor: Any, side: int) -> Any:
    """The processor itself at its own resolution. At any other, it crops no margin away.

    The margin suits photographs at full size. A small image has no pixels to spare.
    """
    changes: dict[str, Any] = {"do_convert_rgb": True}
    square = {"height": side, "width": side}
    resized = side != own_resolution(processor)
    if getattr(processor, "max_num_patches", None):
        if resized:
            changes["max_num_patches"] = max(1, side // processor.patch_size) ** 2
    elif resized or not _gives_one_shape(processor):
        has_margin = getattr(processor, "crop_pct", None) is not None
        can_crop = has_margin or getattr(processor, "crop_size", None)
        keeps_aspect = can_crop and processor.size.get("shortest_edge")
        changes |= {"do_resize": True, "size": {"shortest_edge": side} if keeps_aspect else square}
        if getattr(processor, "crop_size", None):
            changes |= {"do_center_crop": True, "crop_size": square}
        if has_margin:
            changes["crop_pct"] = 1.0
    return type(processor).from_dict(processor.to_dict() | changes)


def _gives_one_shape(processor: Any) -> bool:
    wide, tall = (process(processor, image) for image in probe_images())
    return all(wide[name].shape == tall[name].shape for name in wide)


@dataclass(frozen=True)
class Geometry:
    """A resize, and then a crop of the centre to `side`."""

    side: int
    resample: int
    edge: int
    """The length to which the shorter edge is resized; both edges, unless `keeps_aspect`."""
    keeps_aspect: bool

    def resized(self, size: Size) -> Size:
        if not self.keeps_aspect:
            return self.edge, self.edge
        width, height = (int(self.edge * length / min(size)) for length in size)
        return width, height

    def apply(self, image: Image.Image) -> Image.Image:
        resized, side = self.resized(image.size), self.side
        left, top = ((length - side) // 2 for length in resized)
        box = left, top, left + side, top + side
        if max(resized) <= 16 * side:
            return image.resize(resized, self.resample).crop(box)
        # Enlarged whole, a thin strip would fill the memory.
        x, y = image.width / resized[0], image.height / resized[1]
        inside = box[0] * x, box[1] * y, box[2] * x, box[3] * y
        return image.resize((side, side), self.resample, inside)

    def apply_on_device(self, images: Tensor) -> Tensor:
        """`apply` as two matrix products, rounded after each as Pillow rounds."""
        height, width = images.shape[2:]
        across, down = (
            _resampling(before, after, self.side, self.resample, images.device)
            for before, after in zip((width, height), self.resized((width, height)), strict=True)
        )
        pixels = (images @ across).add_(0.5).floor_().clamp_(0, 255)
        return (down.T @ pixels).add_(0.5).floor_().clamp_(0, 255)


@cache
def _resampling(before: int, after: int, side: int, resample: int, device: torch.device) -> Tensor:
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    weights = np.array(identity.resize((after, before), resample))
    start = (after - side) // 2
    return torch.from_numpy(weights[:, start : start + side].copy()).to(device)


class FastPixels:
    """Output channel c is gain[c] · (input channel order[c]) + offset[c]."""

    def __init__(self, geometry: Geometry, flat: NDArray[Any], device: torch.device) -> None:
        """`flat` holds the processor's output for black, red, green and blue, one in each row."""
        self.geometry = geometry
        slopes = (flat[1:] - flat[0]) / 255
        order = np.abs(slopes).argmax(axis=0)
        self._order = None if order.tolist() == [0, 1, 2] else torch.tensor(order, device=device)
        self.gain, self._offset = (
            torch.tensor(values, dtype=torch.float32, device=device).view(3, 1, 1)
            for values in (slopes[order, range(3)], flat[0])
        )

    def finish(self, images: Tensor, *, out: Tensor) -> None:
        """`images` are uint8, channels last. Those of the full size have had their geometry."""
        pixels = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        if pixels.shape[2:] != out.shape[2:]:
            pixels = self.geometry.apply_on_device(pixels)
        if self._order is not None:
            pixels = pixels[:, self._order]
        torch.addcmul(self._offset, pixels, self.gain, out=out)


def find_fast_pixels(processor: Any, side: int, device: torch.device) -> FastPixels | None:
    """None if the processor does something else, such as cutting the image into patches."""
    images = probe_images()
    outputs = [process(processor, image) for image in images]
    if {name: part.shape for name, part in outputs[0].items()} != {"pixel_values": (3, side, side)}:
        return None
    colours = (Image.new("RGB", (8, 8), colour) for colour in ("#000", "#f00", "#0f0", "#00f"))
    flat = np.stack([process(processor, image)["pixel_values"] for image in colours])
    expected = torch.tensor(np.stack([output["pixel_values"] for output in outputs]), device=device)
    found = torch.empty_like(expected, dtype=torch.float32)
    for geometry in _likely_geometries(processor, side):
        pixels = FastPixels(geometry, flat[:, :, side // 2, side // 2], device)
        cropped = np.stack([np.asarray(geometry.apply(image)) for image in images])
        pixels.finish(torch.tensor(cropped, device=device), out=found)
        if ((found - expected).abs() <= pixels.gain.abs() / 2).all():
            return pixels
    return None


def _likely_geometries(processor: Any, side: int) -> Iterator[Geometry]:
    edge = processor.size.get("shortest_edge") or processor.size.get("height") or side
    with_margin = int(edge / (getattr(processor, "crop_pct", None) or 1))
    for length in dict.fromkeys((with_margin, edge, side)):
        for keeps_aspect in (True, False):
            if length >= side:
                yield Geometry(side, int(processor.resample), length, keeps_aspect)
