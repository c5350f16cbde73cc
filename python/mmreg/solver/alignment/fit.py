"""Decides whether a batch of pairs needs a global alignment, and fits it from coarse to fine.

The margins were set on training patients, on whom the unaligned pair should win, and on moved copies of them.
"""

import math
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor

from mmreg.config.settings import Alignment, TransformType
from mmreg.core.arrays import invert_matrices, may_be_true, view_as_array, view_as_tensor
from mmreg.solver.alignment.gauss_newton import BlockMatcher, Match, make_generators
from mmreg.solver.alignment.pyramid import ImageBatch, LevelShapes, Shape
from mmreg.solver.alignment.search import get_rotations, search_shifts

TRANSFORM_TYPES: tuple[TransformType, ...] = get_args(TransformType)

COARSE_ITERATION_COUNT = 7
FINE_ITERATION_COUNT = 5
COARSE_CONVERGED_STEP = 0.1  # see `BlockMatcher`; the next level corrects what is left
FINEST_CONVERGED_STEP = 0.03
CANDIDATE_COUNT = 4  # of the search's rotations, which are refined
SEARCH_MISMATCH = 1.6  # on the coarsest level; above it the start may be in the wrong basin
CHANCE_MISMATCH = 2.5  # of unrelated images on that level
MIN_CENTER_SHIFT = 1e-3  # of the moving image; a smaller one is a rounding error of the headers
MIN_EVIDENCE = 0.02  # so that among chance matches the largest overlap wins
MIN_SEARCH_GAIN = 1.2  # the factor by which the evidence for a distant map exceeds that for the nearest
MIN_PREDICTED_GAIN = 0.11  # of the mismatch on the coarsest level, for a fit to be tried
MIN_RIGID_GAIN = 0.04  # of the mismatch on the finest level
MIN_AFFINE_GAIN = 0.15  # likewise, beyond the rigid map's
CHANCE_GAIN = 2.0  # divided by the root of the number of voxels that overlap, it is added to those
NEGLIGIBLE_MISMATCH = 1e-3


@dataclass(frozen=True, eq=False, kw_only=True)
class AlignmentProblem:
    """Pairs with the same levels. A map is between the unit cubes that their two grids span.

    Attributes:
        fixed: The fixed images, with NaN outside any mask.
        moving: The moving images, on their own grid.
        levels: From coarse to fine.
        frames: `(B, D + 1, D + 1)`: from the fixed unit cube to Euclidean coordinates about its centre, in
            which its corners are at a distance of 1.
        initial_maps: `(B, D + 1, D + 1)`: as the headers or an initial transform place the images.
        stack_axis: The axis across slices that move only in their plane, or None.
        canvas_shape: The region of the coarsest level that the search covers, or None for no search.
    """

    fixed: ImageBatch
    moving: ImageBatch
    levels: tuple[LevelShapes, ...]
    frames: Tensor
    initial_maps: Tensor
    stack_axis: int | None
    canvas_shape: Shape | None

    def make_matchers(self, level_count: int | None = None) -> list[BlockMatcher]:
        """Return the images on each level, or on the coarsest `level_count`."""
        fixed_shapes, moving_shapes = zip(*self.levels[:level_count], strict=True)
        pyramids = self.fixed.compute_levels(fixed_shapes), self.moving.compute_levels(moving_shapes)
        steps = [COARSE_CONVERGED_STEP] * (len(self.levels) - 1) + [FINEST_CONVERGED_STEP]
        return list(map(BlockMatcher, *pyramids, steps))

    def make_generators(self, transform_type: TransformType) -> Tensor:
        """Return the small motions of `transform_type`, as `BlockMatcher` takes them."""
        return make_generators(transform_type, self.frames, self.stack_axis)


def may_be_misaligned(problem: AlignmentProblem) -> Tensor:
    """Return `(B,)`: whether the pair matches poorly on the coarsest level, or one step improves it there."""
    (matcher,) = problem.make_matchers(1)
    match, gain = matcher.predict_gain(problem.initial_maps, problem.make_generators("affine"))
    mismatch = view_as_array(match.mismatch)
    is_improvable = view_as_array(gain) > MIN_PREDICTED_GAIN * mismatch + NEGLIGIBLE_MISMATCH
    return view_as_tensor(is_improvable | (mismatch > SEARCH_MISMATCH))


def fit_alignment(problem: AlignmentProblem, alignment: Alignment) -> tuple[Tensor, Tensor]:
    """Return the map of each pair, and `(B,)`: the index of its type in `TRANSFORM_TYPES`.

    "auto" takes a rigid map, or beyond it an affine one, only if that lowers the mismatch by a margin.
    """
    best_maps = problem.initial_maps
    type_indices = torch.zeros(len(best_maps), dtype=torch.long, device=best_maps.device)
    if alignment == "none":
        return best_maps, type_indices
    matchers = problem.make_matchers()
    simplest_type: TransformType = "translation" if alignment == "translation" else "rigid"
    if problem.canvas_shape is not None:
        best_maps, is_centered = _center_unrelated_images(problem, matchers[0])
        type_indices.masked_fill_(is_centered, TRANSFORM_TYPES.index("translation"))
    start = _find_basin(replace(problem, initial_maps=best_maps), matchers[0], simplest_type)

    def refine_on_levels(transform_type: TransformType) -> Tensor:
        generators = problem.make_generators(transform_type)
        maps = start
        if transform_type != simplest_type:
            maps = matchers[0].refine_maps(maps, generators, COARSE_ITERATION_COUNT)
        for matcher in matchers[1:]:
            maps = matcher.refine_maps(maps, generators, FINE_ITERATION_COUNT)
        return maps

    if alignment != "auto":
        return refine_on_levels(alignment), type_indices.fill_(TRANSFORM_TYPES.index(alignment))
    best_mismatch = matchers[-1].measure_match(best_maps).mismatch
    margins: dict[TransformType, float] = {"rigid": MIN_RIGID_GAIN, "affine": MIN_AFFINE_GAIN}
    for transform_type, margin in margins.items():
        maps = refine_on_levels(transform_type)
        mismatch, coverage = matchers[-1].measure_match(maps)
        chance_gain = CHANCE_GAIN * (coverage * math.prod(problem.levels[-1].fixed)).rsqrt()
        is_better = mismatch < (1 - margin - chance_gain) * best_mismatch - NEGLIGIBLE_MISMATCH
        best_maps = torch.where(is_better[:, None, None], maps, best_maps)
        best_mismatch = torch.where(is_better, mismatch, best_mismatch)
        type_indices.masked_fill_(is_better, TRANSFORM_TYPES.index(transform_type))
    return best_maps, type_indices


def _center_unrelated_images(problem: AlignmentProblem, matcher: BlockMatcher) -> tuple[Tensor, Tensor]:
    """Return the initial maps, shifted from centre to centre if they match only by chance, and which are.

    The headers of two patients' scans share no frame of reference, but each is centred on its subject.
    """
    centered = _match_centers(problem.initial_maps)
    is_shifted = (centered - problem.initial_maps).flatten(1).abs().amax(1) > MIN_CENTER_SHIFT
    if not may_be_true(view_as_array(is_shifted)):
        return problem.initial_maps, is_shifted
    mismatch, _ = matcher.measure_match(problem.initial_maps)
    is_centered = is_shifted & (mismatch > CHANCE_MISMATCH)
    return torch.where(is_centered[:, None, None], centered, problem.initial_maps), is_centered


def _find_basin(problem: AlignmentProblem, matcher: BlockMatcher, transform_type: TransformType) -> Tensor:
    """Return the best maps on the coarsest level: those nearest to the initial ones, or those of a search."""
    generators = problem.make_generators(transform_type)
    maps = matcher.refine_maps(problem.initial_maps, generators, COARSE_ITERATION_COUNT)
    if problem.canvas_shape is None:
        return maps
    rotations = get_rotations(maps.shape[1] - 1, problem.stack_axis, maps.device)
    # Most distant pairs are only shifted, and a search without rotations takes a fraction of the time.
    subsets = [rotations[:1]] if transform_type == "translation" else [rotations[:1], rotations]
    match = matcher.measure_match(maps)
    indices = (match.mismatch > SEARCH_MISMATCH).nonzero()[:, 0]
    for subset in subsets:
        if not len(indices):
            break
        best, best_match = _search_maps(problem, matcher, generators, subset, indices)
        is_better = _compute_evidence(best_match) > MIN_SEARCH_GAIN * _compute_evidence(match)[indices]
        if subset is not subsets[-1]:
            is_better &= best_match.mismatch < SEARCH_MISMATCH
        maps = maps.index_copy(0, indices, torch.where(is_better[:, None, None], best, maps[indices]))
        indices = indices[~is_better]
    return maps


def _search_maps(
    problem: AlignmentProblem, matcher: BlockMatcher, generators: Tensor, rotations: Tensor, indices: Tensor
) -> tuple[Tensor, Match]:
    """Return the best map of each pair at `indices` that starts from one of `rotations`, and its match."""
    assert problem.canvas_shape is not None
    frames = problem.frames[indices, None]
    rotated = problem.initial_maps[indices, None] @ invert_matrices(frames) @ rotations @ frames
    subset = matcher.select_pairs(indices)
    starts, scores = search_shifts(
        subset.fixed, subset.moving, _match_centers(rotated), problem.canvas_shape, problem.stack_axis
    )
    count = min(CANDIDATE_COUNT, len(rotations))
    starts = starts.take_along_dim(scores.topk(count).indices[..., None, None], 1)
    repeated_indices = indices.repeat_interleave(count)
    repeated = matcher.select_pairs(repeated_indices)
    candidates = repeated.refine_maps(
        starts.flatten(0, 1), generators[repeated_indices], COARSE_ITERATION_COUNT
    )
    match = repeated.measure_match(candidates)
    best = _compute_evidence(match).view(-1, count).argmax(1)
    best += torch.arange(0, len(candidates), count, device=best.device)
    return candidates[best], Match(match.mismatch[best], match.coverage[best])


def _match_centers(maps: Tensor) -> Tensor:
    """Return `maps` with the translation that takes the centre of one unit cube to that of the other."""
    centered = maps.clone()
    centered[..., :-1, -1] = (1 - maps[..., :-1, :-1].sum(-1)) / 2
    return centered


def _compute_evidence(match: Match) -> Tensor:
    """Return the excess over a chance match, which a small overlap reaches more easily."""
    return (CHANCE_MISMATCH - match.mismatch).clamp(min=MIN_EVIDENCE) * match.coverage.sqrt()
