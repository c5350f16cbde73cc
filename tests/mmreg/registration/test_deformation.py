from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import mmreg
from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.core.transforms import AffineTransform, CompositeTransform, DisplacementTransform

IMAGE = np.random.default_rng(0).normal(size=(10, 12)).astype(np.float32)


def test_warp_and_warp_points_move_in_the_same_direction(make_shift_result):
    result = make_shift_result((1, 2), (10, 12))
    np.testing.assert_array_equal(result.warp(IMAGE)[:-1, :-2], IMAGE[1:, 2:])
    np.testing.assert_array_equal(result.warp(IMAGE, inverse=True)[1:, 2:], IMAGE[:-1, :-2])
    assert result.warp_points([[5, 7]]).tolist() == [[4, 5]]
    assert result.warp_points([[4, 5]], inverse=True).tolist() == [[5, 7]]
    assert result.warp_points(np.zeros((0, 2))).shape == (0, 2)


def test_warps_return_the_container_type_of_their_argument(make_shift_result):
    result = make_shift_result((0, 0), (10, 12))
    for method in (result.warp, result.warp_labels):
        assert torch.equal(method(torch.tensor(IMAGE)), torch.tensor(IMAGE))
        np.testing.assert_array_equal(method(IMAGE.astype(float)), IMAGE.astype(float), strict=True)
    assert isinstance(result.warp_points(torch.ones(1, 2)), torch.Tensor)
    assert result.warp(IMAGE.astype(np.int16)).dtype == np.float32


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.uint32, np.int64, np.float32, ">f8", bool])
def test_warp_labels_keeps_values_and_dtype(make_shift_result, dtype):
    labels = np.array([0, 200, 500])[np.arange(120).reshape(10, 12) // 5 % 3].astype(dtype)
    warped = make_shift_result((0.2, 1.3), (10, 12)).warp_labels(labels)
    assert warped.dtype == labels.dtype.newbyteorder("=")
    np.testing.assert_array_equal(warped[:, :-1], labels[:, 1:])


def test_warp_output_is_on_the_destination_grid_and_zero_without_data(make_shift_result):
    grid = Grid((10, 12), (1, 1), ((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0)))
    crop = Grid((10, 6), (1, 1), ((-1, 0, 0, 8), (0, 1, 0, 0), (0, 0, 1, 0)))  # columns 8 down to 3
    result = make_shift_result((0, 1), grid, crop)
    expected = np.zeros_like(IMAGE)
    expected[:, 2:8] = IMAGE[:, 3:9]
    np.testing.assert_array_equal(result.warp(IMAGE[:, 8:2:-1]), expected)
    np.testing.assert_array_equal(result.warp_labels(IMAGE[:, 8:2:-1]), expected)
    np.testing.assert_array_equal(result.warp(Image(IMAGE, grid))[:, :-1], IMAGE[:, 1:])
    np.testing.assert_array_equal(result.warp(IMAGE, inverse=True), IMAGE[:, 7:1:-1])
    assert result.warp_points([[4, 0]]).tolist() == [[4, 7]]
    assert result.warp_points([[4, 7]], inverse=True).tolist() == [[4, 0]]


def test_warps_reject_wrong_shapes(make_shift_result):
    result = make_shift_result((0, 0), (10, 12))
    with pytest.raises(
        mmreg.InputError, match=r"labels, \(12, 10\), is not that of the moving image, \(10, 12\)"
    ):
        result.warp_labels(IMAGE.T)
    with pytest.raises(mmreg.InputError, match=r"points must have the shape \(N, 2\)"):
        result.warp_points(np.zeros((4, 3)))


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
@pytest.mark.parametrize(
    ("channel_shape", "axis", "channel_axis"),
    [((3,), 0, None), ((3,), -1, None), ((3,), 1, 1), ((2, 3), 0, None)],
)
def test_warp_treats_each_channel_as_an_image(
    make_shift_result, interpolation, channel_shape, axis, channel_axis
):
    result = make_shift_result((0.5, -1.25), (8, 9))
    channels = np.random.default_rng(0).random((*channel_shape, 8, 9))
    expected = np.stack([result.warp(x, interpolation=interpolation) for x in channels.reshape(-1, 8, 9)])
    actual = result.warp(
        np.moveaxis(channels, 0, axis), interpolation=interpolation, channel_axis=channel_axis
    )
    np.testing.assert_allclose(np.moveaxis(actual, axis, 0), expected.reshape(channels.shape))


def test_warp_labels_treats_each_frame_of_a_file_as_a_label_map(make_shift_result, write_nifti):
    frames = np.random.default_rng(0).integers(4, size=(3, 4, 8, 9), dtype=np.int16)
    result = make_shift_result((0, 0.4, 1.3), (4, 8, 9))
    actual = result.warp_labels(write_nifti("labels.nii", frames, np.eye(4)))
    np.testing.assert_array_equal(actual, [result.warp_labels(frame) for frame in frames], strict=True)


@pytest.mark.parametrize("shape", [(12, 13), (9, 12, 13)])
def test_cubic_interpolation_is_exact_for_a_quadratic_image(make_shift_result, shape):
    shift = np.array([0.3, -0.6, 1.5][-len(shape) :])
    points = np.moveaxis(np.indices(shape), 0, -1)
    result = make_shift_result(tuple(shift), shape)
    errors = result.warp(np.square(points).sum(-1).astype(float), interpolation="cubic")
    errors -= np.square(points + shift).sum(-1)
    assert np.abs(errors[(slice(3, -4),) * len(shape)]).max() < 1e-4


def test_cubic_interpolation_copies_voxels_without_displacement(make_shift_result):
    image = np.random.default_rng(0).random((8, 9), np.float32)
    image[3, 4] = np.nan
    np.testing.assert_array_equal(make_shift_result((0, 0), (8, 9)).warp(image, interpolation="cubic"), image)


def test_fill_value_marks_voxels_without_data(make_shift_result):
    affine = tuple(np.diag([2, 2, 1, 1])[:3])
    result = make_shift_result((0, 0), Grid((8, 9), (2, 2), affine), Grid((8, 5), (2, 2), affine))
    for interpolation in "linear", "cubic":
        warped = result.warp(np.ones((8, 5)), interpolation=interpolation, fill_value=np.nan)
        np.testing.assert_array_equal(warped[0], [1] * 5 + [np.nan] * 4)
    labels = result.warp_labels(np.ones((8, 5), np.uint8), fill_value=255)
    np.testing.assert_array_equal(labels[0], [1] * 5 + [255] * 4)


def test_warps_reject_invalid_options(make_shift_result):
    result = make_shift_result((0, 0), (8, 9))
    image = np.ones((8, 9), np.uint8)
    with pytest.raises(mmreg.InputError, match="interpolation must be"):
        result.warp(image, interpolation="sinc")
    with pytest.raises(mmreg.InputError, match="channel_axis=0 is not a further axis"):
        result.warp(image, channel_axis=0)
    for fill_value in -1, 0.5, np.nan, "0":
        with pytest.raises(mmreg.InputError, match="fill_value"):
            result.warp_labels(image, fill_value=fill_value)


def test_dense_field_is_not_extrapolated_to_voxels_beyond_the_fixed_grid(make_shift_result):
    affine = ((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0))
    result = make_shift_result((2, 0), Grid(IMAGE.shape, (1, 1), affine), Grid((14, 12), (1, 1), affine))
    warped = result.warp(IMAGE, inverse=True)
    np.testing.assert_array_equal(warped[2:10], IMAGE[:8])
    assert not warped[10:].any()


def make_scaling(factor, shift, shape):
    """Return the 2D transform x ↦ `factor` x + `shift`, as a global stage without a deformation does."""
    matrices = torch.tensor([[[factor, 0, shift], [0, factor, shift], [0, 0, 1]]], dtype=torch.float64)
    identity = DisplacementTransform(*torch.zeros(2, 1, 2, *shape))
    return CompositeTransform(identity, AffineTransform(matrices, shape))


def test_warps_follow_a_global_transform_beyond_the_fixed_grid(make_shift_result):
    affine = ((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0))
    fixed_grid = Grid(IMAGE.shape, (1, 1), affine)
    moving_grid = Grid((30, 34), (1, 1), affine)
    result = replace(
        make_shift_result((0, 0), fixed_grid, moving_grid), transform=make_scaling(2, 4, IMAGE.shape)
    )
    moving = np.random.default_rng(1).normal(size=moving_grid.shape).astype(np.float32)
    matches = np.s_[4:24:2, 4:28:2]
    for warp in result.warp, result.warp_labels:
        np.testing.assert_array_equal(warp(moving), moving[matches])
        warped = warp(IMAGE, inverse=True)
        np.testing.assert_array_equal(warped[matches], IMAGE)
        assert not warped[24:].any()
    assert result.warp_points([[40, -6]]).tolist() == [[18, -5]]
    assert result.warp_points([[18, -5]], inverse=True).tolist() == [[40, -6]]
    np.testing.assert_allclose(result.jacobian_determinant()[1:-1, 1:-1], 4)
    assert result.summary()["inverse_consistency_max_mm"] == 0


def test_warp_reads_an_oblique_image_wherever_a_global_transform_reaches_it(make_shift_result):
    fixed_grid = Grid(IMAGE.shape, (1, 1), ((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0)))
    diagonal_strip = Grid((9, 80), (1, 1), ((0.6, -0.8, 0, 0), (0.8, 0.6, 0, 0), (0, 0, 1, 0)))
    result = replace(
        make_shift_result((0, 0), fixed_grid, diagonal_strip), transform=make_scaling(1, 15, IMAGE.shape)
    )
    moving = np.random.default_rng(1).normal(size=diagonal_strip.shape)
    y, x = np.indices(IMAGE.shape) + 15
    points = np.stack([0.6 * y - 0.8 * x, 0.8 * y + 0.6 * x])
    has_data = points[0] > -0.5
    assert has_data.sum() > 10
    expected = ndimage.map_coordinates(moving, points, order=1, mode="nearest") * has_data
    np.testing.assert_allclose(result.warp(moving), expected, atol=1e-4)


@pytest.mark.parametrize("channel_axis", [0, -1])
def test_warps_keep_a_single_channel_of_a_volume(make_shift_result, channel_axis):
    result = make_shift_result((0, 1, 0), (4, 5, 6))
    image = np.arange(120).reshape(4, 5, 6)
    for warp in result.warp, result.warp_labels:
        expected = np.expand_dims(warp(image), channel_axis)
        np.testing.assert_array_equal(warp(np.expand_dims(image, channel_axis)), expected, strict=True)


def test_warps_reject_degenerate_channels_and_an_overflowing_fill_value(make_shift_result):
    result = make_shift_result((1, 0), (5, 6))
    with pytest.raises(mmreg.InputError, match="beyond the range"):
        result.warp(np.zeros((5, 6), np.float32), fill_value=1e300)
    with pytest.raises(mmreg.InputError, match="labels is empty"):
        result.warp_labels(np.zeros((0, 5, 6)))
    with pytest.raises(mmreg.InputError, match="channel_axis"):
        result.warp(np.zeros((2, 5, 6)), channel_axis=0.0)
