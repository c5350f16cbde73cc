import re

import pytest

import mmreg
from mmreg.cine.report.charts import PLOT_AREA


def save_and_read_report(tracking, output_directory):
    tracking.save(output_directory, outputs=["report"])
    return (output_directory / "report.html").read_text("utf-8")


def test_report_is_self_contained_and_has_every_frame(tracked_stack, tmp_path):
    html = save_and_read_report(tracked_stack.tracking, tmp_path)
    assert "research software, not a medical device" in html
    assert not re.findall(r'(?:href|src)="(?!data:|#)|url\(', html)
    assert html.count("data:image/jpeg") == html.count('<path class="lv" d="M') == 6
    assert html.count("<title>16: apical lateral</title>") == 2


@pytest.mark.parametrize("frame_indices", [[0, 4], [0, 0]], ids=["contracting", "static"])
def test_report_charts_have_zero_tick_and_contain_their_curves(make_phantom_cine, tmp_path, frame_indices):
    phantom, frames = make_phantom_cine()
    html = save_and_read_report(mmreg.track(frames[frame_indices], phantom.labels(0), spacing=2), tmp_path)
    assert re.findall(r'text-anchor="end">([^<]*)', html).count("0") == 4  # volume, strain and its segments
    polylines = re.findall(r'<polyline class="[\w ]+" points="([^"]*)"', html)
    assert len(polylines) == 6 + 2 * 6
    y_coordinates = [float(y) for points in polylines for y in points.split()[1::2]]
    assert all(PLOT_AREA.top <= y <= PLOT_AREA.top + PLOT_AREA.height for y in y_coordinates)
