"""Measures of agreement between two masks, images or displacement fields on one grid, in 2D or 3D."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from mmreg.core.errors import InputError


def dice(a: np.ndarray, b: np.ndarray) -> float:
    """Return the Dice coefficient of two masks, 2 |A ∩ B| / (|A| + |B|).

    Args:
        a: A mask of any shape. Every non-zero voxel is foreground, so pass `labels == value` for one label.
        b: A mask of the same shape.

    Returns:
        A value from 0 for disjoint masks to 1 for equal ones, or NaN if both are empty.

    Raises:
        InputError: The shapes differ.
    """
    _validate_same_shape(a, b)
    total_count = np.count_nonzero(a) + np.count_nonzero(b)
    overlap_count = np.count_nonzero(np.logical_and(a, b))
    return float(2 * overlap_count / total_count) if total_count else math.nan


def hausdorff(a: np.ndarray, b: np.ndarray, spacing: Sequence[float] | None = None) -> float:
    """Return the symmetric Hausdorff distance between the boundaries of two masks.

    A mask's boundary is its voxels that have a face on the background or on the edge of the array.

    Args:
        a: A mask, `(y, x)` or `(z, y, x)`. Every non-zero voxel is foreground.
        b: A mask of the same shape.
        spacing: The voxel size along each array axis. The default is 1.

    Returns:
        The distance in the units of `spacing`, or NaN if either mask is empty.

    Raises:
        InputError: The shapes differ.
    """
    _validate_same_shape(a, b)
    if not (a.any() and b.any()):
        return math.nan
    (bounding_box,) = ndimage.find_objects(np.logical_or(a, b).astype(np.uint8))
    boundary_a = _find_boundary(a[bounding_box])
    boundary_b = _find_boundary(b[bounding_box])
    distance_to_a = ndimage.distance_transform_edt(~boundary_a, spacing)
    distance_to_b = ndimage.distance_transform_edt(~boundary_b, spacing)
    return float(max(distance_to_b[boundary_a].max(), distance_to_a[boundary_b].max()))


def mean_squared_error(a: np.ndarray, b: np.ndarray) -> float:
    """Return the mean squared difference of two images, over the voxels that are finite in both.

    Args:
        a: An image of any shape and real type. The difference is computed in float64.
        b: An image of the same shape.

    Returns:
        The error in squared intensity units, or NaN if no voxel is finite in both.

    Raises:
        InputError: The shapes differ.
    """
    _validate_same_shape(a, b)
    is_finite = np.isfinite(a) & np.isfinite(b)
    if not is_finite.any():
        return math.nan
    return float(np.mean((a[is_finite].astype(float) - b[is_finite]) ** 2))


def endpoint_error(a: np.ndarray, b: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Return the Euclidean distance between two displacement fields at each voxel.

    Args:
        a: A displacement `(D, *grid)` in voxels, such as `Result.forward`.
        b: A displacement of the same shape.
        spacing: The voxel size along each of the D array axes.

    Returns:
        The distances `(*grid)`, in the units of `spacing`.

    Raises:
        InputError: The shapes differ.
    """
    _validate_same_shape(a, b)
    return np.linalg.norm(np.moveaxis(a - b, 0, -1) * spacing, axis=-1)


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    return np.logical_xor(mask, ndimage.binary_erosion(mask))


def _validate_same_shape(a: np.ndarray, b: np.ndarray) -> None:
    if a.shape != b.shape:
        raise InputError(f"a and b must have the same shape, not {a.shape} and {b.shape}")
