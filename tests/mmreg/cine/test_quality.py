from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

import mmreg
from mmreg.cine.quality import run_checks
from mmreg.cine.study import Study
from mmreg.core.labels import LV
from mmreg.solver.fold_repair import Repair


def list_failed_checks(frames, labels, **options):
    return mmreg.track(frames, labels, spacing=2, **options).summary()["flags"].split()


def test_checks_pass_for_stack_and_only_coverage_fails_for_one_slice(tracked_stack, tracked_slice):
    assert tracked_stack.tracking.summary()["flags"] == ""
    assert tracked_slice.tracking.summary()["flags"] == "coverage"


def test_jump_check_fails_for_frame_out_of_order(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    assert "jump" in list_failed_checks(frames[[0, 1, 2, 3, 4, 5, 6, 7, 3, 9]], phantom.labels(0))


def test_match_check_fails_for_frame_of_noise(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    noise = np.random.default_rng(0).random((64, 64))
    assert "poor_match" in list_failed_checks(np.stack([frames[0], noise]), phantom.labels(0))


def test_myocardial_change_check_fails_for_magnified_frame(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    magnified = ndimage.affine_transform(frames[0], [0.85, 0.85], 0.15 * 32, order=1)
    assert "myocardial_change" in list_failed_checks(np.stack([frames[0], magnified]), phantom.labels(0))


def test_label_frame_check_fails_for_wrong_frame_index(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    assert "label_frame" in list_failed_checks(frames[[0, 4]], phantom.labels(0), frame=1)


@pytest.mark.parametrize(("scale", "expected_failed"), [(1.0, False), (0.9, False), (0.75, True)])
def test_repair_check_fails_only_if_motion_is_scaled_down(tracked_slice, scale, expected_failed):
    tracking = tracked_slice.tracking
    motion = replace(tracking.motion, repairs={1: [None], 3: [Repair(2.0, scale)], 4: [Repair(2.0, 1.0)]})
    (check,) = (check for check in run_checks(tracking.study, motion, None) if check.name == "repair")
    assert (check.failed, check.value) == (expected_failed, 2)
    assert "[3, 4]" in check.text


def test_jump_check_passes_for_sharp_reversal_at_end_diastole(tracked_slice):
    tracking = tracked_slice.tracking
    amplitudes = torch.tensor([0, 0.4, 0.75, 0.95, 1, 0.95, 0.85, 0.8, 0.7, 0.4]).view(-1, 1, 1, 1, 1)
    motion = replace(tracking.motion, forward=amplitudes * tracking.motion.forward[4])
    (check,) = (check for check in run_checks(tracking.study, motion, None) if check.name == "jump")
    assert not check.failed


@pytest.mark.parametrize(("magnification", "expected_failed"), [(1.13, False), (1.25, True)])
def test_myocardial_change_check_allows_more_between_labeled_frames(
    make_phantom_cine, magnification, expected_failed
):
    phantom, frames = make_phantom_cine()
    options = {"matrix": [1 / magnification] * 2, "offset": 32 * (1 - 1 / magnification), "order": 0}
    images = np.stack([frames[0], ndimage.affine_transform(frames[4], **options)])
    labels = {0: phantom.labels(0), 1: ndimage.affine_transform(phantom.labels(4), **options)}
    (check,) = (x for x in mmreg.track(images, labels, spacing=2).checks if x.name == "myocardial_change")
    assert check.value > 20
    assert check.failed == expected_failed


def test_lost_base_check_passes_if_both_phases_are_labeled(make_phantom_cine):
    phantom, frames = make_phantom_cine((4, 36, 40), (18.0, 3.0, 3.0), frames=2)
    frames = frames.copy()
    frames[1, 0] = np.random.default_rng(0).random((36, 40))
    options = {"spacing": phantom.spacing, "slices": True}
    assert "lost_base" in mmreg.track(frames, {0: phantom.labels(0)}, **options).summary()["flags"]
    labels = {0: phantom.labels(0), 1: phantom.labels(1)}
    labels[1] = np.concatenate([labels[0][:1], labels[1][1:]])
    assert "lost_base" not in mmreg.track(frames, labels, **options).summary()["flags"]


def test_cavity_check_fails_if_cavity_has_intensity_of_muscle(tracked_stack):
    phantom, frames, tracking = tracked_stack
    closed = frames.copy()
    closed[phantom.es_frame][phantom.labels(phantom.es_frame) == LV] = 0.25
    study = Study(replace(tracking.study.cine, data=closed))
    checks = run_checks(study, tracking.motion, tracking.measurements)
    assert "closed_cavity" in [check.name for check in checks if check.failed]


@pytest.mark.parametrize(("biplane_esv_fraction", "expected_failed"), [(0.45, False), (0.7, True)])
def test_biplane_check_compares_ejection_fractions(tracked_stack, biplane_esv_fraction, expected_failed):
    phantom, frames, tracking = tracked_stack
    volumes = np.where(np.arange(len(frames)) == phantom.es_frame, biplane_esv_fraction, 1)
    measurements = replace(
        tracking.measurements, long_axis=SimpleNamespace(views=(), biplane_volumes_ml=volumes)
    )
    checks = {check.name: check for check in run_checks(tracking.study, tracking.motion, measurements)}
    assert checks["biplane"].failed == expected_failed
