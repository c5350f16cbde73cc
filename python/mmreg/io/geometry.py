"""Converts the geometry and the time axis that a header or another library states."""

import math
from collections.abc import Sequence

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid, compute_nearest_orthogonal

RAS_LPS_SIGNS = np.array([[-1.0], [-1.0], [1.0]])  # converts the rows of an affine, in either direction
MAX_SHEAR = 0.01  # the cosine of the angle between two axes


def make_grid(size: Sequence[int], steps: np.ndarray, origin: Sequence[float] | np.ndarray) -> Grid:
    """Return the grid that has the nearest orthogonal axes.

    Args:
        size: The number of voxels along each axis, as (x, y) or (x, y, z).
        steps: `(W, A)`. Column k is the LPS vector of one voxel along axis k, in millimetres, in a world of
            W = 2 or 3 dimensions. A 2D image without a third column is a slice of thickness 1.
        origin: `(W,)`, the LPS position of the first voxel.

    Raises:
        InputError: The axes are sheared, or a value is not finite.
    """
    if len(size) < 2:
        raise InputError(f"its size is {tuple(size)}, not that of a 2D or 3D image")
    affine = np.zeros((3, 4))
    affine[: len(steps), : steps.shape[1]] = steps
    affine[: len(origin), 3] = origin
    if not np.isfinite(affine).all():
        raise InputError("its spacing, axes or origin contain NaN or infinity")
    axes = normalize_axes(affine)
    if is_sheared(axes, len(size)):
        raise InputError("its axes are sheared or singular; resample it")
    lengths = np.linalg.norm(affine[:, :3], axis=0)
    spacing = np.where(lengths > 0, lengths, 1)
    if len(steps) == 2:
        axes[:, 2] = 0, 0, 1  # as in ITK, whatever the handedness of the plane
    affine[:, :3] = compute_nearest_orthogonal(axes) * spacing
    return Grid(tuple(size)[::-1], tuple(spacing[: len(size)])[::-1], tuple(affine))


def make_itk_grid(
    size: Sequence[int], spacing: Sequence[float], direction: Sequence[float], origin: Sequence[float]
) -> Grid:
    """Return the grid of the first three axes of an image in ITK's convention, which lists x first."""
    axes = np.reshape(direction, (len(size), -1))[:3, :3]
    cosine = axes[:, 0] @ axes[:, -1]
    if len(size) == 2 and MAX_SHEAR <= abs(cosine) < 1:
        # ITK shears an oblique 2D image by dropping z. These orthogonal axes have the same projection.
        axes = np.vstack([axes, np.sqrt(abs(cosine)) * np.array([1, -np.sign(cosine)])])
        axes /= np.linalg.norm(axes, axis=0)
    return make_grid(size[:3], axes * spacing[:3], origin[:3])


def normalize_axes(affine: np.ndarray) -> np.ndarray:
    """Return the unit vector of each voxel axis as a column. A single slice may have a zero third axis."""
    x, y, z = affine[:, :3].T
    axes = np.column_stack([x, y, z if z.any() else np.cross(x, y)])
    return axes / np.linalg.norm(axes, axis=0).clip(min=1e-30)


def is_sheared(axes: np.ndarray, dimension: int) -> bool:
    """Return whether the first `dimension` columns of `axes` are over `MAX_SHEAR` from orthonormal."""
    return bool(np.abs(axes.T @ axes - np.eye(3))[:dimension, :dimension].max() >= MAX_SHEAR)


def compute_frame_times(
    frame_count: int, step: float, unit_ms: float | None, start: float = 0.0
) -> tuple[float, ...] | None:
    """Return the time of each frame in milliseconds, or None if the header does not state it.

    Args:
        frame_count: The number of frames.
        step: The interval between frames. Libraries write 1 by default, and ITK adds the unit of seconds.
        unit_ms: The unit of `step` and `start` in milliseconds, or None if there is none.
        start: The time of the first frame.
    """
    if unit_ms is None or frame_count < 2 or step == 1 or not 0 < step < math.inf:
        return None
    times = unit_ms * ((start if math.isfinite(start) else 0) + step * np.arange(frame_count))
    return tuple(float(f"{time:.7g}") for time in times)  # the precision of a header's float32
