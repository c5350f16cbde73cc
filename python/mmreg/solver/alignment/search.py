"""An exhaustive search for starting points: every shift, by FFT, under each of a few dozen rotations.

It compares the directions of the images' gradients without their sign, so the contrasts may differ.
Maps are between unit cubes, as in `gauss_newton`.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from mmreg.core.interpolation import make_grid_points

PLANAR_ANGLE_COUNT = 30  # of a whole turn
OBLIQUE_ANGLE = math.radians(25)  # in 3D, about every combination of the axes
LARGE_ANGLES = tuple(map(math.radians, (-135, -90, -55, 55, 90, 135, 180)))  # in 3D, about each axis
EDGE_THRESHOLD = 0.03  # a smaller difference between voxels has less weight
CANVAS_RATIOS = 1.5, 3.0  # the range of the size of the searched region, relative to the fixed image
MAX_CHUNK_VOXELS = 2**14  # of one pair's rotated images


@lru_cache(maxsize=16)
def get_rotations(dimension: int, stack_axis: int | None, device: torch.device) -> Tensor:
    """Return the rotations to try, `(R, D + 1, D + 1)` with the identity first. None moves `stack_axis`."""
    planes = list(itertools.combinations([axis for axis in range(dimension) if axis != stack_axis], 2))
    angles: list[tuple[float, ...]]
    if len(planes) == 1:
        angles = [(2 * math.pi * index / PLANAR_ANGLE_COUNT,) for index in range(PLANAR_ANGLE_COUNT)]
    else:
        angles = list(itertools.product((0, -OBLIQUE_ANGLE, OBLIQUE_ANGLE), repeat=3))
        angles += [tuple(angle * (j == k) for j in range(3)) for k in range(3) for angle in LARGE_ANGLES]
    upper = torch.zeros(len(angles), dimension + 1, dimension + 1, dtype=torch.float64, device="cpu")
    rows, columns = zip(*planes, strict=True)
    upper[:, rows, columns] = upper.new_tensor(angles)
    return torch.linalg.matrix_exp(upper - upper.mT).to(device)


def plan_canvas(fixed_shape: Sequence[int], moving_extents: Sequence[float]) -> tuple[int, ...]:
    """Return the `canvas_shape` for a moving image that is `moving_extents` times the fixed one's size."""
    low, high = CANVAS_RATIOS
    sizes = (n * min(max(extent, low), high) for n, extent in zip(fixed_shape, moving_extents, strict=True))
    return tuple(4 * math.ceil(size / 4) for size in sizes)


def search_shifts(
    fixed: Tensor, moving: Tensor, maps: Tensor, canvas_shape: tuple[int, ...], stack_axis: int | None
) -> tuple[Tensor, Tensor]:
    """Return each of `maps` after its best shift by whole voxels, and the scores `(B, R)`.

    Args:
        fixed: `(B, 1, *grid)`, with NaN where it has no data.
        moving: Likewise, on any grid.
        maps: `(B, R, D + 1, D + 1)`.
        canvas_shape: The grid of the cyclic correlation, which extends that of `fixed` on both sides.
        stack_axis: An axis without shifts, or None.
    """
    dimension = len(canvas_shape)
    axes = tuple(range(-dimension, 0))
    margins = [(m - n) // 2 for m, n in zip(canvas_shape, fixed.shape[2:], strict=True)]
    cell_counts = maps.new_tensor(fixed.shape[2:]) - 1
    nodes = make_grid_points(canvas_shape, fixed.device).flatten(1).T
    points = F.pad((nodes - nodes.new_tensor(margins)) / cell_counts.float(), (0, 1), value=1).T.contiguous()
    # The shift that each entry of the correlation stands for, in the unit cube.
    sizes = nodes.new_tensor(canvas_shape)
    shifts = ((nodes - nodes.new_tensor(margins) + sizes // 2) % sizes - sizes // 2) / cell_counts
    is_allowed = (
        torch.ones_like(shifts[:, 0], dtype=torch.bool) if stack_axis is None else shifts[:, stack_axis] == 0
    )
    fixed_spectrum = torch.fft.rfftn(_compute_orientations(fixed), canvas_shape, axes).conj()

    def find_peaks(chunk: Tensor) -> tuple[Tensor, Tensor]:
        positions = (2 * chunk[:, :, :-1].flip(2).float() @ points).sub_(1)  # (B, R, D, nodes), with x first
        grid = positions.mT.reshape(len(chunk), -1, *canvas_shape[1:], dimension)
        values = F.grid_sample(moving, grid, padding_mode="border", align_corners=True)
        values.masked_fill_(positions.abs_().amax(2).view_as(values) > 1.001, torch.nan)
        orientations = _compute_orientations(values.view(*chunk.shape[:2], *canvas_shape))
        spectrum = (torch.fft.rfftn(orientations, canvas_shape, axes) * fixed_spectrum).sum(0)
        correlation = torch.fft.irfftn(spectrum, canvas_shape, axes).flatten(2)
        return correlation.where(is_allowed, -torch.inf).max(2)

    peaks = map(find_peaks, maps.split(max(MAX_CHUNK_VOXELS // len(nodes), 1), 1))
    scores, indices = (torch.cat(column, 1) for column in zip(*peaks, strict=True))
    shifted = maps.clone()
    shifted[..., -1:] += maps[..., :-1] @ shifts[indices][..., None]
    return shifted, scores


def _compute_orientations(images: Tensor) -> Tensor:
    """Return `(K, B, C, *cells)`: the traceless part of n nᵀ for the normalised gradient n of each cell.

    The dot product of two of them grows with the squared cosine between the gradients, and is 0 on average.
    """
    dimension = images.ndim - 2
    components = []
    for axis in range(2, images.ndim):
        difference = images.diff(dim=axis)
        for other in set(range(2, images.ndim)) - {axis}:
            size = difference.shape[other] - 1
            difference = difference.narrow(other, 0, size).lerp(difference.narrow(other, 1, size), 0.5)
        components.append(difference)
    gradient = torch.stack(components).nan_to_num_(0)
    squares = gradient.square()
    # The diagonal, in an orthonormal basis of the traceless ones.
    diagonal = [(squares[:k].sum(0) - k * squares[k]) / math.sqrt(k * (k + 1)) for k in range(1, dimension)]
    mixed = [math.sqrt(2) * x * y for x, y in itertools.combinations(gradient, 2)]
    return torch.stack([*diagonal, *mixed]).div_(squares.sum(0) + EDGE_THRESHOLD**2)
