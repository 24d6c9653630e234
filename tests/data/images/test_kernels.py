"""The compiled image kernels give exactly Pillow's pixels."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps

from lexkiln.data.images import kernels
from lexkiln.data.images.codec import convert_to_image
from support.images import assert_same_pixels, make_noise_pixels

SIDES = st.integers(1, 90)
IMAGES = st.builds(make_noise_pixels, st.integers(0, 1000), SIDES, SIDES, st.sampled_from([1, 3]))
MARGINS = st.floats(0, 0.45)


@given(IMAGES, SIDES, st.none() | st.tuples(MARGINS, MARGINS, MARGINS, MARGINS))
@example(make_noise_pixels(0, 256, 341), 224, (0.1, 0.2, 0.3, 0.01))
@example(make_noise_pixels(0, 341, 256), 224, (0.1, 0.2, 0.3, 0.01))  # A tall image is resampled vertically first.
@example(make_noise_pixels(0, 32, 32), 32, None)
def test_resize_bicubic_matches_pillow(pixels, size, margins):
    height, width, _ = pixels.shape
    box = margins and (margins[0] * width, margins[1] * height, (1 - margins[2]) * width, (1 - margins[3]) * height)
    expected = convert_to_image(pixels).resize((size, size), Image.Resampling.BICUBIC, box)
    assert_same_pixels(kernels.resize_bicubic(pixels, size, box), expected)
    assert_same_pixels(kernels.resize_bicubic(pixels, size, box, mirror=True), ImageOps.mirror(expected))


@given(IMAGES, st.tuples(*[st.floats(-2, 2), st.floats(-2, 2), st.floats(-40, 40)] * 2))
@example(make_noise_pixels(0, 20, 30), (1, 0, 0.5, 0, 1, -0.5))  # Sources lie exactly on the image's edges.
@example(make_noise_pixels(0, 60, 50), (0.9, 0.3, -7, 0, 1, 0))
@example(make_noise_pixels(0, 60, 50), (1, 0, 0, -0.3, 0.9, 9))
@example(make_noise_pixels(0, 60, 50), (0.9, 0.3, -7, -0.3, 0.9, 9))
def test_warp_affine_matches_pillow(pixels, coefficients):
    image = convert_to_image(pixels)
    expected = image.transform(image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
    assert_same_pixels(kernels.warp_affine(pixels, *coefficients), expected)


@given(IMAGES)
def test_smooth_image_matches_pillow(pixels):
    assert_same_pixels(kernels.smooth_image(pixels), convert_to_image(pixels).filter(ImageFilter.SMOOTH))


@pytest.mark.parametrize("weight", [0, 0.1, 0.5, 0.73, 1, 1.27, 1.9])
def test_blend_images_matches_pillow(weight):
    first = make_noise_pixels(0, 200, 200)
    second = make_noise_pixels(1, 200, 200)
    expected = Image.blend(convert_to_image(first), convert_to_image(second), weight)
    assert_same_pixels(kernels.blend_images(first, second, weight), expected)
