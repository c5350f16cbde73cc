import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.core.labels import LV, RV
from mmreg.metrics import dice
from mmreg.phantom import LongAxisPhantom, Phantom


def test_track_without_labels_registers_whole_image_to_selected_frame(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    fractions = []
    tracking = mmreg.track(frames[::2], "none", frame=2, spacing=2, progress=fractions.append)
    assert len(fractions) >= 4
    assert (np.diff(fractions) > 0).all()
    assert fractions[-1] == 1
    assert tracking.motion.reference_frame == 2
    assert tracking.labels is None
    assert tracking.strain is None
    assert tracking.volumes == {}
    cavity = torch.tensor(phantom.labels(4) == LV).float()[None, None]
    warped_cavity = mmkernels.warp(cavity, tracking.motion.inverse[:1, 1:, 0])[0, 0].numpy()
    assert dice(warped_cavity > 0.5, phantom.labels(0) == LV) > 0.95


def test_track_gives_finite_measures_for_blank_frame_and_nan_voxels(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    frames = frames[::3].copy()
    frames[1, 20:24, 30:34] = np.nan
    frames[2] = 0
    summary = mmreg.track(frames, phantom.labels(0), spacing=2).summary()
    assert all(np.isfinite(value) for value in summary.values() if isinstance(value, float))
    assert "poor_match" in summary["flags"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "unet"}, "method must be 'direct'"),
        ({"smoothnes": 8}, "did you mean 'smoothness'"),
        ({"spacing": None}, "spacing, .* is required"),
        ({"series": 5}, "series=5 requires a DICOM directory"),
        ({"view": "long"}, "one slice, not 12"),
        ({"systole_slices": (3, 12)}, r"from 0 to 11, not \(3, 12\)"),
        ({"systole_slices": 3}, "two slice indices"),
    ],
)
def test_track_rejects_invalid_argument(tracked_stack, options, message):
    phantom, frames, _ = tracked_stack
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.track(frames, phantom.labels(0), **({"spacing": phantom.spacing} | options))


def test_blank_images_are_flagged_and_keep_the_ejection_fraction(tracked_stack):
    phantom, frames, expected = tracked_stack
    frames = frames.copy()
    frames[4] = 0
    frames[:, 5] = np.nan
    summary = mmreg.track(frames, phantom.labels(0), frame=0, spacing=phantom.spacing).summary()
    assert summary["ef_percent"] == pytest.approx(expected.summary()["ef_percent"], abs=1.5)
    assert "blank_images" in summary["flags"]


@pytest.mark.parametrize("scale", [0.5, 0.1], ids=["infant", "mouse"])
def test_small_heart_has_the_measures_of_an_adult(tracked_stack, scale):
    phantom, frames, expected = tracked_stack
    labels = phantom.labels(0)
    spacing = np.multiply(phantom.spacing, scale)
    tracking = mmreg.track(frames, labels * (labels != RV), frame=0, spacing=spacing)
    assert tracking.summary()["ef_percent"] == pytest.approx(100 * phantom.heart.ejection_fraction, abs=3)
    actual_septum, expected_septum = (x.strain.local.septum_direction for x in (tracking, expected))
    assert actual_septum @ expected_septum / np.linalg.norm(expected_septum) > np.cos(np.radians(10))


def test_long_axis_view_of_an_infant_is_measured_and_two_frames_are_flagged():
    view = LongAxisPhantom(Phantom((10, 44, 48), (11, 3, 3), frames=6, noise=0.03), "four_chamber", 2.0)
    frames = view.make_cine().data
    whole_beat, phases = (
        mmreg.track(x, view.labels(0), frame=0, spacing=1.0).summary() for x in (frames, frames[[0, 2]])
    )
    assert whole_beat["ef_percent"] == pytest.approx(60, abs=4)
    expected_strain = view.strains(view.es_frame)["longitudinal"]
    assert whole_beat["longitudinal_strain_percent"] == pytest.approx(expected_strain, abs=1.5)
    assert whole_beat["flags"] == ""
    assert "few_frames" in phases["flags"]


def test_mouse_has_the_ejection_fraction_of_the_same_images_at_human_scale(make_phantom_cine):
    phantom, frames = make_phantom_cine((96, 96), (1.5, 1.5), 6)
    human, mouse = (mmreg.track(frames, phantom.labels(0), frame=0, spacing=h).summary() for h in (1.5, 0.1))
    assert mouse["ef_percent"] == pytest.approx(human["ef_percent"], abs=0.5)
    assert mouse["flags"] == human["flags"]
    assert mouse["circumferential_strain_percent"] == pytest.approx(
        human["circumferential_strain_percent"], abs=1
    )
