"""The bull's-eye plot of one strain component, and the chart of its segments' curves."""

import math
from typing import Any

from mmreg.cine.aha_segments import REGIONS_BY_LEVEL
from mmreg.cine.report.charts import Line, TimeAxis, make_chart
from mmreg.cine.report.svg import compute_colors, compute_saturation, format_color, format_title
from mmreg.cine.strain import Strain, find_peak

BULLSEYE_RADIUS = 100  # SVG units
BULLSEYE_RING_WIDTH = 28
DARK_SATURATION = 0.65  # above which a segment's text is white


def make_segment_plots(strain: Strain, component: str, time_axis: TimeAxis) -> dict[str, Any]:
    """Return the AHA plot of the peaks as seen from the apex, anterior up and septum left, and the chart."""
    sectors: list[dict[str, Any]] = []
    lines = []
    for ring, (level, regions) in enumerate(REGIONS_BY_LEVEL.items()):
        outer_radius = BULLSEYE_RADIUS - ring * BULLSEYE_RING_WIDTH
        sector_angle = math.tau / len(regions)
        for index, region in enumerate(regions):
            number = len(sectors) + 1
            name = f"{number}: {level} {region}"
            curve = strain.segments.get(number, {}).get(component)
            if curve is not None:
                lines.append(Line(f"{region} {level} aha{number}", name, curve))
            peak = None if curve is None else find_peak(curve)
            saturation = compute_saturation(peak or 0, component)
            angle = index * sector_angle
            sectors.append(
                {
                    "number": number,
                    "name": name,
                    "path": _trace_sector(outer_radius, angle - sector_angle / 2, angle + sector_angle / 2),
                    "center": _format_polar_point(outer_radius - BULLSEYE_RING_WIDTH / 2, angle),
                    "value": peak,
                    "color": format_color(compute_colors(saturation)),
                    "is_dark": abs(saturation) > DARK_SATURATION,
                }
            )
    title = f"{format_title(component)} strain by segment,\N{NO-BREAK SPACE}%"
    return {"component": component, "sectors": sectors, "chart": make_chart(title, lines, time_axis)}


def _trace_sector(outer_radius: int, start_angle: float, end_angle: float) -> str:
    """Return the SVG path of a sector of one ring of a bull's-eye plot."""
    inner_radius = outer_radius - BULLSEYE_RING_WIDTH
    return (
        f"M{_format_polar_point(outer_radius, start_angle)}"
        f"A{outer_radius} {outer_radius} 0 0 0 {_format_polar_point(outer_radius, end_angle)}"
        f"L{_format_polar_point(inner_radius, end_angle)}"
        f"A{inner_radius} {inner_radius} 0 0 1 {_format_polar_point(inner_radius, start_angle)}Z"
    )


def _format_polar_point(radius: float, angle: float) -> str:
    """Return "x y" for an angle in radians, anticlockwise from the top."""
    return f"{-radius * math.sin(angle):.1f} {-radius * math.cos(angle):.1f}"
