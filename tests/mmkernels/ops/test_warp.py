import math

import numpy as np
import pytest
import scipy.ndimage
import torch

import mmkernels
from mmkernels import reference, warp

each_implementation = pytest.mark.parametrize("module", [mmkernels, reference], ids=["fused", "reference"])
each_mode = pytest.mark.parametrize("mode", ["linear", "nearest"])


@each_implementation
@each_mode
def test_warp_equals_scipys_interpolation(
    module, mode, grid, device, operators, make_node_coordinates, assert_close_to_scale
):
    image, u = operators["warp-linear"].make_arguments("cpu", grid, 1, torch.float64)
    x = (make_node_coordinates(grid, "cpu") + u)[0].numpy()
    order = int(mode == "linear")
    expected = [
        scipy.ndimage.map_coordinates(plane, x, order=order, mode="nearest") for plane in image[0].numpy()
    ]
    assert_close_to_scale(module.warp(image.to(device), u.to(device), mode=mode)[0], np.stack(expected))


@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_warp_by_zero_returns_image_bit_for_bit(dtype, mode, grid, device, operators):
    image, u = operators["warp-linear"].make_arguments(device, grid, dtype=dtype)
    special_values = [
        math.nan,
        math.inf,
        -math.inf,
        -0.0,
        torch.finfo(dtype).max,
        torch.finfo(dtype).tiny / 8,
    ]
    image.view(-1)[10:40:5] = image.new_tensor(special_values)
    actual = warp(image, torch.zeros_like(u), mode=mode)
    assert torch.equal(actual.view(torch.uint8), image.view(torch.uint8))


@each_mode
def test_warp_by_whole_voxels_is_exact_and_repeats_edge(mode, device, operators):
    image, u = operators["warp-linear"].make_arguments(device, (5, 6))
    u[:, 0] = 2
    u[:, 1] = -math.inf
    assert torch.equal(warp(image, u, mode=mode), image[:, :, [2, 3, 4, 4, 4]][..., [0] * 6])


def test_nearest_ties_go_to_even_node(device, make_node_coordinates):
    x = make_node_coordinates((3, 6), device)
    assert warp(x, torch.full_like(x, 0.5), mode="nearest")[0, 1, 0].tolist() == [0, 2, 2, 4, 4, 5]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int64], ids=str)
def test_nearest_keeps_integer_type_with_zero_for_nan(dtype, grid, device, operators):
    image, u = operators["warp-linear"].make_arguments(device, grid)
    labels = (3 * image.abs()).to(dtype)
    expected = reference.warp(labels, u, mode="nearest")
    u[1, 0, 2] = math.nan
    expected[1, :, 2] = 0
    actual = warp(labels, u, mode="nearest")
    assert (actual.dtype, actual.is_contiguous()) == (dtype, True)
    assert actual.tolist() == expected.tolist()


def test_nearest_keeps_integers_that_float64_cannot_hold(device):
    labels = torch.iinfo(torch.int64).max - torch.arange(12, device=device).view(1, 1, 3, 4)
    assert torch.equal(warp(labels, torch.zeros(1, 2, 3, 4, device=device), mode="nearest"), labels)


def test_warp_displacement_gradient_is_same_without_image_gradient(
    grid, device, operators, assert_close_to_scale
):
    operator = operators["warp-linear"]
    image, u = operator.make_arguments(device, grid)
    assert_close_to_scale(
        operator.run_with_gradients([u], lambda u: warp(image, u))[1],
        operator.run_with_gradients([image, u])[2],
    )
