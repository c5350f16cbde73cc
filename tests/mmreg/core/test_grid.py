import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid, compute_voxel_map

AXIAL_GRID = Grid((4, 5, 6), (8, 2, 1), ((1, 0, 0, 10), (0, 2, 0, 20), (0, 0, 8, 30)))


def test_world_coordinates_are_xyz_and_voxel_coordinates_zyx():
    assert AXIAL_GRID.to_world(np.array([[1, 2, 3]])).tolist() == [[13, 24, 38]]
    np.testing.assert_allclose(AXIAL_GRID.to_voxels(np.array([[13, 24, 38]])), [[1, 2, 3]])


def test_grid_without_affine_is_aligned_with_world_axes():
    assert Grid((5, 6), (2, 3)).to_world(np.array([[1, 1]])).tolist() == [[3, 2]]


def test_voxel_map_is_none_for_grids_that_differ_by_rounding():
    perturbed = Grid(AXIAL_GRID.shape, AXIAL_GRID.spacing, np.add(AXIAL_GRID.affine, 1e-5))
    assert compute_voxel_map(AXIAL_GRID, perturbed) is None


def test_voxel_map_of_flip_is_exact():
    flipped = Grid(AXIAL_GRID.shape, AXIAL_GRID.spacing, ((-1, 0, 0, 15.0001), (0, 2, 0, 20), (0, 0, 8, 30)))
    assert compute_voxel_map(AXIAL_GRID, flipped).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, 5]]


def test_voxel_map_rejects_volume_onto_2d_grid():
    with pytest.raises(InputError, match="parallel plane"):
        compute_voxel_map(AXIAL_GRID, Grid((5, 6), (2, 1), AXIAL_GRID.affine))


@pytest.mark.parametrize("spacing", [(1,), (1, 0), (1, -2), (1, np.nan), (1, np.inf)])
def test_grid_rejects_invalid_spacing(spacing):
    with pytest.raises(InputError, match="spacing must be 2 positive"):
        Grid((4, 4), spacing)
