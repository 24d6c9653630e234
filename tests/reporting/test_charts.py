"""The geometry of SVG line charts."""

import re

import pytest
from hypothesis import given, strategies

from lexkiln.reporting.charts import BranchPoint, render_line_chart


def render_svg(lines, branch_points=None, scales="x-linear y-linear"):
    figure = render_line_chart("loss", "tokens", lines, branch_points or {})
    return re.search(f'<svg class="{scales}".*?</svg>', figure)[0]


def parse_lines(svg):
    lines = re.findall(r'points="([^"]*)"', svg)
    return [[tuple(map(float, vertex.split(","))) for vertex in line.split()] for line in lines]


def parse_ticks(svg):
    """Return the coordinates of the x ticks and of the y ticks, by label."""
    x_ticks = {label: float(x) for x, label in re.findall(r'x="([\d.]+)" y="245" text-anchor="middle">([^<]+)', svg)}
    y_ticks = {label: float(y) for y, label in re.findall(r'd="M\d+ ([\d.]+)H\d+"/><text[^>]*>([^<]+)', svg)}
    return x_ticks, y_ticks


def test_line_chart_aligns_points_with_ticks():
    svg = render_svg({0: [(0, 10), (2000, 4), (5000, 0)]})
    x_ticks, y_ticks = parse_ticks(svg)
    expected = [(x_ticks["0"], y_ticks["10"]), (x_ticks["2k"], y_ticks["4"]), (x_ticks["5k"], y_ticks["0"])]
    assert parse_lines(svg) == [expected]


def test_log_axes_draw_power_law_as_straight_line():
    svg = render_svg({0: [(10, 100), (1000, 10), (100_000, 1)]}, scales="x-log y-log")
    x_ticks, y_ticks = parse_ticks(svg)
    ((first, middle, last),) = parse_lines(svg)
    assert middle == (x_ticks["1k"], y_ticks["10"]) == ((first[0] + last[0]) / 2, (first[1] + last[1]) / 2)


def test_log_axis_stays_linear_with_non_positive_value():
    lines = {0: [(1, 5), (2, 0), (3, -1)]}
    assert parse_lines(render_svg(lines, scales="x-linear y-log")) == parse_lines(render_svg(lines))


def test_log_axis_does_not_average_first_steps():
    svg = render_svg({0: [(step, 1 / step) for step in range(1, 10_001)]}, scales="x-log y-log")
    x_ticks, y_ticks = parse_ticks(svg)
    (line,) = parse_lines(svg)
    assert len(line) <= 400
    assert line[0] == (x_ticks["1"], y_ticks["1"])


@given(strategies.lists(strategies.floats(2**-40, 2**60, width=32), min_size=1, max_size=4))
def test_log_axis_encloses_all_values(values):
    svg = render_svg({0: list(enumerate(values, 1))}, scales="x-log y-log")
    assert all(58 <= x <= 442 and 10 <= y <= 228 for x, y in parse_lines(svg)[0])


@pytest.mark.parametrize("scales", ["x-linear y-linear", "x-log y-log"])
def test_fork_starts_on_drawn_line_of_its_parent(scales):
    lines = {0: [(9, 1)], 1: [(8, 2)], 2: [(1, 9), (5, 3)]}
    svg = render_svg(lines, {0: BranchPoint(4, parent_index=1), 1: BranchPoint(2, parent_index=2)}, scales)
    grandchild, child, root = parse_lines(svg)
    for (x, y), ((x0, y0), (x1, y1)) in ((child[0], root), (grandchild[0], child)):
        assert x0 < x < x1
        assert y == pytest.approx(y0 + (y1 - y0) * (x - x0) / (x1 - x0), abs=0.1)
        assert f'cx="{x}" cy="{y}"' in svg


def test_fork_is_not_joined_to_parent_line_that_starts_later():
    svg = render_svg({0: [(6, 3)], 1: [(5, 2), (6, 1)]}, {1: BranchPoint(3, parent_index=0)})
    assert len(parse_lines(svg)[1]) == 2
    assert f'd="M{parse_ticks(svg)[0]["3"]} 10V228"' in svg
