"""Converts affine maps between a grid's voxel coordinates and world coordinates. Matrices are homogeneous."""

import numpy as np

Axes = tuple[np.ndarray, np.ndarray]  # the steps and the origin, as `Grid.get_world_axes` returns them


def convert_affine_to_world(matrix: np.ndarray, axes: Axes) -> np.ndarray:
    """Return a map between voxels as one between world points. The normal of a 2D grid does not move."""
    to_world, to_voxels = _make_conversions(axes)
    return np.eye(len(to_world)) + to_world @ (matrix - np.eye(len(matrix))) @ to_voxels


def convert_affine_to_voxels(matrix: np.ndarray, axes: Axes) -> np.ndarray:
    """Return a map between world points as one between voxels. A 2D grid's result is projected onto it."""
    to_world, to_voxels = _make_conversions(axes)
    return to_voxels @ matrix @ to_world


def make_homogeneous(matrix: np.ndarray) -> np.ndarray:
    """Return the rows of an affine map with the last one, (0, …, 0, 1), appended."""
    return np.vstack([matrix, np.eye(matrix.shape[1])[-1]])


def _make_conversions(axes: Axes) -> tuple[np.ndarray, np.ndarray]:
    steps, origin = axes
    inverse_steps = np.linalg.pinv(steps)
    return (
        make_homogeneous(np.column_stack([steps, origin])),
        make_homogeneous(np.column_stack([inverse_steps, -inverse_steps @ origin])),
    )
