import numpy as np
import pytest

import mmreg
from mmreg.cine.descent import BaseDescent, convert_descent, infer_stretches, limit_stretches
from mmreg.cine.shortening import find_long_axis
from mmreg.core.labels import LV, MYOCARDIUM


def find_basal_points(labels):
    points = np.argwhere(labels == MYOCARDIUM)
    return points[points[:, 0] == points[:, 0].min()]


def test_track_recovers_descent_of_base(tracked_stack):
    phantom, _, tracking = tracked_stack
    points = find_basal_points(phantom.labels(0))
    actual = np.asarray(tracking.warp_points(points, phantom.es_frame)) - points
    expected = phantom.map_points(points, 0, phantom.es_frame) - points
    assert actual[:, 0].mean() == pytest.approx(expected[:, 0].mean(), rel=0.2)


def test_myocardium_keeps_its_volume(tracked_stack):
    phantom, _, tracking = tracked_stack
    determinants = np.asarray(tracking.jacobian_determinant(phantom.es_frame))[
        phantom.labels(0) == MYOCARDIUM
    ]
    assert determinants.mean() == pytest.approx(1, abs=0.03)
    assert determinants.std() < 0.06


def test_descent_does_not_depend_on_slice_order(tracked_stack):
    phantom, frames, _ = tracked_stack
    frames = frames[[0, phantom.es_frame]]
    expected = mmreg.track(frames, phantom.labels(0), frame=0, spacing=phantom.spacing)
    actual = mmreg.track(frames[:, ::-1], phantom.labels(0)[::-1], frame=0, spacing=phantom.spacing)
    for name, volumes in expected.volumes.items():
        assert actual.volumes[name] == pytest.approx(volumes, rel=0.005)


def test_base_rises_from_end_systolic_reference():
    areas = {"lv": np.array([[2.0], [1.0]]), "myocardium": np.array([[0.85], [1.0]])}
    stretches = infer_stretches(areas, reference_frame=1)
    assert stretches[1].tolist() == [1, 1]
    assert 1.1 < stretches[0, 0] < stretches[0, 1]


def test_still_heart_does_not_shorten():
    assert (infer_stretches({"lv": np.ones((3, 2))}, reference_frame=0) == 1).all()


def test_measured_descent_gives_stretch_of_each_ventricle():
    stretches = convert_descent(BaseDescent(np.array([0, 12]), np.array([0, 20])), 80, reference_frame=0)
    assert stretches == pytest.approx(np.array([[1, 1], [0.85, 0.75]]))


@pytest.mark.parametrize(("lost_slice_count", "expected_descent"), [(0, 0.45), (1, 0.8), (2, 1.55)])
def test_labels_of_second_frame_limit_descent(tracked_stack, lost_slice_count, expected_descent):
    cavity = tracked_stack.phantom.labels(0) == LV
    long_axis = find_long_axis({"lv": cavity}, tracked_stack.phantom.spacing)
    es_cavity = cavity.copy()
    es_cavity[: np.flatnonzero(cavity.any((1, 2)))[0] + lost_slice_count] = False
    stretches = 1 - np.array([[0, 0], [0.8, 0.8]]) / long_axis.length
    limited = limit_stretches(stretches, long_axis, {0: {"lv": cavity}, 1: {"lv": es_cavity}}, 0)
    assert (1 - limited[:, 0]) * long_axis.length == pytest.approx([0, expected_descent])


def test_descent_does_not_depend_on_passing_default_settings(tracked_stack):
    phantom, frames, _ = tracked_stack
    arguments = frames[[0, phantom.es_frame]], phantom.labels(0)
    expected = mmreg.track(*arguments, frame=0, spacing=phantom.spacing).motion
    settings = {name: getattr(expected.settings, name) for name in ("rate", "smoothness", "levels")}
    actual = mmreg.track(*arguments, frame=0, spacing=phantom.spacing, **settings).motion
    assert actual.forward.equal(expected.forward)
