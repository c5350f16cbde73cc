"""Assembles the report's figures and tables into one page."""

from typing import Any

import jinja2

from mmreg._version import __version__
from mmreg.cine import summary
from mmreg.cine.long_axis.result import LongAxisView
from mmreg.cine.measurements import Measurements
from mmreg.cine.report.charts import PLOT_AREA, Line, TimeAxis, make_chart
from mmreg.cine.report.player import make_player
from mmreg.cine.report.segments import make_segment_plots
from mmreg.cine.report.svg import SATURATION_STRAINS, SCALE_COLORS, format_color, format_points, format_title
from mmreg.cine.result import Tracking
from mmreg.cine.strain import Curves, Strain, select_main_components
from mmreg.cine.strain_rates import get_time_axis

CURVE_TITLES = {
    "lv": "Left ventricle",
    "myocardium": "Myocardium",
    "rv": "Right ventricle",
    "biplane_volume_ml": "Left ventricle, biplane",
    "mitral_excursion_mm": "Mitral",
    "tricuspid_excursion_mm": "Tricuspid",
    "basal_rotation": "Basal rotation",
    "apical_rotation": "Apical rotation",
}


def render_report(tracking: Tracking, measurements: Measurements | None) -> str:
    """Return the page's HTML."""
    masks = measurements.masks if measurements else None
    strain = tracking.strain
    times = get_time_axis(tracking.times)
    time_axis = TimeAxis(times, tracking.frame_count)
    player = make_player(tracking.study, tracking.motion, masks, strain)
    view_players = []
    for view in measurements.long_axis.views if measurements and measurements.long_axis else ():
        if masks and masks.is_long_axis:
            _add_annulus(player, view)
        else:
            view_player = make_player(view.study, view.motion, view.masks, view.strain)
            _add_annulus(view_player, view)
            view_players.append((view, view_player))
    players = [player, *(x for _, x in view_players)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mmreg.cine.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_title"] = format_title
    return environment.get_template("page.html").render(
        tracking=tracking,
        measurements=measurements,
        summary=tracking.summary(),
        keys=summary,
        player=player,
        view_players=view_players,
        overlay_components=list(dict.fromkeys(name for x in players for name in x["frames"][0]["overlays"])),
        saturation_strains=SATURATION_STRAINS,
        scale_colors=list(map(format_color, SCALE_COLORS)),
        charts=[
            make_chart(title, _make_lines(curves), time_axis)
            for title, curves in _group_curves(tracking).items()
            if curves
        ],
        segment_plots=[make_segment_plots(strain, x, time_axis) for x in strain.segment_components]
        if strain
        else [],
        times=times,
        time_axis=time_axis,
        plot_area=PLOT_AREA,
        version=__version__,
    )


def _add_annulus(player: dict[str, Any], view: LongAxisView) -> None:
    """Add the line between the ends of the mitral annulus to the contours of each frame."""
    for frame, points in zip(player["frames"], view.annulus_points, strict=True):
        frame["contours"]["annulus"] = f"M{format_points(points[:, ::-1] + 0.5)}"  # SVG's pixel centres


def _group_curves(tracking: Tracking) -> dict[str, Curves]:
    """Return the curves of each chart, by its title."""
    strain = tracking.strain or Strain({}, {})
    long_axis_curves = tracking.long_axis_curves.items()
    return {
        "Volume, mL": tracking.volumes | {name: x for name, x in long_axis_curves if name.endswith("_ml")},
        "Strain, %": {name: x for name, x in strain.curves.items() if not name.endswith("_epicardial")},
        "Strain rate, 1/s": {name: strain.rates[name] for name in select_main_components(strain.rates)},
        "Rotation and twist, degrees": strain.rotations,
        "Annular excursion, mm": {name: x for name, x in long_axis_curves if name.endswith("_mm")},
    }


def _make_lines(curves: Curves) -> list[Line]:
    return [Line(name, CURVE_TITLES.get(name, format_title(name)), curve) for name, curve in curves.items()]
