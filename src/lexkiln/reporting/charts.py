"""Renders line charts as inline SVG, so that a page needs no script and no other file."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from lexkiln.reporting.formatting import format_abbreviated_number

type ChartPoints = Sequence[tuple[float, float]]

# Okabe and Ito's palette, which is safe for color blindness. Further lines repeat the colors with dashes.
LINE_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
# The size of a chart and the edges of its plot area, in SVG units.
_WIDTH = 460
_HEIGHT = 270
_PLOT_LEFT = 58
_PLOT_RIGHT = 442
_PLOT_TOP = 10
_PLOT_BOTTOM = 228
_MAX_POINTS_PER_LINE = 400
_MAX_MARKERS_PER_LINE = 30
_TARGET_TICK_INTERVALS = 5
_MAX_LOG_TICK_COUNT = 8
_BRANCH_MARKER_RADIUS = 4


@dataclass(frozen=True)
class BranchPoint:
    """Where a fork's line starts. `parent_index` is the line index of its parent, if the page shows that run."""

    x: float
    parent_index: int | None


@dataclass(frozen=True)
class _Axis:
    """An axis whose first and last `ticks` are at the SVG coordinates `start` and `end`."""

    ticks: Sequence[float]
    start: int
    end: int
    is_log: bool

    @classmethod
    def from_values(cls, values: Sequence[float], start: int, end: int, is_log: bool) -> _Axis:
        compute_ticks = _compute_log_ticks if is_log else _compute_ticks
        return cls(compute_ticks(min(values), max(values)), start, end, is_log)

    def compute_coordinate(self, value: float) -> float:
        transform = math.log if self.is_log else float
        first, last = transform(self.ticks[0]), transform(self.ticks[-1])
        return round(self.start + (transform(value) - first) / (last - first) * (self.end - self.start), 1)


def format_stroke_attributes(line_index: int) -> str:
    """Return the SVG attributes that give the line `line_index` its color and its dash pattern."""
    repetition, color_index = divmod(line_index, len(LINE_COLORS))
    stroke = f'stroke="{LINE_COLORS[color_index]}"'
    return f'{stroke} stroke-dasharray="{2 + 4 * repetition} 3"' if repetition else stroke


def render_line_chart(
    title: str, x_label: str, lines: Mapping[int, ChartPoints], branch_points: Mapping[int, BranchPoint]
) -> str:
    """Return an HTML figure. The keys of both mappings are the line indices that select the strokes.

    The figure has an SVG for each combination of linear and logarithmic axes, and the page's style sheet shows one of
    them by its class. An axis with a value that is not positive is always linear.
    """
    branch_points = {index: branch for index, branch in branch_points.items() if index in lines}
    arrays = {index: np.array(points, float) for index, points in lines.items()}
    is_x_positive, is_y_positive = (np.concatenate(list(arrays.values())) > 0).all(0).tolist()
    svgs = []
    for x_scale, y_scale in itertools.product(("linear", "log"), repeat=2):
        is_x_log = x_scale == "log" and is_x_positive
        is_y_log = y_scale == "log" and is_y_positive
        plot = _render_plot(x_label, arrays, branch_points, is_x_log, is_y_log)
        attributes = f'class="x-{x_scale} y-{y_scale}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
        svgs.append(f'<svg {attributes} role="img" aria-label="{escape(title)}">{plot}</svg>')
    note = "" if is_y_positive else ' <small class="y-log">(linear: not all values are positive)</small>'
    return f"<figure><figcaption>{escape(title)}{note}</figcaption>{''.join(svgs)}</figure>"


def _render_plot(
    x_label: str,
    lines: Mapping[int, np.ndarray],
    branch_points: Mapping[int, BranchPoint],
    is_x_log: bool,
    is_y_log: bool,
) -> str:
    """Return the SVG elements of the axes and of `lines`, each of shape [point_count, 2]."""
    lines = {index: _downsample_points(points, is_x_log) for index, points in lines.items()}
    x_values, y_values = np.concatenate(list(lines.values())).T.tolist()
    x_values += [branch.x for branch in branch_points.values()]
    x_axis = _Axis.from_values(x_values, _PLOT_LEFT, _PLOT_RIGHT, is_x_log)
    y_axis = _Axis.from_values(y_values, _PLOT_BOTTOM, _PLOT_TOP, is_y_log)
    elements = _render_axes(x_label, x_axis, y_axis)
    vertices_by_line = {
        index: [(x_axis.compute_coordinate(x), y_axis.compute_coordinate(y)) for x, y in points.tolist()]
        for index, points in lines.items()
    }
    for index, vertices in vertices_by_line.items():
        if len(vertices) <= _MAX_MARKERS_PER_LINE:
            markers = "".join(f"M{x},{y}h0.01" for x, y in vertices)  # Round line caps draw these as dots.
            elements.append(f'<path class="dots" {format_stroke_attributes(index)} d="{markers}"/>')
    branch_markers = []
    # In this order, a parent that is itself a fork has been joined to its own parent.
    for index, branch in sorted(branch_points.items(), key=lambda item: item[1].x):
        stroke = format_stroke_attributes(index % len(LINE_COLORS))
        branch_x = x_axis.compute_coordinate(branch.x)
        elements.append(f'<path class="branch-line" {stroke} d="M{branch_x} {_PLOT_TOP}V{_PLOT_BOTTOM}"/>')
        parent_vertices = [] if branch.parent_index is None else vertices_by_line.get(branch.parent_index, [])
        if joint := _find_joint(parent_vertices, branch_x):
            vertices_by_line[index].insert(0, joint)
            center = f'cx="{joint[0]}" cy="{joint[1]}"'
            branch_markers.append(f'<circle class="branch" {stroke} {center} r="{_BRANCH_MARKER_RADIUS}"/>')
    for index, vertices in vertices_by_line.items():
        points_text = " ".join(f"{x},{y}" for x, y in vertices)
        elements.append(f'<polyline {format_stroke_attributes(index)} points="{points_text}"/>')
    return "".join(elements + branch_markers)


def _render_axes(x_label: str, x_axis: _Axis, y_axis: _Axis) -> list[str]:
    elements = [_render_label(x_label, (_PLOT_LEFT + _WIDTH) / 2, _HEIGHT - 4, "middle")]
    for tick in y_axis.ticks:
        y = y_axis.compute_coordinate(tick)
        elements.append(f'<path class="grid" d="M{_PLOT_LEFT} {y}H{_PLOT_RIGHT}"/>')
        elements.append(_render_label(format_abbreviated_number(tick), _PLOT_LEFT - 6, y + 4, "end"))
    for tick in x_axis.ticks:
        x = x_axis.compute_coordinate(tick)
        elements.append(_render_label(format_abbreviated_number(tick), x, _PLOT_BOTTOM + 17, "middle"))
    return elements


def _find_joint(parent_vertices: ChartPoints, branch_x: float) -> tuple[float, float] | None:
    """Return the last point of the parent's drawn line that is not after `branch_x`, if it has one."""
    if not parent_vertices or parent_vertices[0][0] > branch_x:
        return None
    x_values, y_values = zip(*parent_vertices, strict=True)
    x = min(branch_x, x_values[-1])
    return x, round(float(np.interp(x, x_values, y_values)), 1)


def _render_label(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _downsample_points(points: np.ndarray, is_x_log: bool) -> np.ndarray:
    """Return the means of at most `_MAX_POINTS_PER_LINE` ranges of `points`, with shape [range_count, 2].

    The ranges are equally wide on the axis, so a logarithmic one keeps the first steps apart.
    """
    if len(points) <= _MAX_POINTS_PER_LINE:
        return points
    space_evenly = np.geomspace if is_x_log else np.linspace
    edges = space_evenly(points[0, 0], points[-1, 0], _MAX_POINTS_PER_LINE, endpoint=False)
    ranges = np.split(points, np.searchsorted(points[:, 0], edges[1:]))
    return np.array([range_points.mean(0) for range_points in ranges if len(range_points)])


def _compute_log_ticks(minimum: float, maximum: float) -> list[float]:
    """Return from 2 to `_MAX_LOG_TICK_COUNT` positive round numbers that enclose `minimum` and `maximum`."""
    if maximum < 3 * minimum:  # Powers of ten would leave most of so short an axis empty.
        return _compute_ticks(minimum, maximum)
    first_exponent = math.floor(math.log10(minimum))
    last_exponent = math.ceil(math.log10(maximum))
    ticks = [factor * 10.0**exponent for exponent in range(first_exponent, last_exponent + 1) for factor in (1, 2, 5)]
    ticks = ticks[max(0, bisect.bisect_right(ticks, minimum) - 1) : bisect.bisect_left(ticks, maximum) + 1]
    if len(ticks) <= _MAX_LOG_TICK_COUNT:
        return ticks
    stride = math.ceil((last_exponent - first_exponent) / (_MAX_LOG_TICK_COUNT - 1))
    return [10.0**exponent for exponent in range(first_exponent, last_exponent + stride, stride)]


def _compute_ticks(minimum: float, maximum: float) -> list[float]:
    """Return at least two evenly spaced round numbers that enclose the range from `minimum` to `maximum`."""
    min_interval = (maximum - minimum or abs(maximum) or 1) / _TARGET_TICK_INTERVALS
    magnitude = 10 ** math.floor(math.log10(min_interval))
    interval = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_interval)
    first_index = math.floor(minimum / interval)
    last_index = max(math.ceil(maximum / interval), first_index + 1)
    return [index * interval for index in range(first_index, last_index + 1)]
