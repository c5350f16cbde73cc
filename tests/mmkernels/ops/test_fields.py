import math

import pytest
import torch
import torch.nn.functional as F

import mmkernels
from mmkernels import compose, count_folds, curl, divergence, jacobian_determinant, reference, to_grid, warp

MATRIX = [[0.1, -0.3, 0.2], [0.25, -0.15, 0.05], [-0.4, 0.35, 0.3]]
each_implementation = pytest.mark.parametrize("module", [mmkernels, reference], ids=["fused", "reference"])


def apply_matrix(matrix, x):
    return torch.einsum("ij,bj...->bi...", matrix, x)


@pytest.fixture
def linear_field(grid, device, make_node_coordinates):
    """Return a matrix A and the field Ax."""
    a = torch.tensor(MATRIX, dtype=torch.float64, device=device)[: len(grid), : len(grid)]
    return a, apply_matrix(a, make_node_coordinates(grid, device))


def test_divergence_of_linear_field_is_its_trace(linear_field, grid, assert_close_to_scale):
    a, v = linear_field
    assert_close_to_scale(divergence(v), a.trace().expand(1, 1, *grid))


def test_jacobian_of_linear_map_is_its_determinant(linear_field, grid, assert_close_to_scale):
    a, u = linear_field
    assert_close_to_scale(jacobian_determinant(u), (a + torch.eye(len(a)).to(a)).det().expand(1, 1, *grid))


def test_differences_are_central_inside_and_one_sided_on_boundary(device, make_node_coordinates):
    x = make_node_coordinates((5, 3), device)
    assert divergence(x**2 * x.new_tensor([1, 0]).view(2, 1, 1))[0, 0, :, 1].tolist() == [1, 2, 4, 6, 7]


def test_curl_of_rigid_rotation_is_twice_its_angular_velocity(
    grid, device, make_node_coordinates, assert_close_to_scale
):
    x = make_node_coordinates(grid, device).movedim(1, -1)
    h = x.new_tensor([5.0, 1.0, 1.5][-len(grid) :])
    angular_velocity = x.new_tensor([0.3, -0.2, 0.7] if len(grid) == 3 else [0.7])
    physical = F.pad(x * h, (0, 3 - len(grid)))
    rotation_axis = F.pad(angular_velocity, (3 - len(angular_velocity), 0)).expand_as(physical)
    v = torch.linalg.cross(rotation_axis, physical)[..., : len(grid)] / h
    actual = curl(v.movedim(-1, 1), spacing=h.tolist())
    assert_close_to_scale(actual.movedim(1, -1), 2 * angular_velocity.expand(1, *grid, -1))


def test_compose_moves_by_first_and_then_second(
    linear_field, grid, device, make_node_coordinates, assert_close_to_scale
):
    a, second = linear_field
    x = make_node_coordinates(grid, device)
    first = 1 - 0.4 * x  # stays on the grid
    assert_close_to_scale(compose(first, second), first + apply_matrix(a, x + first))


def test_grid_sample_on_to_grid_is_warp(grid, device, operators, assert_close_to_scale):
    image, u = operators["warp-linear"].make_arguments(device, grid, dtype=torch.float64)
    assert_close_to_scale(
        F.grid_sample(image, to_grid(u), padding_mode="border", align_corners=True), warp(image, u)
    )


@each_implementation
def test_count_folds_counts_reflection_and_collapse_but_not_rotation(
    module, grid, device, make_node_coordinates
):
    x = make_node_coordinates(grid, device)
    axis_scales = [[1, 1, 1], [-1, -1, 1], [-1, 1, 1], [1, 0, 1]]
    u = torch.cat([apply_matrix(x.new_tensor(scales[: len(grid)]).diag(), x) - x for scales in axis_scales])
    cell_count = math.prod(n - 1 for n in grid)
    assert module.count_folds(u).tolist() == [0, 0, cell_count, cell_count]


@each_implementation
def test_count_folds_detects_fold_that_central_differences_miss(module, grid, device):
    u = torch.zeros(1, len(grid), *grid, device=device)
    u[0, -1, *[2] * len(grid)] = 1.5  # past the next node
    assert (jacobian_determinant(u) > 0).all()
    assert module.count_folds(u).tolist() == [2 ** (len(grid) - 1)]


def test_count_folds_counts_every_cell_around_nan(grid, device):
    u = torch.zeros(2, len(grid), *grid, device=device)
    u[1, 0, *[2] * len(grid)] = math.nan
    assert count_folds(u).tolist() == [0, 2 ** len(grid)]
