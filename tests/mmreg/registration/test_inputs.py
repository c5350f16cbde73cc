"""What `register` accepts besides paths and plain arrays."""

import numpy as np
import pytest
import torch

import mmreg
from mmreg.core.grid import Grid
from mmreg.core.image import Image

SHAPE = 6, 40, 44
SPACING = 12.0, 3.0, 3.5


@pytest.mark.parametrize(("package", "function"), [("SimpleITK", "ReadImage"), ("nibabel", "load")])
def test_images_of_other_libraries_give_the_result_of_their_files(
    make_heart_pair, write_nifti, make_oblique_affine, package, function
):
    read_file = getattr(pytest.importorskip(package), function)
    pair = make_heart_pair(SHAPE, SPACING)
    affine = make_oblique_affine(SPACING)
    fixed = write_nifti("fixed.nii", pair.fixed, affine)
    mask = write_nifti("mask.nii", (pair.fixed > 0.1).astype(np.uint8), affine)
    moving = write_nifti("moving.nii", pair.moving[:, ::2], affine * [1, 2, 1, 1])
    labels = write_nifti("labels.nii", pair.moving_labels, affine)
    expected = mmreg.register(fixed, moving, mask=mask)
    actual = mmreg.register(read_file(fixed), read_file(moving), mask=read_file(mask))
    assert (actual.forward - expected.forward).square().mean().sqrt() < 0.01  # voxels
    np.testing.assert_allclose(actual.fixed_grid.affine, expected.fixed_grid.affine, atol=1e-4)
    np.testing.assert_array_equal(actual.warp_labels(read_file(labels)), actual.warp_labels(labels))
    np.testing.assert_allclose(actual.warp(read_file(moving)), actual.warp(moving), atol=1e-4)
    with pytest.raises(mmreg.InputError, match="for one pair, use register"):
        mmreg.register_batch(read_file(fixed), read_file(moving))
    with pytest.raises(mmreg.InputError, match="fixed has 2 frames or channels"):
        mmreg.register(read_file(write_nifti("cine.nii", np.stack([pair.fixed] * 2), affine)), moving)


class TaggedTensor(torch.Tensor):
    """Like MONAI's `MetaTensor`, a subclass that every operation propagates."""


def test_tensor_subclass_gives_the_result_of_a_plain_tensor(make_heart_pair):
    pair = make_heart_pair()
    fixed, moving = torch.tensor(pair.fixed), torch.tensor(pair.moving)
    expected = mmreg.register(fixed, moving, pair.spacing)
    actual = mmreg.register(fixed.as_subclass(TaggedTensor), moving.as_subclass(TaggedTensor), pair.spacing)
    assert torch.equal(actual.forward, expected.forward)
    assert torch.equal(actual.warp(moving.as_subclass(TaggedTensor)), expected.warp(moving))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((30, 34), {}),
        ((5, 22, 26), {}),
        ((3, 22, 26), {"slices": True, "loss": "ncc"}),
        ((30, 34), {"method": "unet"}),
        ((30, 34), {"method": "siren", "levels": [(8, 5, 1, 5)]}),
        (
            (30, 34),
            {"loss": lambda a, b: (a - b).square().mean((1, 2, 3)), "penalty": lambda u: u.mean((1, 2, 3))},
        ),
    ],
    ids=["2D", "3D", "slices", "unet", "siren", "callables"],
)
@pytest.mark.filterwarnings("ignore:The registration has probably failed")
def test_default_device_and_type_do_not_change_the_result(make_heart_pair, change_default, shape, options):
    pair = make_heart_pair(shape, (15.0, 5.0, 5.0)[-len(shape) :])

    def compute_outputs():
        result = mmreg.register(
            pair.fixed, pair.moving, pair.spacing, mask=pair.fixed > 0.05, device="cpu", **options
        )
        summary = result.summary()
        return (
            result.forward.numpy(),
            result.warp(pair.moving, interpolation="cubic"),
            result.warp_labels(pair.moving_labels),
            result.warp_points([[2.5] * len(shape)]),
            [summary["jacobian_min"], summary["similarity_after"], summary["inverse_consistency_max_mm"]],
        )

    expected = compute_outputs()
    change_default()
    for actual_output, expected_output in zip(compute_outputs(), expected, strict=True):
        np.testing.assert_array_equal(actual_output, expected_output, strict=True)


def test_calibrated_raster_images_must_agree_on_their_spacing(make_heart_pair):
    pair = make_heart_pair()
    moving = Image(pair.moving, Grid(pair.moving.shape, (3, 3)))  # as from a calibrated TIFF
    assert mmreg.register(pair.fixed, moving).fixed_grid.spacing == (3, 3)
    with pytest.raises(mmreg.InputError, match=r"spacing of fixed, \(2.0, 2.0\), is not that of the moving"):
        mmreg.register(Image(pair.fixed, Grid(pair.fixed.shape, (2, 2))), moving)


def test_spacing_gives_a_voxel_size_to_blank_headers(make_heart_pair, write_nifti):
    pair = make_heart_pair(SHAPE, SPACING)
    fixed, moving = (write_nifti(f"{x}.nii", getattr(pair, x), np.eye(4)) for x in ("fixed", "moving"))
    result = mmreg.register(fixed, moving, SPACING)
    assert result.fixed_grid.spacing == result.moving_grid.spacing == SPACING
    assert torch.equal(result.forward, mmreg.register(pair.fixed, pair.moving, SPACING).forward)


@pytest.mark.parametrize("spacing", [1e-300, (1, 1e300)])
def test_spacing_out_of_range_is_rejected(spacing):
    with pytest.raises(mmreg.InputError, match="spacing must be from"):
        mmreg.register(np.eye(8), np.eye(8), spacing)
