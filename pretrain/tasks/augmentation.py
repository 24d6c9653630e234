"""Label-preserving image augmentation: random resized crop, horizontal flip and RandAugment.

Every function takes its random generator as an argument. A sample's augmentation therefore depends only on its seed,
and not on the rank or the worker that builds it. Images are uint8 arrays of shape [height, width, channels].
"""

import math
from collections.abc import Callable

import numpy as np

from lexkiln.data.images import kernels
from lexkiln.pretrain.config import ImageObjectiveConfig

_MAX_LOG_ASPECT_RATIO = math.log(4 / 3)
_MAX_RANDAUGMENT_MAGNITUDE = 30
_MAX_VALUE = 255
_VALUES = np.arange(_MAX_VALUE + 1)


def _stretch_contrast(pixels: np.ndarray) -> np.ndarray:
    """Map the range of each channel linearly to [0, 255]."""
    tables = []
    for histogram in kernels.compute_histograms(pixels):
        lowest, highest = histogram.nonzero()[0][[0, -1]]
        tables.append((_VALUES - lowest) * _MAX_VALUE // (highest - lowest) if highest > lowest else _VALUES)
    return kernels.apply_lookup_tables(pixels, np.array(tables))


def _equalize_histograms(pixels: np.ndarray) -> np.ndarray:
    """Map each value to the number of darker pixels in its channel, scaled so that the brightest becomes 255."""
    tables = []
    for histogram in kernels.compute_histograms(pixels):
        darker_counts = histogram.cumsum() - histogram
        step = darker_counts[histogram.nonzero()[0][-1]] // _MAX_VALUE
        tables.append((darker_counts + step // 2) // step if step else _VALUES)
    return kernels.apply_lookup_tables(pixels, np.array(tables))


def _enhance_image(pixels: np.ndarray, baseline: np.ndarray, strength: float) -> np.ndarray:
    """Move `pixels` away from `baseline`, a version without the property to enhance, or toward it if `strength` < 0."""
    return kernels.blend_images(baseline, pixels, 1 + 0.9 * strength)


def _fill_with_mean_luma(pixels: np.ndarray) -> np.ndarray:
    return np.full_like(pixels, int(kernels.desaturate_image(pixels)[:, :, 0].mean() + 0.5))


def _rotate_image(pixels: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate the square `pixels` counterclockwise about their center, with the rounding of `Image.rotate`."""
    angle = -math.radians(degrees % 360)
    cos = round(math.cos(angle), 15)
    sin = round(math.sin(angle), 15)
    center = len(pixels) / 2
    x_offset = -cos * center - sin * center + center
    y_offset = sin * center - cos * center + center
    return kernels.warp_affine(pixels, cos, sin, x_offset, -sin, cos, y_offset)


# The 14 operations of RandAugment (Cubuk et al., 2020). Each takes a square image and a signed strength in [-1, 1].
RANDAUGMENT_OPERATIONS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "identity": lambda pixels, _: pixels,
    "autocontrast": lambda pixels, _: _stretch_contrast(pixels),
    "equalize": lambda pixels, _: _equalize_histograms(pixels),
    "rotate": lambda pixels, strength: _rotate_image(pixels, 30 * strength),
    # Solarizing inverts the values from a threshold on, and posterizing clears the lowest bits.
    "solarize": lambda pixels, strength: pixels ^ ((pixels >= round(256 * (1 - abs(strength)))) * np.uint8(255)),
    "posterize": lambda pixels, strength: pixels & (256 - (1 << round(4 * abs(strength)))),
    "color": lambda pixels, strength: _enhance_image(pixels, kernels.desaturate_image(pixels), strength),
    "contrast": lambda pixels, strength: _enhance_image(pixels, _fill_with_mean_luma(pixels), strength),
    "brightness": lambda pixels, strength: _enhance_image(pixels, np.zeros_like(pixels), strength),
    "sharpness": lambda pixels, strength: _enhance_image(pixels, kernels.smooth_image(pixels), strength),
    "shear_x": lambda pixels, strength: kernels.warp_affine(
        pixels, 1, 0.3 * strength, -0.15 * strength * len(pixels), 0, 1, 0
    ),
    "shear_y": lambda pixels, strength: kernels.warp_affine(
        pixels, 1, 0, 0, 0.3 * strength, 1, -0.15 * strength * len(pixels)
    ),
    "translate_x": lambda pixels, strength: kernels.warp_affine(pixels, 1, 0, 0.45 * strength * len(pixels), 0, 1, 0),
    "translate_y": lambda pixels, strength: kernels.warp_affine(pixels, 1, 0, 0, 0, 1, 0.45 * strength * len(pixels)),
}


def augment_image(
    pixels: np.ndarray, size: int, objective: ImageObjectiveConfig, rng: np.random.Generator
) -> np.ndarray:
    """Return a random crop of `pixels`, resized to `size` x `size`, then flipped and RandAugmented per `objective`."""
    height, width, _ = pixels.shape
    crop_box = sample_crop_box((width, height), objective.crop_scale, rng)
    pixels = kernels.resize_bicubic(pixels, size, crop_box, mirror=objective.flip and rng.random() < 0.5)
    operations = list(RANDAUGMENT_OPERATIONS.values())
    for _ in range(objective.randaugment_ops):
        sign = 1 if rng.random() < 0.5 else -1
        operation = operations[rng.integers(len(operations))]
        pixels = operation(pixels, sign * objective.randaugment_magnitude / _MAX_RANDAUGMENT_MAGNITUDE)
    return pixels


def sample_crop_box(image_size: tuple[int, int], min_area: float, rng: np.random.Generator) -> kernels.Box | None:
    """Return a random (left, top, right, bottom) box in pixels, or None for no crop if `min_area` is 1.

    The box covers a fraction of the image's area that is uniform in [`min_area`, 1]. Its aspect ratio, relative to
    the image's, is log-uniform between 3:4 and 4:3. That range is narrowed for a large area so that the box always
    fits, which makes rejection sampling unnecessary.
    """
    if min_area == 1:
        return None
    area_sample, aspect_sample, left_sample, top_sample = rng.random(4).tolist()
    area = min_area + (1 - min_area) * area_sample
    max_log_aspect_ratio = min(_MAX_LOG_ASPECT_RATIO, -math.log(area))
    aspect_ratio = math.exp(max_log_aspect_ratio * (2 * aspect_sample - 1))
    # These four values are fractions of the image's width or height.
    width = min(math.sqrt(area * aspect_ratio), 1)
    height = min(math.sqrt(area / aspect_ratio), 1)
    left = left_sample * (1 - width)
    top = top_sample * (1 - height)
    image_width, image_height = image_size
    return (
        left * image_width,
        top * image_height,
        min(left + width, 1) * image_width,
        min(top + height, 1) * image_height,
    )
