"""Line charts as coordinates, for a template to draw in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from matplotlib.ticker import MaxNLocator

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 520, 240, 62, 26, 12
_MOST_POINTS = 600

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """One metric of one or several runs."""

    title: str
    lines: dict[int, Points]
    """By the run's index."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def thinned(steps: Sequence[float], values: Sequence[float]) -> Points:
    """Means over runs of steps, so that a long run makes a small page."""
    run = math.ceil(len(steps) / _MOST_POINTS) or 1
    return [(fmean(steps[at : at + run]), fmean(values[at : at + run])) for at in range(0, len(steps), run)]


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round values that enclose the range. One that is flat but for rounding is widened first."""
    locator = MaxNLocator(4, steps=[1, 2, 5, 10], integer=whole)
    return [float(tick) for tick in locator.tick_values(*locator.nonsingular(low, high))]


def chart(title: str, series: list[Points]) -> Chart | None:
    lines = {index: points for index, points in enumerate(series) if points}
    if not lines:
        return None
    xs, ys = zip(*(point for points in lines.values() for point in points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(*xs, 1), whole=True), _ticks(min(ys), max(ys))

    def across(x: float) -> float:
        return round(LEFT + (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (WIDTH - LEFT - 2 * MARGIN), 1)

    def down(y: float) -> float:
        return round(HEIGHT - BOTTOM - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (HEIGHT - BOTTOM - MARGIN), 1)

    return Chart(
        title,
        {index: [(across(x), down(y)) for x, y in points] for index, points in lines.items()},
        [(across(x), f"{x:,.0f}") for x in x_ticks],
        [(down(y), f"{y:,.6g}") for y in y_ticks],
    )
