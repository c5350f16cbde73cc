"""Line charts of curves over the cardiac cycle, in SVG units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from mmreg.cine.report.svg import format_points


class PlotArea(NamedTuple):
    """The rectangle inside a chart's axes, in SVG units."""

    left: int
    top: int
    width: int
    height: int


class Line(NamedTuple):
    """One curve of a chart."""

    css_class: str
    title: str
    values: np.ndarray  # (frames,)


PLOT_AREA = PlotArea(left=42, top=12, width=342, height=170)
MIN_AXIS_RANGE = 1e-3  # keeps the axis of a constant curve from being singular
TICK_STEPS = [1, 2, 5, 10]


class TimeAxis:
    """The horizontal axis of every chart: milliseconds if `times` are known, and otherwise frames.

    Attributes:
        title: The axis's label.
        frame_positions: The x coordinate of each frame.
        ticks: The label and the x coordinate of each tick.
    """

    def __init__(self, times: Sequence[float] | None, frame_count: int) -> None:
        values = np.array(range(frame_count) if times is None else times, float)
        ticks = np.asarray(MaxNLocator(8, steps=TICK_STEPS, integer=True).tick_values(values[0], values[-1]))
        ticks = ticks[(ticks >= values[0]) & (ticks <= values[-1])]

        def compute_x(x: np.ndarray) -> list[float]:
            return (PLOT_AREA.left + PLOT_AREA.width * (x - values[0]) / np.ptp(values)).round(1).tolist()

        self.title = "frame" if times is None else "time, ms"
        self.frame_positions = compute_x(values)
        self.ticks = list(zip(_format_ticks(ticks), compute_x(ticks), strict=True))


def make_chart(title: str, lines: Sequence[Line], time_axis: TimeAxis) -> dict[str, Any]:
    """Return a chart of `lines`. Its value axis includes 0."""
    values = np.array([line.values for line in lines])
    minimum = min(values.min(), 0)
    maximum = max(values.max(), 0, minimum + MIN_AXIS_RANGE)
    ticks = np.asarray(MaxNLocator(nbins=6, steps=TICK_STEPS).tick_values(minimum, maximum))

    def compute_y(value: np.ndarray) -> np.ndarray:
        return PLOT_AREA.top + PLOT_AREA.height * (ticks[-1] - value) / np.ptp(ticks)

    return {
        "title": title,
        "lines": [(x, format_points(np.c_[time_axis.frame_positions, compute_y(x.values)])) for x in lines],
        "value_ticks": list(zip(_format_ticks(ticks), compute_y(ticks).round(1), strict=True)),
    }


def _format_ticks(ticks: np.ndarray) -> list[str]:
    return [f"{tick:zg}".replace("-", "−") for tick in ticks.round(10)]  # a tick at 0 may be 1e-17
