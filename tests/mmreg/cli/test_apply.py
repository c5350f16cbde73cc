from pathlib import Path

import numpy as np
import pytest

import mmreg
from mmreg import read_image
from mmreg.core.labels import LV
from mmreg.io.writers import write_cine


@pytest.fixture
def saved_result(run_command, volume_pair):
    """The result of registering `volume_pair`, which is saved in the directory `out`."""
    run_command("register fixed.nii.gz moving.nii.gz --no-picture --labels labels.nii.gz --out out")
    return mmreg.load("out")


def test_apply_reproduces_warps_of_register(run_command, volume_pair, saved_result):
    run_command("apply out cine.nii.gz --frame 0 --out warped.nii")
    run_command("apply out labels.nii.gz --labels --out labels.nii")
    run_command("apply out fixed.nii.gz --inverse --out inverse.nii")
    np.testing.assert_allclose(read_image("warped.nii").data, read_image("out/warped.nii.gz").data, atol=1e-4)
    np.testing.assert_array_equal(read_image("labels.nii").data, read_image("out/labels.nii.gz").data)
    expected = saved_result.warp(volume_pair.fixed, inverse=True)
    np.testing.assert_array_equal(read_image("inverse.nii").data, expected)


def test_apply_replaces_output_only_with_overwrite_and_never_input(
    run_command, assert_rejected, saved_result
):
    run_command("apply out fixed.nii.gz --out warped.nii")
    assert_rejected("apply out moving.nii.gz --out warped.nii", "warped.nii: already exists")
    run_command("apply out moving.nii.gz --out warped.nii --overwrite")
    assert_rejected("apply out moving.nii.gz --out moving.nii.gz --overwrite", "is an input")
    assert_rejected("apply out moving.nii.gz --out out/forward.nii.gz --overwrite", "is an input")


def test_apply_rejects_invalid_arguments(assert_rejected, saved_result):
    Path("points.csv").write_text("x_mm,y_mm,z_mm\n0,0,0\n")
    assert_rejected("apply out moving.nii.gz --out warped.png", "must end in .nii")
    assert_rejected("apply . moving.nii.gz --out warped.nii", "not a finished result")
    assert_rejected("apply out points.csv --out warped.nii", "--out must end in .csv")
    assert_rejected("apply out points.csv --out warped.csv --labels", "apply to images")
    assert_rejected("apply out points.csv --out warped.csv --frame 0", "apply to images")
    assert_rejected("apply out labels.nii.gz --labels --interpolation cubic --out x.nii", "does not apply")
    assert_rejected("apply out moving.nii.gz --to-frame 1 --out warped.nii", "holds a pair")


@pytest.mark.parametrize(("option", "field_name"), [("", "inverse"), ("--inverse", "forward")])
def test_apply_warps_world_points_like_simpleitk(run_command, saved_result, option, field_name):
    sitk = pytest.importorskip("SimpleITK")
    image = sitk.ReadImage("fixed.nii.gz")
    indices = [(18.3, 20.1, 2.5), (28, 15, 3)]
    points = [image.TransformContinuousIndexToPhysicalPoint(index) for index in indices]
    np.savetxt("points.csv", points, delimiter=",", header="x_mm,y_mm,z_mm", comments="")
    run_command(f"apply out points.csv --out warped.csv {option}")
    field = sitk.ReadImage(f"out/{field_name}.nii.gz", sitk.sitkVectorFloat64)
    transform = sitk.DisplacementFieldTransform(field)
    actual = np.loadtxt("warped.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(actual, [transform.TransformPoint(point) for point in points], atol=1e-3)
    assert np.abs(actual - points).max() > 1


def test_apply_warps_every_frame_of_a_4d_file(run_command, volume_pair, saved_result):
    frames = np.stack([volume_pair.moving, 2 * volume_pair.moving])
    write_cine(Path("series.nii"), frames, saved_result.moving_grid, (0.0, 40.0))
    run_command("apply out series.nii --interpolation cubic --fill-value nan --out warped.nii")
    warped = mmreg.read_cine("warped.nii")
    np.testing.assert_array_equal(warped.data, saved_result.warp(frames, interpolation="cubic"))
    assert warped.times == (0, 40)


@pytest.fixture
def tracked_cine(run_command, make_phantom_cine, write_nifti, make_oblique_affine):
    """The phantom, whose cine is tracked from frame 0 into the directory `out`."""
    phantom, frames = make_phantom_cine((80, 80), (2.0, 2.0), 6)
    affine = make_oblique_affine((2, 2))
    write_nifti("cine.nii", frames[:, None], affine)
    write_nifti("labels.nii", phantom.labels(0)[None], affine)
    run_command("cine cine.nii --labels labels.nii --frame 0 --outputs cine,fields --out out")
    return phantom


def test_apply_moves_labels_of_a_cine_to_its_frames_and_back(run_command, tracked_cine, write_nifti):
    es_frame = tracked_cine.es_frame
    write_nifti("blank.nii", tracked_cine.labels(0)[None], np.eye(4))
    assert run_command("apply out blank.nii --labels --out all.nii").err.count("voxel for voxel") == 1
    run_command(f"apply out labels.nii --labels --to-frame {es_frame} --out es.nii")
    run_command(f"apply out es.nii --labels --to-frame {es_frame} --inverse --out ed.nii")
    run_command("apply out all.nii --labels --inverse --out back.nii")
    labels = mmreg.read_cine("all.nii").data[:, 0]
    np.testing.assert_array_equal(read_image("es.nii").data[0], labels[es_frame])
    for frame, frame_labels in enumerate(labels):
        assert compute_lv_dice(frame_labels, tracked_cine.labels(frame)) > 0.95
    for back in read_image("ed.nii").data, *mmreg.read_cine("back.nii").data:
        assert compute_lv_dice(back[0], tracked_cine.labels(0)) > 0.95


def compute_lv_dice(labels, other):
    return 2 * np.sum((labels == LV) & (other == LV)) / (np.sum(labels == LV) + np.sum(other == LV))


def test_apply_moves_points_of_a_cine_to_its_frames_and_back(run_command, tracked_cine):
    es_frame = tracked_cine.es_frame
    y = round(np.nonzero(tracked_cine.labels(0) == LV)[0].mean())
    ed_x, es_x = (np.flatnonzero(tracked_cine.labels(frame)[y] == LV)[0] for frame in (0, es_frame))
    Path("points.csv").write_text(f"x_voxel,y_voxel,z_voxel\n{ed_x},{y},0\n")
    run_command("apply out points.csv --out all.csv")
    run_command(f"apply out points.csv --to-frame {es_frame} --out es.csv")
    run_command(f"apply out es.csv --to-frame {es_frame} --inverse --out ed.csv")
    all_rows, es_row, ed_row = (
        np.loadtxt(f"{x}.csv", delimiter=",", skiprows=1) for x in ("all", "es", "ed")
    )
    assert es_x - ed_x > 2
    np.testing.assert_allclose(es_row, [es_x, y, 0], atol=1)
    np.testing.assert_allclose(all_rows[es_frame], [es_frame, *es_row])
    np.testing.assert_allclose(ed_row, [ed_x, y, 0], atol=0.1)


def test_apply_rejects_ambiguous_frames_of_a_cine(assert_rejected, tracked_cine):
    Path("points.csv").write_text("x_voxel,y_voxel,z_voxel\n1,1,0\n")
    assert_rejected("apply out labels.nii --inverse --out x.nii", "must have 6 frame(s), not 1")
    assert_rejected("apply out cine.nii --out x.nii", "select one with --frame")
    assert_rejected("apply out points.csv --inverse --out x.csv", "--inverse needs --to-frame")
    assert_rejected("apply out labels.nii --to-frame 6 --out x.nii", "no frame 6")
    assert isinstance(mmreg.load("out"), mmreg.Tracking)
