"""The random crop, and RandAugment's operations against their usual implementation with Pillow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from lexkiln.data.images.codec import convert_to_image
from lexkiln.pretrain.tasks.augmentation import RANDAUGMENT_OPERATIONS, sample_crop_box
from support.images import assert_same_pixels, make_noise_pixels

SIDE = 45


def transform_image(image, *coefficients):
    return image.transform(image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)


PILLOW_OPERATIONS = {
    "identity": lambda image, _: image,
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "rotate": lambda image, strength: image.rotate(30 * strength, Image.Resampling.BILINEAR),
    "solarize": lambda image, strength: ImageOps.solarize(image, round(256 * (1 - abs(strength)))),
    "posterize": lambda image, strength: ImageOps.posterize(image, 8 - round(4 * abs(strength))),
    "color": lambda image, strength: ImageEnhance.Color(image).enhance(1 + 0.9 * strength),
    "contrast": lambda image, strength: ImageEnhance.Contrast(image).enhance(1 + 0.9 * strength),
    "brightness": lambda image, strength: ImageEnhance.Brightness(image).enhance(1 + 0.9 * strength),
    "sharpness": lambda image, strength: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * strength),
    "shear_x": lambda image, strength: transform_image(image, 1, 0.3 * strength, -0.15 * strength * SIDE, 0, 1, 0),
    "shear_y": lambda image, strength: transform_image(image, 1, 0, 0, 0.3 * strength, 1, -0.15 * strength * SIDE),
    "translate_x": lambda image, strength: transform_image(image, 1, 0, 0.45 * strength * SIDE, 0, 1, 0),
    "translate_y": lambda image, strength: transform_image(image, 1, 0, 0, 0, 1, 0.45 * strength * SIDE),
}


@given(st.integers(1, 500), st.integers(1, 500), st.floats(0.01, 0.99), st.integers(0, 1000))
def test_crop_box_respects_image_bounds_and_min_area(width, height, min_area, seed):
    left, top, right, bottom = sample_crop_box((width, height), min_area, np.random.default_rng(seed))
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    assert (right - left) * (bottom - top) >= min_area * width * height * 0.999


def test_randaugment_operations_keep_their_order():
    """A sample's generator selects an operation by its index, so a resumed run depends on the order."""
    assert list(RANDAUGMENT_OPERATIONS) == list(PILLOW_OPERATIONS)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("name", PILLOW_OPERATIONS)
def test_randaugment_operation_matches_pillow(name, channel_count):
    noise = make_noise_pixels(0, SIDE, SIDE, channel_count)
    for pixels in (noise, noise // 2 + 40, np.full_like(noise, 200)):
        for strength in (-1, -0.3, 0, 7 / 30, 0.5, 1):
            expected = PILLOW_OPERATIONS[name](convert_to_image(pixels), strength)
            assert_same_pixels(RANDAUGMENT_OPERATIONS[name](pixels, strength), expected)
