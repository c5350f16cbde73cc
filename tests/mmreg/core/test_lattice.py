import math

import pytest
import torch
from torch.testing import assert_close

from mmreg.core.interpolation import make_grid_points
from mmreg.core.lattice import Lattice, downsample, find_slice_axis, resize, resize_displacement

STACK = Lattice.from_image((5, 41, 21), (10.0, 1.0, 2.0), 1.5)
PLANE = Lattice.from_image((41, 21), (1.0, 2.0), 1.5)


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [
        ((10, 1, 1), 0),
        ((1, 10, 2), 1),
        ((1, 1, 2.01), 2),
        ((1, 1, 2), None),
        ((10, 10, 1), None),
        ((10, 1), None),
    ],
)
def test_slice_axis_has_over_twice_the_spacing_of_both_others(spacing, expected):
    assert find_slice_axis(spacing) == expected


def test_from_image_scales_only_the_slice_spacing():
    assert (STACK.spacing, STACK.slice_axis, STACK.lengths) == ((15, 1, 2), 0, (60, 40, 40))
    assert (PLANE.spacing, PLANE.slice_axis) == ((1, 2), None)
    assert STACK.with_physical_spacing().spacing == (10, 1, 2)


@pytest.mark.parametrize(
    ("voxel_size", "expected_shape"),
    [
        (0.001, (5, 41, 21)),
        (2.4, (5, 18, 21)),  # 2 mm is over 80% of this size
        (4, (5, 11, 11)),
        (math.inf, (3, 3, 3)),
    ],
)
def test_with_voxel_size_only_coarsens_and_keeps_the_domain(voxel_size, expected_shape):
    coarse = STACK.with_voxel_size(voxel_size)
    assert coarse.shape == expected_shape
    assert coarse.lengths == pytest.approx(STACK.lengths)
    assert coarse == STACK.with_shape(expected_shape)


def test_slice_margin_extends_only_a_thick_stack():
    extended = STACK.with_slice_margin(2)
    assert (extended.shape, extended.spacing) == ((9, 41, 21), STACK.spacing)
    assert PLANE.with_slice_margin(2) == PLANE


def test_in_plane_voxels_are_zero_along_the_slice_axis():
    assert STACK.to_in_plane_voxels(4) == (0, 4, 2)
    assert PLANE.to_in_plane_voxels(4) == (4, 2)


def test_downsample_keeps_a_constant_and_removes_frequencies_that_would_alias(device):
    stripes = 3 + torch.cos(math.pi * torch.arange(41, device=device)).expand(1, 1, 7, 41)
    lattice = Lattice(stripes.shape[2:], (1.0, 1.0))
    interior = downsample(stripes, lattice, lattice.with_shape((7, 11)))[
        ..., 2:-2
    ]  # the blur repeats the edge values
    assert_close(interior, torch.full_like(interior, 3), atol=0.01, rtol=0)


def test_resize_aligns_the_corners_and_returns_its_argument_for_the_same_shape(device):
    x = torch.rand(2, 3, 5, 7, generator=torch.Generator().manual_seed(0)).to(device)
    assert resize(x, (5, 7)) is x
    expected = torch.nn.functional.interpolate(x, (12, 9), mode="bilinear", align_corners=True)
    assert_close(resize(x, (12, 9)), expected)


@pytest.mark.parametrize("field_count", [1, 2])
def test_resize_displacement_keeps_the_physical_displacement(device, field_count):
    def make_expansion(lattice):
        """Return a 10% expansion about the origin, which is 0.1 x in the voxels of any lattice."""
        return 0.1 * make_grid_points(lattice.shape, torch.device(device)).repeat(1, field_count, 1, 1, 1)

    coarse = STACK.with_voxel_size(4)
    assert coarse.get_spacing_ratios(STACK) == [1, 4, 2]
    assert_close(resize_displacement(make_expansion(coarse), coarse, STACK), make_expansion(STACK))
