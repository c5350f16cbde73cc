"""Voxel grids and their world coordinates, which are LPS millimetres as in DICOM and ITK."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from mmreg.core.errors import InputError

MAX_VOXELS = 2**26  # 512 × 512 × 256
VOXEL_TOLERANCE = 0.01  # voxels; headers round their geometry to float32
MIN_AXIAL_COSINE = 0.01  # between a 2D image's normal and z; below it, dropping z is ill-conditioned


@dataclass(frozen=True)
class Grid:
    """The size, spacing and world position of a 2D or 3D image.

    Voxel coordinates are in array order, `(y, x)` or `(z, y, x)`, and count from the centre of the first
    voxel. World coordinates are `(x, y, z)` in LPS millimetres.

    Attributes:
        shape: The number of voxels along each array axis.
        spacing: The distance between voxel centres along each array axis, in millimetres.
        affine: The rows of the 3 × 4 matrix from voxel coordinates `(x, y, z, 1)` to world coordinates.
            None for arrays and raster images, which have no world position.

    Raises:
        InputError: `shape` is not 2D or 3D or has over 2²⁶ voxels, or `spacing` does not have one positive,
            finite length for each axis.
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    affine: tuple[tuple[float, ...], ...] | None = None

    def __post_init__(self) -> None:
        if len(self.shape) not in (2, 3) or min(self.shape) < 1:
            raise InputError(f"its shape is {self.shape}, not that of a 2D or 3D image")
        if math.prod(self.shape) > MAX_VOXELS:
            raise InputError(f"its shape {self.shape} is over the limit of {MAX_VOXELS:,} voxels")
        if len(self.spacing) != len(self.shape) or not all(0 < h < math.inf for h in self.spacing):
            raise InputError(f"spacing must be {len(self.shape)} positive lengths, not {self.spacing}")
        # Tuples of Python numbers make grids comparable, hashable and serialisable as JSON.
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "spacing", tuple(map(float, self.spacing)))
        if self.affine is not None:
            object.__setattr__(self, "affine", tuple(tuple(map(float, row)) for row in self.affine))

    @property
    def has_blank_header(self) -> bool:
        """Whether `affine` is what a library writes for an array: unit spacing, aligned axes, zero origin."""
        return self.affine is not None and np.allclose(np.abs(self.affine), np.eye(3, 4), atol=1e-6)

    @property
    def has_voxel_size(self) -> bool:
        """Whether `spacing` was stated, and is not the 1 of an array, a raster image or a blank header."""
        return set(self.spacing) != {1} if self.affine is None else not self.has_blank_header

    def get_world_affine(self) -> np.ndarray:
        """Return `affine` as a `(3, 4)` array.

        A grid without one starts at the world's origin, and is aligned with the world's axes.
        """
        if self.affine is not None:
            return np.array(self.affine)
        affine = np.eye(3, 4)
        affine[np.diag_indices(len(self.shape))] = self.spacing[::-1]
        return affine

    def get_world_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the axes of the grid in the 3D world.

        Returns:
            steps: `(3, D)`. Column k is the world vector of one voxel along array axis k.
            origin: `(3,)`, the world position of the first voxel.
        """
        affine = self.get_world_affine()
        return affine[:, : len(self.shape)][:, ::-1], affine[:, 3]

    def get_itk_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the axes of the grid in ITK's world, which saved fields and points use.

        ITK puts a 2D image in a 2D world: it drops z, and rescales the axes to their spacing. That is
        impossible for a sagittal or coronal image, which stays in the 3D world.

        Returns:
            steps: `(W, D)`, as in `get_world_axes`, where W is the dimension of that world.
            origin: `(W,)`, the world position of the first voxel.
        """
        steps, origin = self.get_world_axes()
        if len(self.shape) == 3 or abs(np.linalg.det(steps[:2])) < MIN_AXIAL_COSINE * math.prod(self.spacing):
            return steps, origin
        return steps[:2] / np.linalg.norm(steps[:2], axis=0) * self.spacing, origin[:2]

    def to_world(self, voxels: np.ndarray) -> np.ndarray:
        """Convert voxel coordinates to world coordinates.

        Args:
            voxels: `(N, D)` in array order.

        Returns:
            `(N, W)` as `(x, y)` or `(x, y, z)` in millimetres, in the world of `get_itk_axes`.
        """
        steps, origin = self.get_itk_axes()
        return voxels @ steps.T + origin

    def to_voxels(self, points: np.ndarray) -> np.ndarray:
        """Convert world coordinates to voxel coordinates, as the inverse of `to_world`.

        Args:
            points: `(N, W)` in millimetres. A point outside the plane of a 2D grid is projected onto it.

        Returns:
            `(N, D)` in array order, not rounded.
        """
        steps, origin = self.get_itk_axes()
        return (points - origin) @ np.linalg.pinv(steps).T


def compute_voxel_map(source: Grid, target: Grid) -> np.ndarray | None:
    """Return the affine map from voxel coordinates of `source` to those of `target`, both in array order.

    Returns:
        `(D_target, D_source + 1)`, or None if the grids have the same voxels within `VOXEL_TOLERANCE`.

    Raises:
        InputError: `target` is 2D, and `source` does not lie in a plane parallel to it.
    """
    if source == target:
        return None
    source_steps, source_origin = source.get_world_axes()
    target_steps, target_origin = target.get_world_axes()
    corners = np.array(list(itertools.product(*[(0, n - 1) for n in source.shape], [1])))  # homogeneous
    if len(target.shape) == 2:
        normal = np.cross(*target_steps.T) / math.prod(target.spacing)
        extent_along_normal = np.ptp(corners[:, :-1] @ source_steps.T @ normal)
        if extent_along_normal > 0.5 * min(target.spacing):
            raise InputError("a 2D image can be compared only with one in a parallel plane")
    matrix = np.linalg.pinv(target_steps) @ np.column_stack([source_steps, source_origin - target_origin])
    if np.abs(corners @ (matrix - matrix.round()).T).max() < VOXEL_TOLERANCE:
        matrix = matrix.round()  # so that flips, transpositions and crops copy voxels exactly
    dimension = len(source.shape)
    if source.shape == target.shape and np.array_equal(matrix, np.eye(dimension, dimension + 1)):
        return None
    return matrix


def compute_nearest_orthogonal(matrix: np.ndarray) -> np.ndarray:
    """Return the orthogonal matrix nearest to `matrix`: the first factor of its polar decomposition."""
    left, _, right = np.linalg.svd(matrix)
    return left @ right
