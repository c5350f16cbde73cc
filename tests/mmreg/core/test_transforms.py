import pytest
import torch
from torch.testing import assert_close

from mmreg.core.interpolation import make_grid_points
from mmreg.core.transforms import CompositeTransform, DisplacementTransform

each_shape = pytest.mark.parametrize("shape", [(9, 11), (7, 9, 11)], ids=["2d", "3d"])


def make_scaling(shape, factors, shift, device):
    """Return x ↦ factor × x + shift for each of `factors`, as dense fields. They interpolate it exactly."""
    nodes = make_grid_points(shape, torch.device(device))
    return DisplacementTransform(
        torch.stack([factor * nodes + shift - nodes for factor in factors]),
        torch.stack([(nodes - shift) / factor - nodes for factor in factors]),
    )


def make_interior_points(dimension, device):
    """Return `(2, D, 5)` points between 2 and 3, which every scaling here keeps inside the grid."""
    return 2 + torch.rand(2, dimension, 5, generator=torch.Generator().manual_seed(0)).to(device)


@each_shape
def test_displacement_transform_maps_each_batch_item_by_its_field(device, shape):
    transform = make_scaling(shape, [0.5, 1.25], 1, device)
    points = make_interior_points(len(shape), device)
    factors = points.new_tensor([0.5, 1.25]).view(2, 1, 1)
    assert_close(transform.map_points(points), factors * points + 1)
    assert_close(transform.map_points(points, inverse=True), (points - 1) / factors)
    assert transform.compute_displacement() is transform.forward
    assert transform.compute_displacement(inverse=True) is transform.inverse


def test_displacement_transform_repeats_its_edge_beyond_the_grid():
    transform = make_scaling((9, 11), [2], 0, "cpu")
    assert transform.map_points(torch.tensor([[[-3.0], [15.0]]])).tolist() == [[[-3 + 0], [15 + 10]]]


@each_shape
def test_composite_transform_applies_first_then_second_and_inverts_in_reverse(device, shape):
    scaling = make_scaling(shape, [0.5, 0.5], 0, device)
    translation = make_scaling(shape, [1, 1], 1, device)
    composite = CompositeTransform(scaling, translation)
    points = make_interior_points(len(shape), device)
    assert_close(composite.map_points(points), 0.5 * points + 1)
    assert_close(composite.map_points(points, inverse=True), 2 * (points - 1))


@each_shape
@pytest.mark.parametrize("inverse", [False, True])
def test_composite_displacement_equals_the_mapped_nodes(device, shape, inverse):
    composite = CompositeTransform(
        make_scaling(shape, [0.5, 0.8], 0, device), make_scaling(shape, [1.1, 0.9], 1, device)
    )
    nodes = make_grid_points(shape, torch.device(device)).expand(2, -1, *shape)
    expected = composite.map_points(nodes, inverse=inverse) - nodes
    assert_close(composite.compute_displacement(inverse=inverse), expected)


@pytest.mark.parametrize("inverse", [False, True])
def test_map_tensors_reaches_every_tensor_of_a_composite(inverse):
    composite = CompositeTransform(
        make_scaling((9, 11), [0.5, 0.8], 0, "cpu"), make_scaling((9, 11), [1.1, 0.9], 1, "cpu")
    )
    second_item = composite.map_tensors(lambda x: x[1:])
    expected = composite.compute_displacement(inverse=inverse)[1:]
    assert_close(second_item.compute_displacement(inverse=inverse), expected)
