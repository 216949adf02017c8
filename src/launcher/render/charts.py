"""Line charts as coordinates, for a template to draw in SVG."""

import math
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 520, 240, 62, 26, 12
_MOST_POINTS = 600

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[int, Points]
    """By the run's index."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _thinned(points: Points) -> Points:
    """Means over runs of steps, so that a long run makes a small page."""
    run = math.ceil(len(points) / _MOST_POINTS)
    parts = (points[start : start + run] for start in range(0, len(points), run))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Round values that enclose the range."""
    rough = (high - low or abs(high) or 1) / 4
    power = 10 ** math.floor(math.log10(rough))
    step = max(least_step, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough))
    first, last = math.floor(low / step), math.ceil(high / step)
    return [index * step for index in range(first - (first == last), last + 1 + (first == last))]


def chart(title: str, series: list[Points]) -> Chart | None:
    lines = {index: _thinned(points) for index, points in enumerate(series) if points}
    if not lines:
        return None
    xs, ys = zip(*(point for points in lines.values() for point in points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(*xs, 1), least_step=1), _ticks(min(ys), max(ys))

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
