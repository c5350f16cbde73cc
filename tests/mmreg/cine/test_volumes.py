import numpy as np
import pytest

import mmreg
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.metrics import dice


@pytest.mark.parametrize("fixture_name", ["tracked_stack", "tracked_slice"])
def test_ejection_fraction_phases_and_labels_match_phantom(request, fixture_name):
    phantom, _, tracking = request.getfixturevalue(fixture_name)
    summary = tracking.summary()
    assert summary["ef_percent"] == pytest.approx(60, abs=2)
    assert (summary["ed_frame"], summary["es_frame"]) == (0, phantom.es_frame)
    assert summary["sv_ml"] == pytest.approx(summary["edv_ml"] - summary["esv_ml"], abs=0.002)
    assert np.array_equal(tracking.labels[0], phantom.labels(0))
    assert dice(tracking.labels[phantom.es_frame] == LV, phantom.labels(phantom.es_frame) == LV) > 0.9


def test_volumes_are_in_milliliters_and_mass_in_grams(tracked_stack):
    summary = tracked_stack.tracking.summary()
    expected = tracked_stack.phantom.volumes(0)
    assert summary["edv_ml"] == pytest.approx(expected[LV], rel=0.02)
    assert summary["rv_edv_ml"] == pytest.approx(expected[RV], rel=0.03)
    assert summary["mass_g"] == pytest.approx(1.05 * expected[MYOCARDIUM], rel=0.02)
    assert "on average it is 10 points" in summary["rv_caveat"]


def test_systole_slices_corrects_lost_base_of_slice_by_slice_tracking(tracked_stack):
    phantom, frames, _ = tracked_stack
    arguments = {"study": frames[[0, 2]], "labels": phantom.labels(0), "spacing": phantom.spacing}
    unrestricted = mmreg.track(**arguments, slices=True).summary()
    restricted = mmreg.track(**arguments, slices=True, systole_slices=(3, 11)).summary()
    assert unrestricted["ef_percent"] < 54
    assert "lost_base" in unrestricted["flags"]
    assert restricted["ef_percent"] == pytest.approx(60, abs=3)
    assert restricted["edv_ml"] == unrestricted["edv_ml"]
    assert "lost_base" not in restricted["flags"]


def test_measures_match_phantom_when_end_systole_is_labeled(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    summary = mmreg.track(frames[[0, 2, 4, 7]], phantom.labels(4), frame=2, spacing=2).summary()
    assert (summary["ed_frame"], summary["es_frame"], summary["reference_frame"]) == (0, 2, 2)
    assert summary["ef_percent"] == pytest.approx(60, abs=3)
    expected_strain = phantom.strains(4)["circumferential"]
    assert summary["circumferential_strain_percent"] == pytest.approx(expected_strain, abs=2)
