import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

import mmreg
from mmreg.metrics import dice

pytest.importorskip("nibabel")


def test_saved_inverse_field_reproduces_labels_in_simpleitk(tracked_slice, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    tracking = tracked_slice.tracking
    tracking.save(tmp_path, outputs=["fields", "labels"], compress=False)
    assert not (tmp_path / "report.html").exists()
    labels = sitk.ReadImage(tmp_path / "labels.nii")
    displacement = sitk.ReadImage(tmp_path / "inverse_004.nii", sitk.sitkVectorFloat64)
    transform = sitk.DisplacementFieldTransform(displacement)
    warped_labels = sitk.GetArrayFromImage(sitk.Resample(labels[..., 0], transform, sitk.sitkLabelLinear))
    assert np.mean(warped_labels[0] == tracking.labels[4]) > 0.995


def test_save_requires_overwrite_and_then_removes_earlier_files(tracked_slice, tmp_path):
    tracking = tracked_slice.tracking
    tracking.save(tmp_path)
    with pytest.raises(FileExistsError):
        tracking.save(tmp_path)
    tracking.save(tmp_path, outputs=["tables"], overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["strain.csv", "summary.json", "volumes.csv"]


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (1, 2, 0), (0, 1)])
def test_displacements_are_in_study_axis_order_and_zero_outside_region(make_phantom_cine, axes):
    shape, spacing = (4, 40, 52)[-len(axes) :], (16.0, 4.0, 4.0)[-len(axes) :]
    phantom, frames = make_phantom_cine(shape, spacing, frames=2)
    frames = frames.transpose(0, *np.add(axes, 1))
    labels = np.asarray(phantom.labels(0)).transpose(axes) == 3
    tracking = mmreg.track(frames, labels, frame=0, structures={"lv": 1}, spacing=np.take(spacing, axes))

    forward, inverse = tracking.get_displacements(1)

    assert forward.shape == inverse.shape == (len(axes), *tracking.grid.shape) == (len(axes), *labels.shape)
    assert np.array_equal(tracking.get_reference_image(), frames[0])
    assert not forward.flatten(1)[:, [0, -1]].any()
    cavity = np.asarray(phantom.labels(1)).transpose(axes) == 3
    points = np.indices(labels.shape)
    for source, displacement, target in (cavity, forward, labels), (labels, inverse, cavity):
        warped = map_coordinates(source * 1.0, points + displacement.numpy(), order=1, mode="nearest")
        assert dice(warped > 0.5, target) > 0.85
    assert dice(labels, cavity) < 0.75

    voxels = np.argwhere(labels)
    np.testing.assert_allclose(
        tracking.warp_points(voxels, 1), voxels + forward[:, labels].numpy().T, atol=1e-5
    )
    gradients = np.array([np.gradient(component) for component in points + forward.numpy()])
    determinants = tracking.jacobian_determinant(1).numpy()
    np.testing.assert_allclose(determinants[labels], np.linalg.det(gradients[..., labels].T), atol=1e-4)
    assert determinants.flat[0] == determinants.flat[-1] == 1


@pytest.mark.parametrize("frame", [-1, 10, 1.0])
def test_get_displacements_rejects_invalid_frame(tracked_slice, frame):
    with pytest.raises(mmreg.InputError, match=f"no frame {frame}, only 0 to 9"):
        tracked_slice.tracking.get_displacements(frame)
    with pytest.raises(mmreg.InputError, match=f"no frame {frame}, only 0 to 9"):
        tracked_slice.tracking.jacobian_determinant(frame)


def test_warp_points_follows_tissue_from_reference_frame(exact_beat, exact_tracking):
    points = np.argwhere(exact_beat.labels[0] == 2)[::20] + 0.0
    np.testing.assert_allclose(
        exact_tracking.warp_points(points, 7), exact_beat.phantom.map_points(points, 0, 7), atol=1e-5
    )
    np.testing.assert_allclose(exact_tracking.warp_points(points.tolist(), 0), points, atol=1e-5)
    assert exact_tracking.warp_points(torch.zeros(0, 3), 7).shape == torch.Size([0, 3])


def test_jacobian_determinant_is_ratio_of_volumes(exact_beat, exact_tracking):
    determinants = exact_tracking.jacobian_determinant(7).numpy()
    for value, expected in (3, 1 - exact_beat.phantom.heart.ejection_fraction), (2, 1):
        assert np.median(determinants[exact_beat.labels[0] == value]) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("points", "frame", "message"),
    [
        ([[1, 2]], 1, r"shape \(N, 3\)"),
        ([1, 2, 3], 1, r"shape \(N, 3\)"),
        ([["a", "b", "c"]], 1, "points"),
        ([[1, 2, 3]], 20, "no frame 20"),
    ],
)
def test_warp_points_rejects_invalid_arguments(exact_tracking, points, frame, message):
    with pytest.raises(mmreg.InputError, match=message):
        exact_tracking.warp_points(points, frame)
