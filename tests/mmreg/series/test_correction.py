import numpy as np
import pytest
import torch
from scipy import ndimage

import mmkernels
import mmreg
from mmreg.series import group, rounds
from mmreg.series.simulation import SimulatedSeries


def stack_fields(correction, name="forward"):
    return torch.stack([getattr(result, name) for result in correction.results])


@pytest.fixture(scope="module")
def breathing_correction(make_series):
    series = make_series(motion="breathing")
    fractions = []
    return (
        series,
        mmreg.correct_motion(series.frames, spacing=3, device="cpu", progress=fractions.append),
        fractions,
    )


def test_breathing_is_removed_without_folds_towards_the_mean_position(breathing_correction):
    series, correction, fractions = breathing_correction
    forward = stack_fields(correction)
    assert series.measure_errors(0 * forward.numpy()).mean() > 5
    assert series.measure_errors(forward.numpy()).mean() < 0.7
    assert not mmkernels.count_folds(torch.cat([forward, stack_fields(correction, "inverse")])).any()
    assert forward.mean(0).norm(dim=0)[series.myocardium].mean() < 0.1
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_corrected_frames_are_the_frames_warped_by_their_results(breathing_correction):
    series, correction, _ = breathing_correction
    for frame, corrected, result in zip(series.frames, correction.corrected, correction.results, strict=True):
        assert np.array_equal(result.warp(frame), corrected)
        assert result.inverse_consistency()[series.myocardium].max() < 0.2
        assert result.similarity_after > result.similarity_before
    assert correction.summary()["flags"] == ""


def test_result_does_not_depend_on_batches_or_frame_order(breathing_correction, monkeypatch):
    series, correction, _ = breathing_correction
    for module in group, rounds:
        monkeypatch.setattr(module, "BATCH_VOXELS", 3 * series.frames[0].size)
    reversed_correction = mmreg.correct_motion(series.frames[::-1], spacing=3, device="cpu")
    differences = (stack_fields(reversed_correction).flip(0) - stack_fields(correction)).norm(dim=1)
    assert differences[:, series.myocardium].mean() < 0.05


@pytest.mark.parametrize(
    ("contrast", "motion", "stride"),
    [("native", "none", 1), ("post-contrast", "shift", 1), ("perfusion", "none", 4)],
)
def test_change_of_contrast_is_not_taken_for_a_change_of_shape(make_series, device, contrast, motion, stride):
    series = make_series(contrast, motion)
    frames = series.frames[::stride]
    forward = stack_fields(mmreg.correct_motion(frames, spacing=3, device=device))
    truth = SimulatedSeries(frames, series.displacements[::stride], series.myocardium, series.spacing)
    assert truth.measure_errors(forward.numpy()).max() < 0.4
    assert (mmkernels.jacobian_determinant(forward) - 1).abs().max() < 1e-4


@pytest.mark.parametrize(
    "moved_frames", [slice(6, 7), slice(5, None)], ids=["one frame", "with the contrast"]
)
def test_local_motion_is_not_taken_for_a_change_of_contrast(make_series, moved_frames):
    series = make_series("perfusion", "none")
    frames = series.frames[::4].copy()
    displacements = np.zeros((len(frames), 2, *frames.shape[1:]))
    displacements[moved_frames] = make_series(motion="breathing").displacements[0]
    points = np.indices(frames.shape[1:]) + displacements
    frames = [ndimage.map_coordinates(x, p, mode="nearest") for x, p in zip(frames, points, strict=True)]
    forward = stack_fields(mmreg.correct_motion(frames, spacing=3)).numpy()
    errors = SimulatedSeries(frames, displacements, series.myocardium, series.spacing).measure_errors
    assert errors(forward)[moved_frames].mean() < 0.3 * errors(0 * forward)[moved_frames].mean()


def test_slices_move_independently_and_the_reference_frame_is_unchanged(make_series):
    slices = make_series(motion="breathing"), make_series(seed=1)
    frames = np.stack([series.frames for series in slices], 1)
    frames[2, 0, 3, 3] = np.nan
    correction = mmreg.correct_motion(frames, spacing=(10, 3, 3), reference_frame=2, interpolation="cubic")
    forward = stack_fields(correction).numpy()
    assert not forward[2].any()
    assert not forward[:, 0].any()
    assert np.array_equal(correction.corrected[2], frames[2], equal_nan=True)
    assert correction.results[2].non_finite_voxels == 1
    for index, series in enumerate(slices):
        assert series.measure_errors(forward[:, 1:, index]).mean() < 0.7


def test_torch_defaults_do_not_matter(make_series, change_default):
    frames = make_series().frames[-3:]
    expected = mmreg.correct_motion(frames, spacing=3, device="cpu").corrected
    change_default()
    assert np.array_equal(mmreg.correct_motion(frames, spacing=3, device="cpu").corrected, expected)


def test_volumes_move_along_all_axes():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(20, 24, 22)), 1.5)
    shifts = np.array([[1.5, 0, -1], [0, 0, 0], [-1.5, 0, 1]])
    frames = [
        gain * ndimage.shift(texture, x, mode="nearest") for gain, x in zip((1, -2, 3), shifts, strict=True)
    ]
    forward = stack_fields(mmreg.correct_motion(frames, spacing=4))
    assert forward[..., 10, 12, 11].numpy() == pytest.approx(shifts, abs=0.15)


def test_frame_of_noise_is_flagged_and_like_a_blank_one_does_not_disturb_the_others(make_series):
    series = make_series()
    noise = np.random.default_rng(0).uniform(0, 500, series.frames.shape[1:])
    frames = [*series.frames, noise, 0 * noise]
    with pytest.warns(UserWarning, match=r"Frames \[8\] match the others poorly"):
        correction = mmreg.correct_motion(frames, spacing=3, deformable=False)
    assert series.measure_errors(stack_fields(correction)[:8].numpy()).max() < 0.4
    assert not correction.corrected[9].any()


def test_real_molli_series_gives_one_alignment_whatever_its_shifts(data_directory):
    pytest.importorskip("nibabel")
    frames = mmreg.read_cine(data_directory / "molli" / "molli.nii.gz").data[:, 0]
    shifts = np.random.default_rng(0).choice([-5, -4, 4, 5], (8, 2))  # 8 to 10 mm
    shifted = [
        frame[60 - y : 160 - y, 55 - x : 155 - x] for frame, (y, x) in zip(frames, shifts, strict=True)
    ]
    expected, actual = (
        stack_fields(mmreg.correct_motion(x, spacing=1.4)) for x in (frames[:, 60:160, 55:155], shifted)
    )
    y, x = shifts.mean(0).round().astype(int)
    differences = (
        actual[..., 30 + y : 66 + y, 34 + x : 70 + x]
        - expected[..., 30:66, 34:70]
        - torch.tensor(shifts)[..., None, None]
    )
    assert 1.4 * (differences - differences.mean(0)).norm(dim=1).mean() < 0.5


@pytest.mark.parametrize(
    ("series", "keywords", "message"),
    [
        (np.ones((8, 8)), {}, "must have the shape"),
        (np.ones((1, 8, 8)), {}, "2 to 1000 frames, not 1"),
        (np.ones((3, 2, 8)), {}, "two axes of at least 3"),
        (np.ones((3, 8, 8), complex), {}, "real numbers"),
        (np.full((3, 8, 8), np.nan), {}, "frame 0 of the series has no finite voxel"),
        ([np.ones((8, 8)), np.ones((8, 9))], {}, "series"),
        (np.ones((3, 8, 8)), {"reference_frame": 3}, "from 0 to 2, not 3"),
        (np.ones((3, 8, 8)), {"dicom_series": 3}, "requires a DICOM study"),
        (np.ones((3, 8, 8)), {"smoothness": 0}, "smoothness must be"),
        (np.ones((3, 8, 8)), {"interpolation": "nearest"}, "interpolation must be"),
    ],
)
def test_invalid_arguments_are_rejected(series, keywords, message):
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.correct_motion(series, **keywords)
