"""Reading an image as a person sees it."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fmfl_flower.errors import FmflError

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif")
# Of Pillow's other formats, EPS would hand the file to Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def decode(where: str, source: Image.Image | bytes | Path) -> Image.Image:
    """Return it in RGB, upright, with anything transparent laid on white."""
    try:
        if isinstance(source, Image.Image):
            return _as_seen(source)
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=FORMATS) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return _as_seen(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise FmflError(
            f"{where}: cannot read the image ({cause}). Replace or remove it."
        ) from None


def _as_seen(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip 16-bit grey at 255, which leaves it white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
