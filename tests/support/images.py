"""Small images for the tests, and ways to read and compare them."""

import platform

import numpy as np
from PIL import Image

from lexkiln.data.images import codec
from lexkiln.data.prepared.dataset import PreparedDataset


def make_noise_pixels(seed, height, width, channel_count=3):
    return np.random.default_rng(seed).integers(256, size=(height, width, channel_count), dtype=np.uint8)


def make_noise_image(seed, size=8):
    return Image.fromarray(make_noise_pixels(seed, size, size))


def make_smooth_image(seed, size=(64, 48)):
    """Return an image that JPEG compresses well."""
    return Image.fromarray(make_noise_pixels(seed, 3, 3)).resize(size, Image.Resampling.BICUBIC)


def read_prepared_images(directory):
    """Return the split and the class name of each image, keyed by its pixel bytes."""
    data = PreparedDataset(directory)
    rows = (
        (split, *codec.deserialize_image(record))
        for split in ("train", "validation")
        for record in data.open_split(split)
    )
    return {
        image.tobytes(): (split, data.manifest.images.labels[label] if label >= 0 else None)
        for split, image, label in rows
    }


def assert_same_pixels(pixels, expected_image):
    """On ARM, Pillow is compiled with fused multiply-add, which can round a value the other way."""
    tolerance = 0 if platform.machine() == "x86_64" else 1
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels.astype(int), np.atleast_3d(np.asarray(expected_image, int)), atol=tolerance)
