"""The rule that attaches labels and masks, alone and through each entry point that uses it."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy import ndimage

import mmreg
from mmreg import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.io.datasets import find_patients
from mmreg.io.labels import LABEL_LIMITS, MASK_LIMITS, attach_labels

SHAPE = 6, 48, 48
SPACING = 12.0, 3.0, 3.0
BLANK_AFFINES = {"nibabel": np.diag([-1, -1, 1, 1])[:3], "simpleitk": np.eye(4)[:3]}


@pytest.fixture
def pair(make_heart_pair):
    return make_heart_pair(SHAPE, SPACING)


def make_image(data, affine):
    spacing = np.linalg.norm(affine[:3, :3], axis=0)[::-1]
    return Image(np.array(data), Grid(data.shape, tuple(spacing), tuple(affine[:3])))


def attach_to_image(labels, image, limits=LABEL_LIMITS):
    data = torch.tensor(image.data)
    return attach_labels(labels, image.grid, data, name="labels", reference_name="the scan", limits=limits)


@pytest.mark.parametrize("library", BLANK_AFFINES)
@pytest.mark.parametrize("is_oblique", [False, True])
def test_blank_header_is_matched_voxel_for_voxel(pair, make_oblique_affine, library, is_oblique):
    image = make_image(pair.fixed, make_oblique_affine(SPACING) if is_oblique else np.diag([3, 3, 12, 1]))
    attached = attach_to_image(make_image(pair.fixed_labels, BLANK_AFFINES[library]), image)
    np.testing.assert_array_equal(attached.resample_to_grid(image.grid), pair.fixed_labels)
    assert "header of labels is blank" in attached.note


def test_labels_are_matched_to_image_with_blank_header(pair, make_oblique_affine):
    image = make_image(pair.fixed, BLANK_AFFINES["nibabel"])
    for affine in make_oblique_affine(SPACING), BLANK_AFFINES["simpleitk"]:
        attached = attach_to_image(make_image(pair.fixed_labels, affine), image)
        np.testing.assert_array_equal(attached.resample_to_grid(image.grid), pair.fixed_labels)
        assert "voxel for voxel" in attached.note


@pytest.mark.parametrize(
    ("rearrange", "message"),
    [
        (lambda labels: labels[::-1], "reversed along z"),
        (lambda labels: labels[..., ::-1], "reversed along x"),
        (lambda labels: labels.swapaxes(1, 2), "transposed"),
        (lambda labels: labels.T, r"shape of labels, \(48, 48, 6\)"),
        (lambda labels: labels[1:], r"shape of labels, \(5, 48, 48\)"),
    ],
)
def test_blank_header_is_rejected_in_another_orientation(pair, make_oblique_affine, rearrange, message):
    labels = make_image(rearrange(pair.fixed_labels), BLANK_AFFINES["nibabel"])
    with pytest.raises(InputError, match=f"blank.*{message}"):
        attach_to_image(labels, make_image(pair.fixed, make_oblique_affine(SPACING)))


def test_blank_header_that_is_true_gives_world_coordinates(pair):
    """Labels that were resampled to 1 mm on a scan at the origin have such a header."""
    image = make_image(pair.fixed[2:4], np.diag([3, 3, 1, 1]))
    fine_labels = pair.fixed_labels[2:4].repeat(3, 1).repeat(3, 2)[:, 1:, 1:]
    attached = attach_to_image(make_image(fine_labels, np.eye(4)), image)
    np.testing.assert_array_equal(attached.resample_to_grid(image.grid), pair.fixed_labels[2:4])
    assert attached.note is None


@pytest.mark.parametrize(("limits", "shift"), [(LABEL_LIMITS, 14), (MASK_LIMITS, 22), (LABEL_LIMITS, 500)])
def test_labels_outside_image_are_rejected(pair, make_oblique_affine, limits, shift):
    affine = make_oblique_affine(SPACING)
    shifted_affine = affine.copy()
    shifted_affine[:3, 3] -= shift * affine[:3, 0]
    with pytest.raises(InputError, match=r"\d+% of labels lies outside the scan"):
        attach_to_image(make_image(pair.fixed_labels, shifted_affine), make_image(pair.fixed, affine), limits)


def test_larger_grid_is_accepted_if_its_labels_are_inside(pair, make_oblique_affine):
    affine = make_oblique_affine(SPACING)
    image = make_image(pair.fixed, affine)
    affine[:, 3] = affine @ [-30, -30, -30, 1]
    attached = attach_to_image(make_image(np.pad(pair.fixed_labels, 30), affine), image)
    np.testing.assert_array_equal(attached.resample_to_grid(image.grid), pair.fixed_labels)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2e-5, 0.99999, 2.0000001, 2.9999999993], [0, 1, 2, 3]),
        ([0, 256 / 255, 256 / 255, 2], [0, 1, 1, 2]),  # rescaled to 8 bits
        ([np.nan, 0.5, 1, 2], [0, 0.5, 1, 2]),
        ([0, 0.001, 0.001, 0], [0, 0.001, 0.001, 0]),
    ],
)
def test_only_rescaled_integers_are_rounded(pair, values, expected):
    image = make_image(pair.fixed, np.eye(4))
    labels = attach_to_image(np.array(values)[pair.fixed_labels], image).resample_to_grid(image.grid)
    np.testing.assert_array_equal(labels, np.array(expected)[pair.fixed_labels])


def test_register_and_warps_match_blank_headers(pair, write_nifti, make_oblique_affine, tmp_path):
    fixed = write_nifti("fixed.nii", pair.fixed, make_oblique_affine(SPACING))
    mask = ndimage.binary_dilation(pair.fixed_labels > 0, iterations=4).astype(np.uint8)
    expected = mmreg.register(fixed, pair.moving, mask=mask)
    moving = write_nifti("moving.nii", pair.moving, np.eye(4))
    with pytest.warns(UserWarning, match="voxel for voxel") as notes:
        result = mmreg.register(fixed, moving, mask=write_nifti("mask.nii", mask, np.eye(4)))
    assert len(notes) == 2
    assert torch.equal(result.forward, expected.forward)

    result.save(tmp_path / "out", picture=False)
    for source, inverse in product([result, mmreg.load(tmp_path / "out")], [False, True]):
        labels = pair.fixed_labels if inverse else pair.moving_labels
        with pytest.warns(UserWarning, match="header of labels is blank"):
            actual = source.warp_labels(write_nifti("labels.nii", labels, np.eye(4)), inverse=inverse)
        np.testing.assert_array_equal(actual, source.warp_labels(labels, inverse=inverse))
        with pytest.raises(InputError, match="reversed along x"):
            source.warp_labels(write_nifti("flipped.nii", labels[..., ::-1], np.eye(4)), inverse=inverse)
    with pytest.warns(UserWarning, match="header of image is blank"):
        np.testing.assert_array_equal(result.warp(moving), result.warp(pair.moving))


def test_data_sets_match_blank_headers(pair, write_nifti, make_oblique_affine, tmp_path):
    (tmp_path / "Info.cfg").write_text("ED: 1\nES: 2\n")
    for frame, image, labels in (1, pair.fixed, pair.fixed_labels), (2, pair.moving, pair.moving_labels):
        write_nifti(f"p_frame0{frame}.nii", image, make_oblique_affine(SPACING))
        write_nifti(f"p_frame0{frame}_gt.nii", labels * 0.9999999, np.eye(4))
    with pytest.warns(UserWarning, match="voxel for voxel"):
        (actual,) = find_patients(tmp_path)[0].read_pairs(3)
    np.testing.assert_array_equal(actual.fixed_labels, pair.fixed_labels)
    np.testing.assert_array_equal(actual.moving_labels, pair.moving_labels)


@pytest.mark.parametrize("blank_field", ["spacing", "origin"])
def test_partly_blank_header_is_rejected_if_the_image_contradicts_it(pair, blank_field):
    affine = np.diag([3.0, 3, 12, 1])
    label_affine = np.eye(4) if blank_field == "spacing" else affine.copy()
    affine[:2, 3] = -12, 9
    if blank_field == "spacing":
        label_affine[:, 3] = affine[:, 3]
    with pytest.raises(InputError, match="better voxel for voxel"):
        attach_to_image(make_image(pair.fixed_labels, label_affine), make_image(pair.fixed, affine))


def test_zero_origin_that_is_true_gives_world_coordinates(pair):
    affine = np.diag([3.0, 3, 12, 1])
    labels = make_image(np.roll(pair.fixed_labels, -4, 2), affine)
    affine[0, 3] = -12
    image = make_image(pair.fixed, affine)
    np.testing.assert_array_equal(
        attach_to_image(labels, image).resample_to_grid(image.grid), pair.fixed_labels
    )


def test_orientation_is_checked_if_the_image_has_the_same_blank_header(pair):
    image = make_image(pair.fixed, np.eye(4))
    assert attach_to_image(make_image(pair.fixed_labels, np.eye(4)), image).note is None
    with pytest.raises(InputError, match="reversed along x"):
        attach_to_image(make_image(pair.fixed_labels[..., ::-1], np.eye(4)), image)


def test_small_gain_in_fit_does_not_overrule_equal_blank_headers():
    y, x = np.mgrid[:40, :40]
    labels = (np.hypot(y - 19.5, x - 9) < 4).astype(np.uint8)
    image = ndimage.gaussian_filter(0.5 * (np.hypot(y - 19.5, (x - 9) / 2) < 4) + labels[:, ::-1], 1)
    blank_grid = Grid(labels.shape, (1, 1), tuple(np.eye(3, 4)))
    assert attach_to_image(Image(labels, blank_grid), Image(image, blank_grid)).note is None
    with pytest.raises(InputError, match="reversed along x"):
        attach_to_image(
            Image(labels, blank_grid), Image(image, Grid(labels.shape, (2, 2), tuple(2 * np.eye(3, 4))))
        )
