"""Images of other libraries equal the same images read from files. ANTsPy and MONAI have stand-ins."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mmreg.core.errors import InputError
from mmreg.io.foreign import convert_foreign_image
from mmreg.io.readers import read_cine

nibabel = pytest.importorskip("nibabel")
sitk = pytest.importorskip("SimpleITK")

DATA = np.arange(5 * 4 * 6 * 7, dtype=np.int16).reshape(5, 4, 6, 7)  # frames, slices, rows, columns
SPACING = (8.0, 1.5, 1.25)


class MetaTensor(torch.Tensor):
    """The attributes of MONAI's class that the conversion uses."""


def make_meta_tensor(data, affine, **meta):
    tensor = torch.tensor(data.copy()).as_subclass(MetaTensor)
    tensor.affine = torch.tensor(affine)
    tensor.meta = meta
    return tensor


def read_ants_image(path):
    image = sitk.ReadImage(path)
    data = sitk.GetArrayFromImage(image)
    dimension = image.GetDimension()
    return SimpleNamespace(
        spacing=image.GetSpacing(),
        origin=image.GetOrigin(),
        direction=np.reshape(image.GetDirection(), (dimension, dimension)),
        numpy=data.transpose(*reversed(range(dimension)), *range(dimension, data.ndim)).copy,
    )


def assert_cines_equal(actual, expected):
    np.testing.assert_array_equal(actual.data, expected.data, strict=True)
    np.testing.assert_allclose(actual.grid.spacing, expected.grid.spacing, rtol=1e-6)
    for actual_axes, expected_axes in zip(
        actual.grid.get_world_axes(), expected.grid.get_world_axes(), strict=True
    ):
        np.testing.assert_allclose(actual_axes, expected_axes, atol=1e-5)


@pytest.mark.parametrize("load", [sitk.ReadImage, nibabel.load, read_ants_image])
@pytest.mark.parametrize("data", [DATA[0], DATA[0, :1], DATA, DATA[:, None]], ids=["3D", "slice", "4D", "5D"])
def test_image_equals_its_file(write_nifti, make_oblique_affine, load, data):
    intent_code = 1007 if data.ndim == 5 else 0
    path = write_nifti("in.nii", data, make_oblique_affine(SPACING, flip=-1), intent_code=intent_code)
    assert_cines_equal(convert_foreign_image(load(path)), read_cine(path))


@pytest.mark.parametrize("load", [sitk.ReadImage, nibabel.load, read_ants_image])
def test_2d_image_equals_its_file(write_nifti, make_oblique_affine, load):
    affine = make_oblique_affine(SPACING, (0, 0, 30))
    affine[2, 3] = 0  # ITK's 2D world has no z
    path = write_nifti("in.nii", DATA[0, 0], affine)
    assert_cines_equal(convert_foreign_image(load(path)), read_cine(path))


@pytest.mark.parametrize("load", [sitk.ReadImage, read_ants_image])
def test_oblique_2d_image_has_the_axes_of_its_file_in_itk_world(write_nifti, make_oblique_affine, load):
    path = write_nifti("in.nii", DATA[0, 0], make_oblique_affine(SPACING))
    actual, expected = convert_foreign_image(load(path)).grid, read_cine(path).grid
    np.testing.assert_allclose(actual.spacing, expected.spacing)
    np.testing.assert_allclose(actual.to_world(9 * np.eye(2)), expected.to_world(9 * np.eye(2)), atol=1e-5)


@pytest.mark.parametrize("load", [sitk.ReadImage, nibabel.load, read_ants_image])
def test_color_image_gives_one_frame_of_luma(write_nifti, load):
    rgb = DATA[:3, None].astype(np.uint8)
    path = write_nifti("in.nii", rgb, np.diag([2.0, 2, 8, 1]), intent_code=1007)
    expected = np.tensordot([0.299, 0.587, 0.114], rgb, 1)
    np.testing.assert_allclose(convert_foreign_image(load(path)).data, expected, rtol=1e-6)


def test_nibabel_image_with_unit_sform_has_the_spacing_of_pixdim(write_nifti):
    path = write_nifti("in.nii", DATA[0], np.eye(4), sform_code=2, pixdim=SPACING[::-1])
    assert convert_foreign_image(nibabel.load(path)).grid.spacing == SPACING


@pytest.mark.parametrize("image_type", [nibabel.Nifti1Image, nibabel.Nifti2Image, nibabel.MGHImage])
def test_nibabel_image_in_memory_is_copied_with_its_affine(write_nifti, make_oblique_affine, image_type):
    image = image_type(DATA[0].T, np.eye(4))
    image.affine[:] = make_oblique_affine(SPACING)
    actual = convert_foreign_image(image)
    assert_cines_equal(actual, read_cine(write_nifti("in.nii", DATA[0], make_oblique_affine(SPACING))))
    assert not np.shares_memory(actual.data, DATA)


@pytest.mark.parametrize(
    ("data", "tensor_data", "meta"),
    [
        (DATA[0], DATA[0].T, {}),
        (DATA[0], DATA[0].T[None], {}),
        (DATA[0, 0], DATA[0, 0].T, {}),
        (DATA[0, 0], DATA[0, 0].T[None], {}),
        (DATA[0, ..., :1], DATA[0, ..., :1].T, {"spatial_shape": (1, 6, 4)}),
        (DATA, DATA.T, {"spatial_shape": (7, 6, 4)}),
        (DATA, np.moveaxis(DATA.T, -1, 0), {"spatial_shape": (7, 6, 4)}),
    ],
    ids=["3D", "3D, channel", "2D", "2D, channel", "one column", "channels last", "channels first"],
)
@pytest.mark.parametrize("space", ["RAS", "LPS"])
def test_meta_tensor_equals_its_file(write_nifti, make_oblique_affine, data, tensor_data, meta, space):
    affine = make_oblique_affine(SPACING)
    signs = np.diag([-1, -1, 1, 1]) if space == "LPS" else np.eye(4)
    tensor = make_meta_tensor(tensor_data, signs @ affine, space=space, **meta)
    assert_cines_equal(convert_foreign_image(tensor), read_cine(write_nifti("in.nii", data, affine)))


def test_three_byte_channels_of_a_meta_tensor_are_not_a_colour():
    one_hot = np.stack([value == DATA[0].T % 3 for value in range(3)]).astype(np.uint8)
    cine = convert_foreign_image(make_meta_tensor(one_hot, np.diag([2.0, 2, 2, 1])), labels=True)
    np.testing.assert_array_equal(cine.data, one_hot.transpose(0, 3, 2, 1))


def test_batch_of_meta_tensors_is_rejected():
    with pytest.raises(InputError, match="a batch of 5 images"):
        convert_foreign_image(make_meta_tensor(DATA[:, None], np.stack([2 * np.eye(4)] * 5)))


def test_objects_without_geometry_give_none():
    for source in DATA, torch.ones(3, 3), make_meta_tensor(DATA[0], np.eye(4)), "in.nii", [[1, 2]], None:
        assert convert_foreign_image(source) is None


def test_array_imports_no_image_library():
    script = "import sys, mmreg.io.foreign as f; f.convert_foreign_image(f.np.eye(3)); print(*sys.modules)"
    module_names = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "mmreg.io.foreign" in module_names
    assert not module_names & {"ants", "monai", "nibabel", "SimpleITK", "torch"}
