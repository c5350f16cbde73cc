"""Every measure reaches the summary, the tables, a loaded result, the printed summary and the report."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mmreg
from mmreg.cine.long_axis.result import LongAxisMeasures, LongAxisView
from mmreg.cine.strain import Strain
from mmreg.cine.study import Study
from mmreg.cine.summary import CAVEATS
from mmreg.cli.cine_summary import format_summary

MARKUP = "</script><img src=x>"
CONTRACTION = np.interp(range(20), [0, 8, 20], [0, 1, 0])


@pytest.fixture(scope="module")
def long_axis_measures(tracked_slice):
    source = tracked_slice.tracking
    curves = {"longitudinal": -16 * CONTRACTION, "radial": 99 * CONTRACTION}
    view = LongAxisView(
        name="four_chamber",
        study=Study(replace(source.study.cine, series=MARKUP)),
        motion=source.motion,
        masks=source.measurements.masks,
        strain=source.strain,
        annulus_points=np.tile([[1.0, 2], [3, 4]], (source.frame_count, 1, 1)),
        shift_mm=2.5,
    )
    return LongAxisMeasures(
        views=(view,),
        strain=Strain(curves, {3: curves}),
        mitral_excursion_mm=12 * CONTRACTION,
        tricuspid_excursion_mm=None,
        biplane_volumes_ml=100 - 60 * CONTRACTION,
        notes=(MARKUP,),
    )


def test_long_axis_measures_reach_every_output(exact_beat, exact_tracking, long_axis_measures, tmp_path):
    tracking = exact_beat.make_tracking(long_axis=long_axis_measures)
    tracking.save(tmp_path, outputs=["tables", "report"])
    loaded = mmreg.load(tmp_path)

    summary = loaded.summary()
    expected = {
        "longitudinal_strain_percent": -16,
        "longitudinal_es_strain_percent": -14,
        "radial_strain_percent": exact_tracking.summary()["radial_strain_percent"],
        "long_axis_views": "four_chamber",
        "mitral_excursion_mm": 12,
        "tricuspid_excursion_mm": None,
        "biplane_esv_ml": 40,
        "biplane_ef_percent": 60,
    }
    assert summary == tracking.summary() | expected
    assert loaded.notes == (MARKUP,)
    for actual_curves, expected_curves in [
        (loaded.long_axis_curves, tracking.long_axis_curves),
        *((getattr(loaded.strain, x), getattr(tracking.strain, x)) for x in ("curves", "rates", "rotations")),
    ]:
        assert list(actual_curves) == list(expected_curves) != []
        assert_allclose(list(actual_curves.values()), list(expected_curves.values()), rtol=0, atol=5.1e-4)
    assert list(loaded.strain.segments[3]) == ["circumferential", "radial", "longitudinal"]
    assert list(loaded.strain.segments[4]) == ["circumferential", "radial"]

    text = "\n".join(format_summary(summary))
    for phrase in (
        "mitral 12.0 mm.",
        "longitudinal -16.0%",
        "biplane: 100.0 to 40.0 mL",
        "strain rate",
        "twist",
    ):
        assert phrase in text

    html = (tmp_path / "report.html").read_text("utf-8")
    assert html.count('<svg class="player"') == 2
    assert html.count('<path class="annulus" d="M2.5 1.5 4.5 3.5"/>') == 10
    assert html.count('<image data-component="radial"') == 20 + 10
    assert html.count('<svg class="bullseye"') == 3
    assert "time, ms" in html
    assert MARKUP not in html
    assert html.count("&lt;/script&gt;&lt;img src=x&gt;") == 2


def test_outputs_do_not_depend_on_caveats(exact_beat, monkeypatch, tmp_path):
    for name in CAVEATS:
        monkeypatch.setitem(CAVEATS, name, None)
    exact_beat.make_tracking().save(tmp_path, outputs=["tables"])
    tracking = mmreg.load(tmp_path)
    assert {tracking.summary()[f"{name}_caveat"] for name in ("ef", "rv", "strain")} == {None}
    assert len(tracking.strain.segments) == 16
    assert (tmp_path / "strain.csv").read_text().splitlines()[0].endswith(",strain_caveat")
    assert "None" not in (tmp_path / "strain.csv").read_text() + "".join(format_summary(tracking.summary()))
