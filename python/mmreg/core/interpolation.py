"""Interpolates values at arbitrary points, and maps points between grids.

Points are `(D, ...)` voxel coordinates. Unlike `mmkernels.warp`, these functions take a grid of any size,
a single slice included, and sample it at points of any shape.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import mmkernels
from mmreg.core.device import has_fused_kernels
from mmreg.core.grid import VOXEL_TOLERANCE, Grid, compute_voxel_map


def make_grid_points(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the coordinates of every voxel, `(D, *shape)`."""
    axes = [torch.arange(n, dtype=torch.float32, device=device) for n in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def apply_voxel_map(matrix: np.ndarray | None, points: Tensor) -> Tensor:
    """Map `points` by a matrix from `compute_voxel_map`, in which None is the identity."""
    if matrix is None:
        return points
    affine = torch.as_tensor(matrix, device=points.device)
    mapped = affine[:, :-1] @ points.flatten(1).double() + affine[:, -1:]
    return mapped.to(points.dtype).reshape(len(matrix), *points.shape[1:])


def is_inside(points: Tensor, shape: tuple[int, ...], margin: float = 0.5 + VOXEL_TOLERANCE) -> Tensor:
    """Return which points lie at most `margin` beyond a grid's outer nodes; by default, within its voxels."""
    return ((points - _clamp_to_grid(points, shape)).abs() <= margin).all(0)


def map_grid_points(grid: Grid, other: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the voxels of `grid` as points of `other`, and which of them lie inside `other`."""
    points = apply_voxel_map(compute_voxel_map(grid, other), make_grid_points(grid.shape, device))
    return points, is_inside(points, other.shape)


def compute_sample_points(
    displacement: Tensor,
    map_points: Callable[[Tensor], Tensor],
    grid: Grid,
    destination: Grid,
    source: Grid,
    *,
    map_globally: Callable[[Tensor], Tensor] | None,
) -> tuple[Tensor, Tensor | None]:
    """Return where a transform sends the voxels of `destination`, as points of `source`.

    Args:
        displacement: The transform at the nodes of `grid`, `(D, *grid.shape)`.
        map_points: The same transform at any other points.
        grid: The grid in whose voxels the transform is expressed.
        destination: The grid of the warped image.
        source: The grid of the image that is sampled.
        map_globally: The part of the transform that is valid beyond `grid` too, or None if it has none.

    Returns:
        The points, and which of them have data, or None if all do. A voxel has data if it lies in `grid` and
            is sent into `source`. One that is sent beyond `grid` has data if the edge that it crossed has,
            since sampling repeats the edge. With `map_globally`, a voxel has data wherever either that part
            or the whole transform sends it into `source`.
    """
    has_data = None
    if compute_voxel_map(destination, grid) is None:
        start_points = make_grid_points(grid.shape, displacement.device)
        points = start_points + displacement
    else:
        start_points, has_data = map_grid_points(destination, grid, displacement.device)
        points = map_points(start_points)
    matrix = compute_voxel_map(grid, source)
    source_points = apply_voxel_map(matrix, points)
    if map_globally is not None:
        global_points = apply_voxel_map(matrix, map_globally(start_points))
        return source_points, is_inside(source_points, source.shape) | is_inside(global_points, source.shape)
    if matrix is None:
        return points, has_data
    is_in_source = is_inside(apply_voxel_map(matrix, _clamp_to_grid(points, grid.shape)), source.shape)
    return source_points, is_in_source if has_data is None else has_data & is_in_source


def interpolate_linear(values: Tensor, points: Tensor) -> Tensor:
    """Interpolate `values`, `(*grid)` or `(C, *grid)`, bi- or trilinearly. The edge is repeated."""
    dimension = len(points)
    first_corners, offsets, fractions = _locate_cells(points, values.shape[-dimension:])
    flat_values = values.flatten(-dimension)

    def interpolate_from_axis(axis: int, indices: Tensor) -> Tensor:
        if axis == dimension:
            return flat_values.index_select(-1, indices)
        low = interpolate_from_axis(axis + 1, indices)
        high = interpolate_from_axis(axis + 1, indices + offsets[axis])
        return torch.lerp(low, high, fractions[axis].to(values.dtype))

    return interpolate_from_axis(0, first_corners).unflatten(-1, points.shape[1:])


def interpolate_cubic(values: Tensor, points: Tensor) -> Tensor:
    """Interpolate `values`, `(*grid)` or `(C, *grid)`, by Keys' cubic convolution. The edge is repeated."""
    dimension = len(points)
    shape = values.shape[-dimension:]
    flat_values = values.flatten(-dimension)
    coordinates = _clamp_to_grid(points.flatten(1), shape)
    nodes = coordinates.nan_to_num().int()
    fractions = (coordinates - nodes).to(values.dtype)

    def interpolate_from_axis(axis: int, indices: Tensor) -> Tensor:
        if axis == dimension:
            return flat_values.index_select(-1, indices)
        t = fractions[axis]
        # On a node every sample is that node, so a NaN neighbour is not read.
        neighbors = ((nodes[axis] + k * (t > 0).int()).clamp(0, shape[axis] - 1) for k in (-1, 0, 1, 2))
        a, b, c, d = (interpolate_from_axis(axis + 1, indices * shape[axis] + node) for node in neighbors)
        return b + t / 2 * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a)))

    return interpolate_from_axis(0, nodes.new_zeros(())).unflatten(-1, points.shape[1:])


def warp_on_grid(values: Tensor, displacement: Tensor) -> Tensor:
    """Interpolate `values` linearly at the displaced nodes of their grid, in a fused kernel if possible."""
    shape = displacement.shape[1:]
    if min(shape) < 3 or not has_fused_kernels(displacement.device):
        return interpolate_linear(values, make_grid_points(shape, displacement.device) + displacement)
    return mmkernels.warp(values.reshape(1, -1, *shape), displacement[None]).view(values.shape)


def interpolate_labels(labels: Tensor, points: Tensor) -> Tensor:
    """Return the label whose linearly interpolated mask is largest at each point; on a tie, the lowest.

    Only the labels at the corners of a point's cell are compared, so the cost does not grow with their count.
    """
    values = labels.nan_to_num() if labels.is_floating_point() else labels.long()
    first_corners, offsets, fractions = _locate_cells(points, labels.shape)
    result = values.flatten().index_select(0, first_corners)
    mixed_indices = _mark_mixed_cells(values).flatten().index_select(0, first_corners).nonzero()[:, 0]

    # These are (corners, points), and each axis doubles the corners.
    corner_indices = first_corners[None, mixed_indices]
    corner_weights = fractions.new_ones(1, len(mixed_indices))
    for offset, fraction in zip(offsets[:, mixed_indices], fractions[:, mixed_indices], strict=True):
        corner_indices = torch.cat([corner_indices, corner_indices + offset])
        corner_weights = torch.cat([corner_weights * (1 - fraction), corner_weights * fraction])
    corner_labels = values.flatten()[corner_indices]
    mask_values = torch.stack([(corner_weights * (corner_labels == label)).sum(0) for label in corner_labels])
    is_largest = mask_values == mask_values.amax(0)
    result[mixed_indices] = corner_labels.where(is_largest, corner_labels.amax(0)).amin(0)
    return result.to(labels.dtype).reshape(points.shape[1:])


def _clamp_to_grid(points: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.stack([coordinates.clamp(0, n - 1) for coordinates, n in zip(points, shape, strict=True)])


def _locate_cells(points: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Return each point's first corner as a flat index, `(N,)`, and its offsets and fractions, `(D, N)`.

    An offset leads to the next corner along an axis. It is 0 on a node, so a NaN neighbour is not read there.
    """
    axis_strides = [[math.prod(shape[axis + 1 :])] for axis in range(len(shape))]
    strides = torch.tensor(axis_strides, dtype=torch.int32, device=points.device)
    points = _clamp_to_grid(points.flatten(1), shape)
    corners = points.nan_to_num().int()
    fractions = points - corners
    return (corners * strides).sum(0, dtype=torch.int32), (fractions > 0) * strides, fractions


def _mark_mixed_cells(labels: Tensor) -> Tensor:
    """Return whether the cell that starts at each node has more than one label at its corners."""
    is_mixed = torch.zeros_like(labels, dtype=torch.bool)
    for axis, n in enumerate(labels.shape):
        differs = labels.narrow(axis, 0, n - 1) != labels.narrow(axis, 1, n - 1)
        is_mixed.narrow(axis, 0, n - 1).logical_or_(differs | is_mixed.narrow(axis, 1, n - 1))
    return is_mixed
