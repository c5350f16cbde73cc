"""Fits an affine map on one level, by Gauss-Newton steps on the correlation in small blocks.

The squared correlation ρ² ignores shading and the sign of the contrast. A block's mismatch is
log((1 − κρ²) / (1 − κ)), so that blocks which match closely outweigh those which deform or have no match.

A map here is `(B, D + 1, D + 1)` in float64, between the unit cubes that the two grids span.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.lowlevel import match_blocks
from mmreg.config.settings import TransformType
from mmreg.core.arrays import (
    Array,
    get_namespace,
    invert_matrices,
    may_be_true,
    view_as_array,
    view_as_tensor,
)

BLOCK_SIZE = 4  # cells along each axis
MIN_BLOCK_STRIDE = 2  # cells
MAX_BLOCK_COUNTS = {2: 1024, 3: 2048}  # by dimension; a dozen parameters need no more of a fine level
MAX_SQUARED_CORRELATION = 0.95  # κ
DAMPING = 1e-3  # of the mean curvature, so that a parameter which the images do not determine stays put
MAX_STEP_NORM = 0.25  # in radii of the image and in radians, so that no step can mirror it
MIN_WEIGHT_SUM = 1e-6


class Match(NamedTuple):
    """How well each pair of a batch matches under a map.

    Attributes:
        mismatch: `(B,)`: the weighted mean over the blocks. It is 0 for equal images, and `MAX_MISMATCH` for
            uncorrelated ones and for those that do not overlap.
        coverage: `(B,)`: the fraction of the blocks that have structure in both images.
    """

    mismatch: Tensor
    coverage: Tensor


MAX_MISMATCH = -math.log(1 - MAX_SQUARED_CORRELATION)


@dataclass(frozen=True, eq=False)
class BlockMatcher:
    """The images of a batch on one level, each `(B, 1, *grid)` as `match_blocks` takes them."""

    fixed: Tensor
    moving: Tensor
    converged_step: float  # voxels of the level, at its corners

    def select_pairs(self, indices: Tensor) -> "BlockMatcher":
        """Return the pairs at `indices` of the batch."""
        return BlockMatcher(self.fixed[indices], self.moving[indices], self.converged_step)

    def measure_match(self, maps: Tensor) -> Match:
        """Return the match under `maps`."""
        return _summarize_blocks(self._match_blocks(view_as_array(maps)))

    def predict_gain(self, maps: Tensor, generators: Tensor) -> tuple[Match, Tensor]:
        """Return the match under `maps`, and `(B,)`: the fall in mismatch that one step predicts."""
        terms = self._match_blocks(view_as_array(maps))
        step, gradient = self._solve_step(terms, self._make_basis(generators))
        weight_sum = terms[:, 0].sum(1) + MIN_WEIGHT_SUM
        return _summarize_blocks(terms), view_as_tensor((step * gradient).sum((1, 2)) / weight_sum)

    def refine_maps(self, maps: Tensor, generators: Tensor, max_iteration_count: int) -> Tensor:
        """Return `maps` after steps in the span of `generators`, `(B, P, D + 1, D + 1)`.

        A step is found as a motion of the fixed image, whose derivatives do not change, and then inverted.
        Each pair stops after its first step under `converged_step`.
        """
        basis = self._make_basis(generators)
        half_generators = view_as_array(generators).reshape(*generators.shape[:2], -1) / 2
        matrices = view_as_array(maps)
        identity = get_namespace(matrices).eye(maps.shape[1], dtype=matrices.dtype, device=matrices.device)
        converged_norm = self.converged_step / (math.hypot(*self.fixed.shape[2:]) / 2)
        is_active = True
        for _ in range(max_iteration_count):
            step, _ = self._solve_step(self._match_blocks(matrices), basis)
            norm = (step.mT @ step) ** 0.5
            step *= is_active * (MAX_STEP_NORM / norm.clip(MAX_STEP_NORM, None))
            half_step = (step.mT @ half_generators).reshape(matrices.shape)
            # Cayley's approximation of the exponential, under which a rigid map stays exactly rigid.
            matrices = matrices @ invert_matrices(identity + half_step) @ (identity - half_step)
            is_active = is_active & (norm > converged_norm)
            if not may_be_true(is_active):
                break
        return view_as_tensor(matrices)

    @cached_property
    def _layout(self) -> "_Layout":
        return _get_layout(self.fixed.shape[2:], self.moving.shape[2:], self.fixed.device)

    def _make_basis(self, generators: Tensor) -> Array:
        """Return `(B, P, D (D + 1))`: the generators as motions in voxels of the fixed grid."""
        return (view_as_array(generators)[:, :, :-1] * self._layout.cell_counts).reshape(
            *generators.shape[:2], -1
        )

    def _match_blocks(self, maps: Array) -> Array:
        xp = get_namespace(maps)
        matrices = view_as_tensor(
            xp.asarray(maps[:, :-1] * self._layout.map_factors, dtype=xp.float32, device=maps.device)
        )
        terms = match_blocks(self.fixed, self.moving, matrices, BLOCK_SIZE, self._layout.block_counts)
        return view_as_array(terms).reshape(*terms.shape[:2], -1)

    def _solve_step(self, terms: Array, basis: Array) -> tuple[Array, Array]:
        """Return the step along each generator and the gradient, both `(B, P, 1)`."""
        xp = get_namespace(terms)
        dimension = self.fixed.ndim - 2
        batch_size, parameter_count, entry_count = basis.shape
        weighted = terms[:, 2:] / (1 / MAX_SQUARED_CORRELATION - terms[:, 1:2])
        sums = xp.asarray(weighted, dtype=xp.float64, device=terms.device) @ self._layout.center_products
        # Both are with respect to the D × (D + 1) entries of a map, and then projected onto the generators.
        entry_gradient = sums[:, :dimension, -dimension - 1 :].reshape(batch_size, -1, 1)
        entry_hessian = sums[:, dimension:].reshape(-1, dimension, dimension, dimension + 1, dimension + 1)
        entry_hessian = entry_hessian.swapaxes(2, 3).reshape(batch_size, entry_count, -1)
        gradient = basis @ entry_gradient
        hessian = basis @ entry_hessian @ basis.mT
        diagonal = hessian.reshape(batch_size, -1)[:, :: parameter_count + 1]  # a view
        diagonal += DAMPING / parameter_count * abs(diagonal.sum(1))[:, None] + MIN_WEIGHT_SUM
        return invert_matrices(hessian) @ gradient, gradient


def make_generators(transform_type: TransformType, frames: Tensor, stack_axis: int | None) -> Tensor:
    """Return a basis of the small motions of `transform_type` in the fixed unit cube, `(B, P, D + 1, D + 1)`.

    Args:
        transform_type: Which motions are allowed.
        frames: `(B, D + 1, D + 1)`: from the unit cube to Euclidean coordinates about its centre.
        stack_axis: An axis that neither moves nor affects the others, or None.
    """
    generators = _get_euclidean_generators(transform_type, frames.shape[1] - 1, stack_axis, frames.device)
    matrices = view_as_array(frames)[:, None]
    return view_as_tensor(invert_matrices(matrices) @ view_as_array(generators) @ matrices)


@lru_cache(maxsize=32)
def _get_euclidean_generators(
    transform_type: TransformType, dimension: int, stack_axis: int | None, device: torch.device
) -> Tensor:
    axes = [axis for axis in range(dimension) if axis != stack_axis]
    units = torch.eye((dimension + 1) ** 2, dtype=torch.float64, device=device).view([dimension + 1] * 4)
    generators = [units[j, dimension] for j in axes]
    if transform_type == "rigid":
        generators += [units[j, k] - units[k, j] for j, k in itertools.combinations(axes, 2)]
    elif transform_type == "affine":
        generators += [units[j, k] for j in axes for k in axes]
    return torch.stack(generators)


def _summarize_blocks(terms: Array) -> Match:
    weights = terms[:, 0]
    information = (weights * get_namespace(terms).log1p(-MAX_SQUARED_CORRELATION * terms[:, 1])).sum(1)
    weight_sum = weights.sum(1)
    mismatch = MAX_MISMATCH + information / (weight_sum + MIN_WEIGHT_SUM)
    return Match(view_as_tensor(mismatch), view_as_tensor(weight_sum / weights.shape[1]))


class _Layout(NamedTuple):
    block_counts: tuple[int, ...]
    center_products: Array  # (N, (D + 1)²): x xᵀ for the centre x of each block in the unit cube, with a 1
    cell_counts: Array  # (D, 1), of the fixed grid
    map_factors: Array  # (D, D + 1): convert a map between unit cubes to one between voxels


@lru_cache(maxsize=256)
def _get_layout(fixed_shape: torch.Size, moving_shape: torch.Size, device: torch.device) -> _Layout:
    last_starts = [max(n - 1 - BLOCK_SIZE, 0) for n in fixed_shape]
    for stride in itertools.count(MIN_BLOCK_STRIDE):
        block_counts = tuple(math.ceil(last_start / stride) + 1 for last_start in last_starts)
        if math.prod(block_counts) <= MAX_BLOCK_COUNTS[len(fixed_shape)]:
            break
    centers = [
        (torch.arange(count, device=device) * last // max(count - 1, 1) + (n - 1 - last) / 2).double()
        / (n - 1)
        for n, last, count in zip(fixed_shape, last_starts, block_counts, strict=True)
    ]
    points = torch.nn.functional.pad(torch.cartesian_prod(*centers), (0, 1), value=1)
    fixed_cell_counts = points.new_tensor([*(n - 1 for n in fixed_shape), 1])
    moving_cell_counts = points.new_tensor([n - 1 for n in moving_shape])
    return _Layout(
        block_counts=block_counts,
        center_products=view_as_array((points[:, :, None] * points[:, None]).flatten(1)),
        cell_counts=view_as_array(fixed_cell_counts[:-1, None]),
        map_factors=view_as_array(moving_cell_counts[:, None] / fixed_cell_counts),
    )
