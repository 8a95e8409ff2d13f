"""Reading an image as a person sees it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fmfl_flower.errors import FmflError
from fmfl_flower.training.rows import Example, Rows
from fmfl_flower.training.task import PixelRanges

SUFFIXES = (
    *(".jpeg", ".jpg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm"),
)
# Of Pillow's other formats, EPS would hand the file to Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "HEIF")
DEEP_MODES = ("I;16", "I", "F")
IMAGES_SEARCHED_FOR_DEPTH = 512

Picture = Image.Image | bytes | Path


@dataclass(frozen=True)
class Scaled:
    """An image of a data set that has more than 8 bits a pixel."""

    source: Picture
    ranges: PixelRanges


def decode(where: str, source: Picture | Scaled) -> Image.Image:
    """Return it in RGB, upright, with anything transparent laid on white."""
    picture, ranges = (source.source, source.ranges) if isinstance(source, Scaled) else (source, ())
    with _opened(where, picture) as image:
        if image is not picture:
            ImageOps.exif_transpose(image, in_place=True)
        if mode := _deep_mode(image):
            known = {name: (black, white) for name, black, white in ranges}
            image = _in_8_bits(image, *(known.get(mode) or _range(mode, *_extremes(image))))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("RGB")


def with_ranges(examples: list[Example], ranges: PixelRanges) -> list[Example]:
    return [(where, Scaled(image, ranges)) for where, image in examples] if ranges else examples


def measure_ranges(rows: Rows) -> PixelRanges:
    """Find one scale for all the deep images, so that a dark one stays darker than a bright one."""

    def extremes(rows: Rows) -> Iterator[tuple[str, float, float]]:
        for block in rows.blocks():
            for where, source in block:
                with _opened(where, source) as image:
                    if mode := _deep_mode(image):
                        yield mode, *_extremes(image)

    sample = np.unique(np.linspace(0, len(rows) - 1, IMAGES_SEARCHED_FOR_DEPTH).astype(np.int64))
    if not any(extremes(rows.select(sample))):
        return ()
    spans: dict[str, tuple[float, float]] = {}
    for mode, low, high in extremes(rows):
        lowest, highest = spans.get(mode, (low, high))
        spans[mode] = min(low, lowest), max(high, highest)
    return tuple((mode, *_range(mode, *spans[mode])) for mode in sorted(spans))


@contextmanager
def reading(where: str) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        ValueError,
        SyntaxError,
        EOFError,
        RuntimeError,
        Image.DecompressionBombError,
    ) as error:
        cause = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise FmflError(
            f"{where}: cannot read the image ({cause}). Replace or remove it."
        ) from None


@contextmanager
def _opened(where: str, source: Picture) -> Iterator[Image.Image]:
    with reading(where):
        if isinstance(source, Image.Image):
            yield source
            return
        _register_heic()
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=FORMATS) as image:
            yield image


@cache
def _register_heic() -> None:
    import pi_heif

    pi_heif.register_heif_opener()


def _deep_mode(image: Image.Image) -> str | None:
    mode = image.mode[:4]  # I;16B and I;16L differ only in the order of their bytes
    return mode if mode in DEEP_MODES else None


def _extremes(image: Image.Image) -> tuple[float, float]:
    pixels = np.asarray(image)
    finite = pixels[np.isfinite(pixels)] if image.mode == "F" else pixels
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _range(mode: str, low: float, high: float) -> tuple[float, float]:
    """Return black and white: a usual range, such as 12 bits, if the values fill half of it."""
    usual = [1.0] if mode == "F" else []
    usual += [2.0**bits - 1 for bits in (8, 10, 12, 14, 16)]
    white = next((white for white in usual if high <= white), None)
    if white and low >= 0 and (low == high or high - low >= white / 2):
        return 0.0, white
    return (low, high) if low < high else (low - 1, high + 1)


def _in_8_bits(image: Image.Image, black: float, white: float) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves such an image white or black."""
    shades = (np.asarray(image, np.float64) - black) * (256 / (white - black))
    return Image.fromarray(np.nan_to_num(shades).clip(0, 255).astype(np.uint8))
