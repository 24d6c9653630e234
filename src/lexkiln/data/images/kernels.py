"""The compiled primitives of image augmentation: resizing, affine warping, blending and lookup tables.

Images are uint8 arrays of shape [height, width, channel_count]. Each function returns the same pixels as its Pillow 13
counterpart, several times faster: the arithmetic and its rounding are the same, but the inner loops run over long
contiguous rows, which the compiler vectorizes. Stored runs depend on these exact pixels, so `fastmath` must stay off.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

type Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

_BICUBIC_RADIUS = 2
_WEIGHT_BITS = 22  # Fixed-point weights leave an int32 with 8 bits for the pixel, and 2 for the sign and overshoot.
_MAX_VALUE = 255
_SMOOTHING_WEIGHT_SUM = 13
_LUMA_BITS = 16
_LUMA_WEIGHTS = (19595, 38470, 7471)  # ITU-R BT.601 in fixed point, for red, green and blue


def _compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function`, compiled at its first call. The machine code is cached if any cache directory is writable."""
    kernel = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


def _as_kernel_input(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` as a contiguous, read-only array, because numba compiles each layout and mutability anew."""
    view = np.ascontiguousarray(pixels).view()
    view.flags.writeable = False
    return view


def _flatten_image(pixels: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the values and the channel indices. A tuple's length is a constant, so loops over it are unrolled."""
    return _as_kernel_input(pixels).ravel(), tuple(range(pixels.shape[2]))


def resize_bicubic(pixels: np.ndarray, size: int, box: Box | None = None, mirror: bool = False) -> np.ndarray:
    """Return `pixels`, or their region `box`, resized to `size` by `size` with an antialiased bicubic filter.

    `mirror` also flips the result horizontally, at no cost.
    """
    height, width, _ = pixels.shape
    left, top, right, bottom = np.array(box or (0, 0, width, height), np.float32)
    row_starts, row_weights = _compute_bicubic_weights(height, top, bottom, size)
    column_starts, column_weights = _compute_bicubic_weights(width, left, right, size)
    pixels = pixels[
        row_starts[0] : row_starts[-1] + row_weights.shape[1],
        column_starts[0] : column_starts[-1] + column_weights.shape[1],
    ]
    if mirror:
        column_starts = column_starts[::-1].copy()
        column_weights = column_weights[::-1].copy()
    # Each pass rounds to uint8, so their order affects the result. This is Pillow's rule.
    if height - size > max(0, 2 * (width - size)):
        return _resample_width(_resample_height(pixels, row_starts, row_weights), column_starts, column_weights)
    return _resample_height(_resample_width(pixels, column_starts, column_weights), row_starts, row_weights)


def _resample_height(pixels: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rows = _combine_rows(_as_kernel_input(pixels.reshape(len(pixels), -1)), starts, weights)
    return rows.reshape(len(starts), *pixels.shape[1:])


def _resample_width(pixels: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Resample the columns as the rows of the transposed image, which vectorizes and so outweighs both transposes."""
    height, width, channel_count = pixels.shape
    columns = _transpose(_as_kernel_input(pixels.reshape(height, -1))).reshape(width, channel_count, -1)
    resampled = _resample_height(columns, starts, weights).reshape(len(starts) * channel_count, -1)
    return _transpose(_as_kernel_input(resampled))[:height, : len(resampled)].reshape(height, -1, channel_count)


@_compile_kernel
def _evaluate_bicubic_filter(distance: float) -> float:
    """Return Keys' cubic convolution kernel with a = -0.5 at the non-negative `distance`."""
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    if distance < _BICUBIC_RADIUS:
        return (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return 0.0


@_compile_kernel
def _compute_bicubic_weights(
    input_size: int, start: np.float32, stop: np.float32, output_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each output's first input, [output_size], and the weights from it on, [output_size, tap_count]."""
    scale = np.float64(stop - start) / output_size
    filter_scale = max(scale, 1.0)  # A wider filter prevents aliasing when downscaling.
    radius = _BICUBIC_RADIUS * filter_scale
    tap_count = 2 * math.ceil(radius) + 1
    starts = np.empty(output_size, np.int64)
    weights = np.zeros((output_size, tap_count), np.int32)
    taps = np.empty(tap_count)
    for index in range(output_size):
        center = start + (index + 0.5) * scale
        first = max(int(center - radius + 0.5), 0)
        count = min(int(center + radius + 0.5), input_size) - first
        total = 0.0
        for tap in range(count):
            taps[tap] = _evaluate_bicubic_filter(abs(first + tap - center + 0.5) * (1 / filter_scale))
            total += taps[tap]
        for tap in range(count):
            weights[index, tap] = int(taps[tap] / total * (1 << _WEIGHT_BITS) + math.copysign(0.5, taps[tap]))
        starts[index] = first
    return starts, weights


@_compile_kernel
def _combine_rows(rows: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sums of `rows`, whose first row has the index `min(starts)`."""
    first_row = min(starts[0], starts[-1])
    row_length = rows.shape[1]
    result = np.empty((len(starts), row_length), np.uint8)
    sums = np.empty(row_length, np.int32)
    for index in range(len(starts)):
        sums[:] = 1 << (_WEIGHT_BITS - 1)  # This makes the shift below round to nearest.
        for tap in range(weights.shape[1]):
            weight = weights[index, tap]
            if weight:  # Taps beyond the last row have the weight 0.
                row = rows[starts[index] - first_row + tap]
                for x in range(row_length):
                    sums[x] += weight * row[x]
        for x in range(row_length):
            result[index, x] = _clip_to_uint8(sums[x] >> _WEIGHT_BITS)
    return result


@_compile_kernel
def _clip_to_uint8(value: np.number) -> np.uint8:
    return np.uint8(min(max(np.int32(value), np.int32(0)), np.int32(_MAX_VALUE)))


@_compile_kernel
def _transpose(matrix: np.ndarray) -> np.ndarray:
    """Return the transpose of a uint8 `matrix`, with its rows padded to a multiple of 8 bytes.

    Eight input rows are interleaved into little-endian words, so the strided stores move 8 bytes each.
    """
    row_count, column_count = matrix.shape
    result = np.empty((column_count, -(-row_count // 8)), np.uint64)
    words = np.empty(column_count, np.uint64)
    for block in range(result.shape[1]):
        for column in range(column_count):
            word = np.uint64(0)
            for offset in range(8):
                row = np.uint64(min(8 * block + offset, row_count - 1))
                word |= np.uint64(matrix[row, column]) << np.uint64(8 * offset)
            words[column] = word
        for column in range(column_count):
            result[column, block] = words[column]
    return result.view(np.uint8)


def warp_affine(pixels: np.ndarray, *coefficients: float) -> np.ndarray:
    """Resample `pixels` bilinearly: given `coefficients` a to f, output (x, y) reads (ax + by + c, dx + ey + f).

    An output pixel whose source is outside the image is black.
    """
    values, channels = _flatten_image(pixels)
    packed = _pack_channels(values, channels).reshape(pixels.shape[:2])
    x_coefficients, y_coefficients = np.array(coefficients, np.float64).reshape(2, 3)
    # A shear or a translation along one axis interpolates between two pixels instead of four.
    if coefficients[3:] == (0, 1, 0):
        warped = _warp_along_axis(packed, x_coefficients, 1, channels)
    elif coefficients[:3] == (1, 0, 0):
        warped = _warp_along_axis(packed, y_coefficients, 0, channels)
    else:
        warped = _warp_along_both_axes(packed, x_coefficients, y_coefficients, channels)
    return _unpack_channels(warped.reshape(-1), channels).reshape(pixels.shape)


@_compile_kernel
def _pack_channels(values: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    """Return one uint32 for each pixel."""
    packed = np.empty(len(values) // len(channels), np.uint32)
    for index in range(len(packed)):
        pixel = 0
        for channel in range(len(channels)):
            pixel |= values[np.uint64(index * len(channels) + channel)] << (8 * channel)
        packed[index] = pixel
    return packed


@_compile_kernel
def _unpack_channels(packed: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    values = np.empty(len(packed) * len(channels), np.uint8)
    for index in range(len(packed)):
        for channel in range(len(channels)):
            values[np.uint64(index * len(channels) + channel)] = packed[index] >> (8 * channel)
    return values


@_compile_kernel
def _warp_along_axis(packed: np.ndarray, coefficients: np.ndarray, axis: int, channels: tuple[int, ...]) -> np.ndarray:
    """Warp a [height, width] array of packed pixels, whose coordinates along the other axis do not change."""
    height, width = packed.shape
    size = packed.shape[axis]
    result = np.empty((height, width), np.uint32)
    indices = np.empty((2, width), np.uint32)
    fractions = np.empty(width)
    neighbors = np.empty((2, width), np.uint32)
    for y in range(height):
        _locate_neighbors(coefficients, y, size, indices, fractions)
        for x in range(width):
            before, after = indices[0, x], indices[1, x]
            if before < size:
                neighbors[0, x] = packed[y, before] if axis else packed[before, x]
                neighbors[1, x] = packed[y, after] if axis else packed[after, x]
            else:
                neighbors[0, x] = neighbors[1, x] = 0
        for x in range(width):
            pixel = np.int32(0)
            for channel in range(len(channels)):
                shift = 8 * channel
                pixel |= np.int32(_interpolate_channel(neighbors[0, x], neighbors[1, x], shift, fractions[x])) << shift
            result[y, x] = pixel
    return result


@_compile_kernel
def _warp_along_both_axes(
    packed: np.ndarray, x_coefficients: np.ndarray, y_coefficients: np.ndarray, channels: tuple[int, ...]
) -> np.ndarray:
    """Warp a [height, width] array of packed pixels. Only the loop that gathers the neighbors is not vectorized."""
    height, width = packed.shape
    result = np.empty((height, width), np.uint32)
    columns = np.empty((2, width), np.uint32)
    rows = np.empty((2, width), np.uint32)
    x_fractions = np.empty(width)
    y_fractions = np.empty(width)
    neighbors = np.empty((4, width), np.uint32)
    for y in range(height):
        _locate_neighbors(x_coefficients, y, width, columns, x_fractions)
        _locate_neighbors(y_coefficients, y, height, rows, y_fractions)
        for x in range(width):
            left, right = columns[0, x], columns[1, x]
            top, bottom = rows[0, x], rows[1, x]
            if left < width and top < height:
                neighbors[0, x] = packed[top, left]
                neighbors[1, x] = packed[top, right]
                neighbors[2, x] = packed[bottom, left]
                neighbors[3, x] = packed[bottom, right]
            else:
                neighbors[0, x] = neighbors[1, x] = neighbors[2, x] = neighbors[3, x] = 0
        _interpolate_row(neighbors, x_fractions, y_fractions, result[y], channels)
    return result


@_compile_kernel
def _interpolate_row(
    neighbors: np.ndarray, x_fractions: np.ndarray, y_fractions: np.ndarray, row: np.ndarray, channels: tuple[int, ...]
) -> None:
    for x in range(len(row)):
        pixel = np.int32(0)
        for channel in range(len(channels)):
            shift = 8 * channel
            upper = _interpolate_channel(neighbors[0, x], neighbors[1, x], shift, x_fractions[x])
            lower = _interpolate_channel(neighbors[2, x], neighbors[3, x], shift, x_fractions[x])
            pixel |= np.int32(upper + (lower - upper) * y_fractions[x]) << shift
        row[x] = pixel


@_compile_kernel
def _locate_neighbors(coefficients: np.ndarray, y: int, size: int, indices: np.ndarray, fractions: np.ndarray) -> None:
    """Locate the source of each pixel of the output row `y`, along one axis that has `size` pixels.

    `indices`, [2, width], receives the pixels before and after the source, and `fractions` its distance from the first.
    The first index is `size` if the source is outside the image.
    """
    x_scale, y_scale, offset = coefficients
    for x in range(len(fractions)):
        position = x_scale * (np.int32(x) + 0.5) + y_scale * (y + 0.5) + offset
        before = np.floor(position - 0.5)  # The center of pixel i is at i + 0.5.
        fractions[x] = position - 0.5 - before
        is_inside = (position >= 0) & (position < size)
        indices[0, x] = max(np.int32(before), np.int32(0)) if is_inside else np.int32(size)
        indices[1, x] = min(np.int32(before + 1), np.int32(size - 1))


@_compile_kernel
def _interpolate_channel(first_pixel: int, second_pixel: int, shift: int, fraction: float) -> float:
    first = np.float64(np.int32((first_pixel >> shift) & _MAX_VALUE))
    second = np.float64(np.int32((second_pixel >> shift) & _MAX_VALUE))
    return first + (second - first) * fraction


def smooth_image(pixels: np.ndarray) -> np.ndarray:
    """Return the rounded mean of each 3 by 3 neighborhood, whose center has the weight 5. The border is unchanged."""
    values, channels = _flatten_image(pixels)
    return _smooth_rows(values.reshape(len(pixels), -1), len(channels)).reshape(pixels.shape)


@_compile_kernel
def _smooth_rows(rows: np.ndarray, channel_count: int) -> np.ndarray:
    result = rows.copy()
    column_sums = np.empty(rows.shape[1], np.uint16)
    middle_sums = column_sums[channel_count:]
    right_sums = column_sums[2 * channel_count :]
    for y in range(1, len(rows) - 1):
        for x in range(len(column_sums)):
            column_sums[x] = rows[y - 1, x] + rows[y, x] + rows[y + 1, x]
        centers = result[y, channel_count:]
        for x in range(len(right_sums)):
            total = column_sums[x] + middle_sums[x] + right_sums[x] + 4 * centers[x] + _SMOOTHING_WEIGHT_SUM // 2
            centers[x] = np.uint16(total) // np.uint16(_SMOOTHING_WEIGHT_SUM)
    return result


def blend_images(first: np.ndarray, second: np.ndarray, weight: float) -> np.ndarray:
    """Return `first + weight * (second - first)`, rounded and clipped. A `weight` outside [0, 1] extrapolates."""
    blended = _blend_values(_as_kernel_input(first).ravel(), _as_kernel_input(second).ravel(), np.float32(weight))
    return blended.reshape(first.shape)


@_compile_kernel
def _blend_values(first: np.ndarray, second: np.ndarray, weight: np.float32) -> np.ndarray:
    result = np.empty(len(first), np.uint8)
    for index in range(len(first)):
        start = np.float32(first[index])
        result[index] = _clip_to_uint8(start + weight * (np.float32(second[index]) - start) + np.float32(0.5))
    return result


def desaturate_image(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` with their luma in every channel."""
    return (
        pixels if pixels.shape[2] == 1 else _desaturate_values(_as_kernel_input(pixels).ravel()).reshape(pixels.shape)
    )


@_compile_kernel
def _desaturate_values(values: np.ndarray) -> np.ndarray:
    result = np.empty(len(values), np.uint8)
    for index in range(len(values) // 3):
        luma = 1 << (_LUMA_BITS - 1)
        for channel in range(3):
            luma += _LUMA_WEIGHTS[channel] * values[np.uint64(3 * index + channel)]
        for channel in range(3):
            result[np.uint64(3 * index + channel)] = luma >> _LUMA_BITS
    return result


def compute_histograms(pixels: np.ndarray) -> np.ndarray:
    """Return how often each value occurs in each channel, of shape [channel_count, 256]."""
    return _count_values(*_flatten_image(pixels))


@_compile_kernel
def _count_values(values: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    counts = np.zeros((len(channels), _MAX_VALUE + 1), np.int64)
    for index in range(len(values) // len(channels)):
        for channel in range(len(channels)):
            counts[channel, values[np.uint64(index * len(channels) + channel)]] += 1
    return counts


def apply_lookup_tables(pixels: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Replace each value with its entry in its channel's row of `tables`, [channel_count, 256], clipped to uint8."""
    return _look_up_values(*_flatten_image(pixels), tables.clip(0, _MAX_VALUE).astype(np.uint8)).reshape(pixels.shape)


@_compile_kernel
def _look_up_values(values: np.ndarray, channels: tuple[int, ...], tables: np.ndarray) -> np.ndarray:
    result = np.empty(len(values), np.uint8)
    for index in range(len(values) // len(channels)):
        for channel in range(len(channels)):
            offset = np.uint64(index * len(channels) + channel)
            result[offset] = tables[channel, values[offset]]
    return result
