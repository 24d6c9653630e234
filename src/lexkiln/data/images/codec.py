"""Decodes image files as an image viewer displays them, and serializes their pixels as shard records."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from lexkiln.data.io.files import find_files
from lexkiln.errors import UserError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}
# EPS is excluded, because Pillow runs Ghostscript to decode it.
_ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
DECODE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError)
NO_LABEL = -1
_MAX_JPEG_SIDE = 65_500  # the limit of libjpeg
_HEADER_DTYPE = np.dtype("<i4")
HEADER_BYTES = 4 * _HEADER_DTYPE.itemsize  # height, width, channel count and label


def find_image_files(inputs: Sequence[str | Path]) -> list[Path]:
    """Return the files in `inputs` that have an image suffix, or raise UserError if there are none."""
    files = [path for path in find_files(inputs) if path.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        raise UserError(f"there are no image files in {inputs[0]}")
    return files


def decode_image(source: Path | bytes, target_side: int | None = None) -> Image.Image:
    """Return an 8-bit grayscale or RGB image, with its EXIF orientation applied and transparency composited on white.

    If `target_side` is given, a large JPEG is decoded faster at a reduced scale that keeps at least twice that many
    pixels on each side. An invalid image raises one of DECODE_ERRORS.
    """
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_ALLOWED_FORMATS) as file:
        if target_side:
            file.draft(None, (2 * target_side, 2 * target_side))
        image = ImageOps.exif_transpose(file)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no standard range")
    if image.mode.startswith("I"):  # `convert` would clip 16-bit values instead of scaling them.
        return Image.fromarray((np.asarray(image).clip(0, np.iinfo(np.uint16).max) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb_profile = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb_profile, outputMode="RGB") or image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def describe_decode_error(error: Exception) -> str:
    return "it is not an image of a known format" if isinstance(error, Image.UnidentifiedImageError) else str(error)


def serialize_image(image: Image.Image, label: int, jpeg_quality: int | None = None) -> np.ndarray:
    """Return a uint8 record: a header of HEADER_BYTES, and then the pixels in row-major order.

    With `jpeg_quality`, a JPEG file replaces the pixels if it is smaller. The record's length therefore tells which of
    the two it holds.
    """
    header = np.array([image.height, image.width, len(image.getbands()), label], _HEADER_DTYPE)
    content = image.tobytes()
    if jpeg_quality is not None and max(image.size) <= _MAX_JPEG_SIDE:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=jpeg_quality, comment=b"")  # By default, the source's comment is copied.
        content = min(content, buffer.getvalue(), key=len)
    return np.frombuffer(header.tobytes() + content, np.uint8)


def deserialize_pixels(record: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the pixels, [height, width, channel_count], and the label of a `record` from `serialize_image`."""
    height, width, channel_count, label = record[:HEADER_BYTES].view(_HEADER_DTYPE).tolist()
    content = record[HEADER_BYTES:]
    if len(content) == height * width * channel_count:
        return content.reshape(height, width, channel_count), label
    # This calls the decoder directly, because `Image.open` would parse the JPEG markers in Python.
    mode = _get_mode(channel_count)
    return convert_to_array(Image.frombytes(mode, (width, height), content.tobytes(), "jpeg", mode, "")), label


def deserialize_image(record: np.ndarray) -> tuple[Image.Image, int]:
    """Return the image and the label of a `record` from `serialize_image`."""
    pixels, label = deserialize_pixels(record)
    return convert_to_image(pixels), label


def convert_to_array(image: Image.Image) -> np.ndarray:
    """Return the pixels of `image`, of shape [height, width, channel_count]."""
    return np.atleast_3d(np.asarray(image))


def convert_to_image(pixels: np.ndarray) -> Image.Image:
    height, width, channel_count = pixels.shape
    return Image.frombytes(_get_mode(channel_count), (width, height), np.ascontiguousarray(pixels))


def convert_channels(pixels: np.ndarray, channel_count: int) -> np.ndarray:
    """Return `pixels` in grayscale if `channel_count` is 1, and otherwise in RGB."""
    if pixels.shape[2] == channel_count:
        return pixels
    return convert_to_array(convert_to_image(pixels).convert(_get_mode(channel_count)))


def resize_image(
    image: Image.Image, size: int, channel_count: int, box: tuple[float, float, float, float] | None = None
) -> Image.Image:
    """Return `image`, or its region `box` (left, top, right, bottom), resized to `size` by `size` pixels.

    The aspect ratio is not preserved. This matches the image processor of an exported model.
    """
    return image.convert(_get_mode(channel_count)).resize((size, size), Image.Resampling.BICUBIC, box)


def stack_images(images: list[Image.Image]) -> np.ndarray:
    """Return `images`, which have equal sizes, as a uint8 array of shape [image_count, height, width, channels]."""
    return np.stack(list(map(convert_to_array, images)))


def _get_mode(channel_count: int) -> str:
    return "L" if channel_count == 1 else "RGB"
