"""A cine without labels, which the shipped network segments."""

import numpy as np
import pytest

import mmreg
from mmreg.cine import model_labels
from mmreg.cine.study import read_study
from mmreg.metrics import dice
from mmreg.models.weights import load_segmentation_weights

SHAPE = 12, 52, 52
SPACING = 10.0, 2.5, 2.5


@pytest.fixture(scope="module")
def heartbeat(make_phantom_cine):
    """A phantom, and its frames with end diastole at index 2."""
    phantom, frames = make_phantom_cine(SHAPE, SPACING, 6)
    return phantom, np.roll(frames, 2, 0)


@pytest.fixture(scope="module")
def tracking(heartbeat):
    return mmreg.track(np.pad(heartbeat[1], [(0, 0), (0, 0), (40, 0), (0, 0)]), spacing=SPACING)


def test_track_finds_end_diastole_and_measures(heartbeat, tracking):
    summary = tracking.summary()
    assert summary["label_source"] == "model"
    assert "model's labels" in summary["ef_caveat"]
    assert summary["reference_frame"] == summary["ed_frame"] == 2
    assert summary["ef_percent"] == pytest.approx(60, abs=5.5)
    assert "doubtful_labels" not in summary["flags"]
    assert dice(tracking.labels[2, :, 40:] == 3, heartbeat[0].labels(0) == 3) > 0.935
    assert tracking.motion.grid.shape[1] < 60


def test_report_says_that_the_labels_are_the_models(tracking, tmp_path):
    tracking.save(tmp_path, outputs=["report"])
    assert "The labels are the model&#39;s." in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert mmreg.load(tmp_path).summary()["label_source"] == "model"


def test_labels_that_disagree_with_the_tracking_are_flagged(heartbeat, tracking):
    labels = model_labels.segment_study(tracking.study, 2, load_segmentation_weights())
    still_study = read_study(tracking.study.frames[[2] * 6], None, SPACING)
    check = model_labels.check_model_labels(labels, still_study, tracking.measurements.masks)
    assert check.failed


def test_motion_selects_between_two_hearts(heartbeat):
    frames = heartbeat[1][:, 4:5]
    for index in 0, 1:
        halves = [frames[[2] * 6], frames[[2] * 6]]
        halves[index] = frames
        study = read_study(np.concatenate(halves, 3), None, SPACING)
        labels = model_labels.segment_study(study, None, load_segmentation_weights())
        assert labels.center[1] // (SHAPE[2] * SPACING[2]) == index


def test_explicit_frame_and_whole_image_are_kept(heartbeat):
    tracking = mmreg.track(heartbeat[1][1:4, 4], spacing=SPACING[1:], frame=2, whole_image=True)
    assert tracking.reference_frame == 2
    assert tracking.motion.grid.shape[1:] == SHAPE[1:]
    assert tracking.summary()["ed_frame"] == 1


def test_cine_without_a_heart_is_only_tracked():
    frames = np.random.default_rng(0).random((2, 40, 40))
    with pytest.warns(UserWarning, match="No left ventricle"):
        tracking = mmreg.track(frames, spacing=3)
    assert tracking.labels is None
    assert tracking.summary()["ef_percent"] is None
    assert "nothing was measured" in tracking.notes[0]


def test_model_labels_ignore_torch_defaults(heartbeat, change_default):
    study = read_study(heartbeat[1][:, 3], None, SPACING[1:])
    expected = model_labels.segment_study(study, 2, load_segmentation_weights())
    change_default()
    assert model_labels.segment_study(study, 2, expected.weights).confidence == expected.confidence
