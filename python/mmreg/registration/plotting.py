"""The overview figure of a registration."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.slices import find_stack_axis, get_plane_axes
from mmreg.registration.panels import BLUE_RED, MAGMA, PURPLE_ORANGE, Panel, draw_panels

GRID_CELL_COUNT = 32  # of the deformed grid, along the longer side
MAX_LINE_POINT_COUNT = 65  # of each of its lines


def save_overview(
    fixed: np.ndarray,
    moving: np.ndarray,
    warped: np.ndarray,
    forward: np.ndarray,
    jacobian: np.ndarray,
    spacing: Sequence[float],
    path: str | os.PathLike,
    *,
    is_aligned: bool = False,
) -> Image.Image:
    """Write the figure of `draw_overview` to the PNG file `path`, and return it."""
    figure = draw_overview(fixed, moving, warped, forward, jacobian, spacing, is_aligned=is_aligned)
    # Four times as fast as Pillow's encoder. It is imported here because `mmreg demo` runs without it.
    from imagecodecs import PNG, png_encode

    Path(path).write_bytes(png_encode(np.asarray(figure), level=1, filter=PNG.FILTER.UP))
    return figure


def draw_overview(
    fixed: np.ndarray,
    moving: np.ndarray,
    warped: np.ndarray,
    forward: np.ndarray,
    jacobian: np.ndarray,
    spacing: Sequence[float],
    *,
    is_aligned: bool = False,
) -> Image.Image:
    """Return a figure of the images, their differences, the deformed grid and the Jacobian.

    Of a volume, it shows the slice that the registration changed most. Non-finite voxels are yellow.

    Args:
        fixed: The fixed image, 2D or 3D.
        moving: The moving image on the fixed grid.
        warped: The warped moving image.
        forward: The displacement `(D, *grid)`, in voxels.
        jacobian: Its Jacobian determinant.
        spacing: The voxel size along each axis, in millimetres.
        is_aligned: Whether `moving` has been aligned globally, and `forward` is only what followed that.

    Raises:
        InputError: The arguments do not describe one 2D or 3D grid.
    """
    shapes = [fixed.shape, moving.shape, warped.shape, forward.shape[1:], jacobian.shape]
    if len(set(shapes)) > 1 or fixed.ndim not in (2, 3) or {len(forward), len(spacing)} != {fixed.ndim}:
        raise InputError(
            f"expected one 2D or 3D grid, not the shapes {shapes} with a field of {len(forward)} components "
            f"and the spacing {tuple(spacing)}"
        )
    fixed = _apply_window(fixed, *_compute_window(fixed))
    moving_window = _compute_window(moving)
    moving = _apply_window(moving, *moving_window)
    warped = _apply_window(warped, *moving_window)
    fixed_title = "Fixed"
    if fixed.ndim == 3:
        axis, index = _select_max_change_slice(warped - moving, spacing)
        fixed_title = f"Fixed, slice {index}"
        fixed, moving, warped, jacobian = (x.take(index, axis) for x in (fixed, moving, warped, jacobian))
        forward = forward.take(index, axis + 1)[get_plane_axes(axis)]
        spacing = [spacing[plane_axis] for plane_axis in get_plane_axes(axis)]

    extent = np.multiply(fixed.shape, spacing)
    top_row = [
        Panel(fixed_title, fixed),
        Panel("Moving, aligned globally" if is_aligned else "Moving", moving),
        Panel("Warped", warped),
        Panel("Deformed grid, over moving", moving / 1.5, lines=_make_grid_lines(forward, extent)),
    ]
    bottom_row = [
        _make_difference_panel("Difference before", moving - fixed),
        _make_difference_panel("Difference after", warped - fixed),
        _make_jacobian_panel(jacobian),
        _make_displacement_panel(forward, spacing),
    ]
    return draw_panels([top_row, bottom_row], extent)


def _compute_window(image: np.ndarray) -> tuple[float, float]:
    """Return the intensities to draw black and white: percentiles of the finite voxels of `image`."""
    values = image[np.isfinite(image)].astype(np.float64)
    low, high = np.percentile(values, [0.5, 99.5], overwrite_input=True) if values.size else (0.0, 1.0)
    return low, high


def _apply_window(image: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return `image` with [`low`, `high`] mapped to [0, 1] and clipped, and NaN where it is not finite."""
    normalized = np.clip((image - low) / (high - low or 1.0), 0, 1)
    return np.where(np.isfinite(image), normalized, np.nan)


def _select_max_change_slice(change: np.ndarray, spacing: Sequence[float]) -> tuple[int, int]:
    """Return the slice axis, and the index with the largest squared `change`; on a tie, the most central."""
    axis = find_stack_axis(Grid(change.shape, tuple(spacing)), slices=True) or 0
    squared_sums = np.nansum(np.moveaxis(change, axis, 0) ** 2, axis=(1, 2))
    center = len(squared_sums) // 2
    return axis, max(range(len(squared_sums)), key=lambda index: (squared_sums[index], -abs(index - center)))


def _make_difference_panel(title: str, difference: np.ndarray) -> Panel:
    return Panel(title, difference, PURPLE_ORANGE, (-1, 1), {-1: "darker", 0: "as fixed", 1: "brighter"})


def _make_jacobian_panel(jacobian: np.ndarray) -> Panel:
    tick_labels: dict[float, str] = {-2: "1/4", -1: "1/2", 0: "1", 1: "2", 2: "4"}
    return Panel("Jacobian determinant", np.log2(jacobian.clip(min=1e-3)), BLUE_RED, (-2, 2), tick_labels)


def _make_displacement_panel(forward: np.ndarray, spacing: Sequence[float]) -> Panel:
    lengths_mm = np.hypot(forward[0] * spacing[0], forward[1] * spacing[1])
    max_length_mm = max(1, np.ceil(lengths_mm[np.isfinite(lengths_mm)].max(initial=0)))
    tick_labels = {0: "0", max_length_mm: f"{max_length_mm:g} mm"}
    return Panel("Displacement in plane", lengths_mm, MAGMA, (0, max_length_mm), tick_labels)


def _make_grid_lines(forward: np.ndarray, extent: np.ndarray) -> list[np.ndarray]:
    """Return a square grid of the fixed image, of `extent` millimetres, as mapped into the moving image."""
    shape = forward.shape[1:]
    points = np.moveaxis((np.indices(shape, np.float32) + forward)[::-1], 0, -1)  # (y, x, 2), as (x, y)
    cell_size = extent.max() / GRID_CELL_COUNT
    row_stride, column_stride = np.maximum(1, np.round(cell_size / extent * shape)).astype(int)
    rows, columns = (np.linspace(0, n - 1, min(n, MAX_LINE_POINT_COUNT)).round().astype(int) for n in shape)
    return [*points[::row_stride, columns], *points.swapaxes(0, 1)[::column_stride, rows]]
