from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import mmreg
from mmreg.core.labels import LV, MYOCARDIUM


# On these 2 mm pixels, the radial strain is 2.1 points too low in one slice and 4.3 in the stack.
@pytest.mark.parametrize(
    ("fixture_name", "radial_tolerance", "expected_segments"),
    [("tracked_stack", 4.5, range(1, 17)), ("tracked_slice", 2.3, range(7, 13))],
)
def test_peak_strains_match_phantom(request, fixture_name, radial_tolerance, expected_segments):
    phantom, _, tracking = request.getfixturevalue(fixture_name)
    summary = tracking.summary()
    expected = phantom.strains(phantom.es_frame)
    assert summary["circumferential_strain_percent"] == pytest.approx(expected["circumferential"], abs=1.5)
    assert summary["radial_strain_percent"] == pytest.approx(expected["radial"], abs=radial_tolerance)
    assert summary["longitudinal_strain_percent"] is None
    assert list(tracking.strain.segments) == list(expected_segments)


def test_strain_is_near_zero_for_rigid_rotation(make_phantom_cine):
    phantom, frames = make_phantom_cine((128, 128), (1.5, 1.5), frames=2)
    rotated_frames = np.stack(
        [ndimage.rotate(frames[0], angle, reshape=False, mode="nearest") for angle in (0, 4, 8, 4)]
    )
    summary = mmreg.track(rotated_frames, phantom.labels(0), spacing=1.5).summary()
    assert abs(summary["circumferential_strain_percent"]) < 0.5
    assert abs(summary["radial_strain_percent"]) < 2
    assert summary["ef_percent"] < 1


def measure_half_ellipse_length(radius, length):
    angles = np.linspace(0, np.pi, 500)
    return np.hypot(np.diff(radius * np.cos(angles)), np.diff(length * np.sin(angles))).sum()


@pytest.mark.parametrize("has_all_labels", [True, False])
def test_long_axis_view_gives_longitudinal_strain_and_area_length_volumes(make_phantom_cine, has_all_labels):
    phantom, frames = make_phantom_cine(
        (64, 1, 64), (2.0, 2.0, 2.0), frames=6, orientation=180.0, twist=(0.0, 0.0)
    )
    labels = phantom.labels(0)[:, 0]
    tracking = mmreg.track(frames[:, :, 0], labels if has_all_labels else LV * (labels == LV), spacing=2)
    summary = tracking.summary()
    ed_length = measure_half_ellipse_length(26, 80)
    es_length = measure_half_ellipse_length(26 * (0.4 / 0.86) ** 0.5, 80 * 0.86)
    expected_strain = 100 * (es_length / ed_length - 1)
    assert summary["longitudinal_endocardial_strain_percent"] == pytest.approx(expected_strain, abs=3)
    assert summary["edv_ml"] == pytest.approx(phantom.volumes(0)[LV], rel=0.05)
    assert summary["ef_percent"] == pytest.approx(60, abs=4)
    assert summary["circumferential_strain_percent"] is summary["rv_ef_percent"] is summary["mass_g"] is None
    assert list(tracking.strain.segments) == ([3, 6, 9, 12, 14, 16] if has_all_labels else [])


def test_strain_of_exact_motion_matches_phantom(fine_exact_beat):
    phantom = fine_exact_beat.phantom
    summary = fine_exact_beat.make_tracking(["lv", "myocardium"]).summary()
    assert summary["es_frame"] == phantom.es_frame
    for component, expected in phantom.strains(phantom.es_frame).items():
        assert summary[f"{component}_es_strain_percent"] == pytest.approx(expected, rel=0.04)
        assert summary[f"{component}_strain_percent"] == summary[f"{component}_es_strain_percent"]


def test_peak_strain_exceeds_end_systolic_strain_if_shortening_continues(exact_beat, exact_tracking):
    delayed_forward = exact_beat.forward[[0, 0, 0, *range(1, 18)]]
    summary = replace(exact_beat, forward=delayed_forward).make_tracking().summary()
    curve = exact_tracking.strain.curves["circumferential"]
    assert summary["circumferential_strain_percent"] == pytest.approx(curve[7], abs=1e-3)
    assert summary["circumferential_es_strain_percent"] == pytest.approx(curve[5], abs=1e-3)


def test_papillary_muscle_labeled_as_myocardium_changes_volumes_but_not_strain(exact_beat, exact_tracking):
    labels = exact_beat.labels.copy()
    z, y, x = np.round(ndimage.center_of_mass(labels[0] == LV)).astype(int)
    labels[0, z, y + 3 : y + 6, x : x + 3] = MYOCARDIUM
    muscle_ml = 9 * np.prod(exact_beat.grid.spacing) / 1000
    actual = replace(exact_beat, labels=labels).make_tracking().summary()
    expected = exact_tracking.summary()
    assert actual["edv_ml"] == pytest.approx(expected["edv_ml"] - muscle_ml, abs=0.002)
    assert actual["mass_g"] == pytest.approx(expected["mass_g"] + 1.05 * muscle_ml, abs=0.002)
    assert actual["radial_strain_percent"] == expected["radial_strain_percent"]
