import numpy as np
import pytest
import torch

import mmreg
from mmreg.cine.segmentation import read_segmentation
from mmreg.cine.study import read_study
from mmreg.core.grid import Grid
from mmreg.core.image import Cine


def test_study_accepts_slices_along_last_axis(tracked_stack):
    phantom, frames, _ = tracked_stack
    labels = phantom.labels(0)
    frames = frames[[0, 2]]
    expected = mmreg.track(frames, labels, spacing=phantom.spacing)
    transposed_cine = Cine(np.moveaxis(frames, 1, 3), Grid((56, 64, 12), (2, 2, 10)))
    actual = mmreg.track(transposed_cine, np.moveaxis(labels, 0, 2))
    assert np.mean(np.moveaxis(actual.labels, 3, 1) == expected.labels) > 0.9999
    crop = actual.motion.crop
    corner = actual.motion.grid.to_world(np.array([[1, 0, 0]]))[0]
    assert corner == pytest.approx([10, 2 * crop.columns.start, 2 * crop.rows.start])


@pytest.fixture
def blank_header_path(tracked_stack, write_nifti):
    return write_nifti("blank.nii", tracked_stack.frames[[0, 2]], np.eye(4))


def test_study_without_voxel_size_requires_spacing(tracked_stack, blank_header_path):
    frames = tracked_stack.frames
    for source in blank_header_path, frames, Cine(frames, Grid(frames.shape[1:], (1, 1, 1))):
        with pytest.raises(mmreg.InputError, match=r"is required.*--spacing.*z,y,x .*\(12, 56, 64\)"):
            read_study(source, None, None)


@pytest.mark.parametrize(
    "label_affine", [np.eye(4), [[2, 0, 0, 6], [0, 2, 0, 4], [0, 0, 10, 0], [0, 0, 0, 1]]]
)
def test_spacing_applies_to_blank_header(tracked_stack, blank_header_path, write_nifti, label_affine):
    labels = tracked_stack.phantom.labels(0)
    study = read_study(blank_header_path, None, (10, 2, 2))
    segmentation = read_segmentation(
        write_nifti("labels.nii", labels, np.array(label_affine)), study, [0], None
    )
    assert study.grid.spacing == (10, 2, 2)
    assert np.array_equal(segmentation.masks[0][3], labels == 3)


def test_spacing_in_nifti_order_is_rejected(blank_header_path):
    with pytest.raises(mmreg.InputError, match=r"64 slices; give it in the order \(z, y, x\)"):
        read_study(blank_header_path, None, (2, 2, 10))


@pytest.mark.parametrize(("module_name", "reader_name"), [("nibabel", "load"), ("SimpleITK", "ReadImage")])
def test_images_of_other_libraries_keep_their_geometry(
    tracked_stack, write_nifti, make_oblique_affine, module_name, reader_name
):
    read = getattr(pytest.importorskip(module_name), reader_name)
    affine = make_oblique_affine((10, 2, 2))
    labels = tracked_stack.phantom.labels(0)
    flip = np.array([[-1, 0, 0, 63], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    path = write_nifti("cine.nii", tracked_stack.frames[[2, 0]], affine)
    image = read(write_nifti("one.nii", labels[..., ::-1], affine @ flip))
    series = read(write_nifti("all.nii", np.stack([0 * labels, labels])[..., ::-1], affine @ flip))

    study = read_study(read(path), None, None)

    assert np.allclose(study.grid.affine, mmreg.read_cine(path).grid.affine, atol=1e-4)
    assert np.array_equal(study.frames, tracked_stack.frames[[2, 0]])
    for source in image, series, {1: image}:
        assert np.array_equal(read_segmentation(source, study, [], None).masks[1][3], labels == 3)


class TensorSubclass(torch.Tensor):
    pass


@pytest.mark.parametrize(("default_device", "dtype"), [("meta", torch.float32), ("cpu", torch.float64)])
def test_track_ignores_torch_defaults_and_tensor_subclass(make_phantom_cine, default_device, dtype):
    phantom, frames = make_phantom_cine((4, 20, 20), (18.0, 6.0, 6.0), frames=10)
    options = {"frame": 0, "spacing": phantom.spacing, "device": "cpu", "levels": [(12.0, 2, 1, 6.0)]}
    expected = mmreg.track(frames, phantom.labels(0), **options)
    tensors = [torch.tensor(array).as_subclass(TensorSubclass) for array in (frames, phantom.labels(0))]
    torch.set_default_dtype(dtype)
    try:
        with torch.device(default_device):
            actual = mmreg.track(*tensors, **options)
            forward, _ = actual.get_displacements(4)
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.summary() | {"seconds": 0} == expected.summary() | {"seconds": 0}
    assert type(forward) is torch.Tensor
    assert torch.equal(forward, expected.get_displacements(4)[0])


def test_imagej_hyperstack_is_accepted_only_with_voxel_size(tracked_stack, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    frames = tracked_stack.frames[:2].astype(np.float32)
    path = tmp_path / "cine.tif"
    tifffile.imwrite(path, frames, imagej=True, metadata={"axes": "TZYX"})
    with pytest.raises(mmreg.InputError, match=r"(pixel|voxel) size"):
        read_study(path, None, None)
    metadata = {"axes": "TZYX", "spacing": 10, "unit": "mm"}
    tifffile.imwrite(path, frames, imagej=True, resolution=(0.5, 0.5), metadata=metadata)
    assert read_study(path, None, None).grid.spacing == (10, 2, 2)
