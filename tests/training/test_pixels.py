"""A model is given the pixels that its own processor makes."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fmfl_flower.training import pixels

SQUARE, CPU = {"height": 32, "width": 32}, torch.device("cpu")
PROCESSORS = {
    "ViT": {"size": SQUARE},
    "Bit": {"size": {"shortest_edge": 37}, "crop_size": SQUARE},
    "DeiT": {"size": {"height": 36, "width": 36}, "crop_size": SQUARE},
    "ConvNext": {"size": {"shortest_edge": 32}},
    "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": SQUARE},
    "EfficientNet": {"size": SQUARE, "resample": 0, "rescale_offset": True},
}


def stock(family):
    return getattr(transformers, f"{family}ImageProcessorPil")(**PROCESSORS[family])


@pytest.fixture(scope="module", params=PROCESSORS)
def pair(request):
    own = stock(request.param)
    return own, pixels.find_fast_pixels(pixels.at_resolution(own, 32), 32, CPU)


def noise(width, height):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


def levels_off(processor, fast, image, stored):
    found = torch.empty(1, 3, 32, 32)
    fast.finish(torch.tensor(np.asarray(stored))[None], out=found)
    expected = processor(image, return_tensors="pt").pixel_values
    return ((found - expected) / fast.gain).abs()


@given(width=st.integers(8, 100), height=st.integers(8, 100))
def test_any_image_gets_the_processors_own_pixels(pair, width, height):
    own, fast = pair
    image = noise(width, height)
    assert levels_off(own, fast, image, fast.geometry.apply(image)).max() < 0.01


@given(width=st.integers(4, 31), height=st.integers(4, 31))
def test_a_small_image_enlarged_on_the_device_differs_only_by_rounding(pair, width, height):
    image = noise(width, height)
    levels = levels_off(*pair, image, image)
    assert levels.max() < 2.01
    assert levels.mean() < 0.1


@pytest.mark.parametrize("family", ["Bit", "DeiT", "ConvNext"])
def test_at_another_resolution_a_square_image_keeps_its_margin(family):
    processor, image = pixels.at_resolution(stock(family), 16), noise(8, 8)
    geometry = pixels.find_fast_pixels(processor, 16, CPU).geometry
    assert geometry.apply(image) == image.resize((16, 16), processor.resample)


def test_a_thin_strip_is_cropped_without_being_enlarged_whole():
    strip = Image.new("RGB", (1, 3_000_000), "red")
    strip.paste("blue", (0, 1_499_990, 1, 1_500_010))
    assert pixels.Geometry(224, 3, 256, True).apply(strip).getcolors() == [(224**2, (0, 0, 255))]
