import numpy as np
import pytest
import torch
from scipy import ndimage

from mmreg.core.interpolation import interpolate_labels, interpolate_linear, make_grid_points

SHAPES = [(9, 13), (5, 7, 11), (1, 7, 11), (7, 11, 2)]


def make_random_points(shape):
    """Return points in and around a grid, some of them on its nodes and halfway between."""
    points = np.random.default_rng(0).uniform(-2, np.add(shape, 1), (3000, len(shape))).T
    points[:, :1000] = np.round(2 * points[:, :1000]) / 2
    return points


def interpolate_with_scipy(values, points):
    return ndimage.map_coordinates(values.astype(float), points, order=1, mode="nearest")


@pytest.mark.parametrize("shape", SHAPES)
def test_interpolate_linear_equals_scipy(shape):
    values = np.random.default_rng(1).normal(size=shape)
    points = make_random_points(shape)
    result = interpolate_linear(torch.tensor(values), torch.tensor(points))
    np.testing.assert_allclose(result, interpolate_with_scipy(values, points), atol=1e-12)


@pytest.mark.parametrize("shape", SHAPES)
def test_interpolate_labels_is_the_argmax_of_the_interpolated_masks(shape):
    label_values = np.array([-4, 0, 200, 500])
    labels = label_values[np.random.default_rng(1).choice(4, shape, p=[0.1, 0.7, 0.1, 0.1])]
    points = make_random_points(shape)
    expected = label_values[
        np.argmax([interpolate_with_scipy(labels == value, points) for value in label_values], axis=0)
    ]
    np.testing.assert_array_equal(interpolate_labels(torch.tensor(labels), torch.tensor(points)), expected)


def test_interpolate_linear_is_exact_at_nodes_next_to_a_nan():
    values = torch.arange(20.0).reshape(4, 5)
    values[2, 2] = torch.nan
    np.testing.assert_array_equal(interpolate_linear(values, make_grid_points((4, 5), values.device)), values)


def test_interpolate_linear_gives_nan_at_a_nan_point_and_the_edge_at_infinity():
    points = torch.tensor([[torch.nan, torch.inf], [0, -torch.inf]])
    np.testing.assert_array_equal(interpolate_linear(torch.arange(20.0).reshape(4, 5), points), [np.nan, 15])
