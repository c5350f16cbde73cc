"""Runs the global stage on pairs that have been read, and resamples their moving images for the next stage.

It precedes the solver's pipeline, because it needs each moving image on its own grid.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import batched, groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmkernels.lowlevel import lock_device, skip_dispatcher
from mmreg.config.settings import Alignment, TransformType
from mmreg.core.affine import make_homogeneous
from mmreg.core.device import convert_out_of_memory
from mmreg.core.grid import VOXEL_TOLERANCE, Grid, compute_voxel_map
from mmreg.core.interpolation import make_grid_points, warp_on_grid
from mmreg.core.slices import find_stack_axis
from mmreg.core.transforms import AffineTransform
from mmreg.io.sources import TensorImage
from mmreg.registration.inputs import Pair, prefix_pair_errors
from mmreg.solver.alignment.fit import TRANSFORM_TYPES, AlignmentProblem, fit_alignment, may_be_misaligned
from mmreg.solver.alignment.pyramid import ImageBatch, LevelShapes, Shape, plan_levels
from mmreg.solver.alignment.search import plan_canvas

MIN_PADDING_FRACTION = 0.005  # of the moving image
MIN_PADDING_RATIO = 4.0  # of that fraction to the fixed image's with the same value
MAX_BATCH_VOXELS = 2**23
MAX_BATCH_SIZE = 256  # the search's memory depends on the number of pairs, not on their size


class PairAlignment(NamedTuple):
    """The outcome of the global stage for a pair that it moved, or that has an initial transform.

    Attributes:
        transform_type: What was fitted.
        affine: In voxels of the fixed grid, with a batch size of 1. It includes that of an initial transform.
        aligned_moving: The moving image on the fixed grid, under `affine` and any initial deformation.
    """

    transform_type: TransformType
    affine: AffineTransform
    aligned_moving: Tensor


class _Plan(NamedTuple):
    """What the pairs of one `AlignmentProblem` share."""

    fixed_shape: Shape
    moving_shape: Shape
    levels: tuple[LevelShapes, ...]
    stack_axis: int | None
    canvas_shape: Shape | None


class _Geometry(NamedTuple):
    """A pair's plan, and the homogeneous matrices of its coordinates."""

    plan: _Plan
    frame: np.ndarray  # as in `AlignmentProblem`
    from_fixed_cube: np.ndarray  # from the fixed unit cube to voxels of the fixed grid
    to_moving_cube: np.ndarray  # from those voxels to the moving unit cube, by the headers


def align_pairs(
    pairs: Sequence[Pair], alignment: Alignment | None, slices: bool, device: torch.device
) -> dict[int, PairAlignment]:
    """Return the alignments by index, without the pairs that stay as their headers place them.

    The result of a pair does not depend on the others.

    Raises:
        InputError: The images of a pair do not overlap, and nothing may move them.
    """
    assert alignment is not None
    if alignment == "none":
        _check_overlaps(pairs)
    geometries = dict(_find_geometries(pairs, slices, needs_initial=alignment == "none"))
    batches = list(_group_pairs(geometries))
    results: dict[int, PairAlignment] = {}
    with (
        lock_device(device),
        skip_dispatcher(),
        torch.autocast(device.type, enabled=False),
        convert_out_of_memory("the global alignment", device, "free some of its memory, or use --device cpu"),
    ):

        def make_problem(indices: Sequence[int]) -> AlignmentProblem:
            return _make_problem([pairs[i] for i in indices], [geometries[i] for i in indices], device)

        if alignment == "auto" and batches:
            with torch.inference_mode():
                flags = iter(torch.cat([may_be_misaligned(make_problem(x)) for x in batches]).tolist())
            batches = [[i for i in batch if next(flags) or pairs[i].initial is not None] for batch in batches]
        for indices in filter(None, batches):
            with torch.inference_mode():
                maps, type_indices = fit_alignment(make_problem(indices), alignment)
            outcomes = zip(indices, maps.numpy(force=True), type_indices.tolist(), strict=True)
            for index, unit_map, type_index in outcomes:
                if type_index or pairs[index].initial is not None:
                    affine = _convert_to_affine(unit_map, pairs[index], geometries[index])
                    aligned = _resample_moving(pairs[index], unit_map, geometries[index], device)
                    results[index] = PairAlignment(TRANSFORM_TYPES[type_index], affine, aligned)
    return results


def _check_overlaps(pairs: Sequence[Pair]) -> None:
    for index, pair in enumerate(pairs):
        if pair.initial is None and pair.moving.grid is not pair.fixed.grid:
            with prefix_pair_errors(index, len(pairs)):
                pair.check_overlap()


def _get_moving(pair: Pair) -> TensorImage:
    """Return the moving image on its own grid, unless only one of the grids is a volume of one slice."""
    if len(pair.moving.grid.shape) == len(pair.fixed.grid.shape):
        return pair.moving
    return TensorImage(pair.moving_on_fixed_grid, pair.fixed.grid)


def _find_geometries(
    pairs: Sequence[Pair], slices: bool, *, needs_initial: bool
) -> Iterator[tuple[int, _Geometry]]:
    """Yield the index and the geometry of each pair, or of each that has an initial transform."""
    by_identity: dict[
        tuple[int, int, bool], _Geometry
    ] = {}  # hashing two grids would take longer than the rest
    for index, pair in enumerate(pairs):
        key = id(pair.fixed.grid), id(pair.moving.grid), pair.initial is None
        if pair.initial is not None or not needs_initial:
            if key not in by_identity:
                by_identity[key] = _get_geometry(
                    pair.fixed.grid, _get_moving(pair).grid, slices, pair.initial is None
                )
            yield index, by_identity[key]


@lru_cache(maxsize=1024)
def _get_geometry(fixed_grid: Grid, moving_grid: Grid, slices: bool, should_search: bool) -> _Geometry:
    dimension = len(fixed_grid.shape)
    # A single slice is repeated, so that every grid has cells.
    fixed_shape, moving_shape = (tuple(max(n, 2) for n in x.shape) for x in (fixed_grid, moving_grid))
    levels = plan_levels(fixed_shape, fixed_grid.spacing, moving_shape, moving_grid.spacing)
    stack_axis = find_stack_axis(fixed_grid, slices)
    from_fixed_cube, from_moving_cube = (
        np.diag([*np.subtract(x, 1.0), 1]) for x in (fixed_shape, moving_shape)
    )
    voxel_map = compute_voxel_map(fixed_grid, moving_grid)
    header_map = np.eye(dimension + 1) if voxel_map is None else make_homogeneous(voxel_map)
    to_moving_cube = np.linalg.solve(from_moving_cube, header_map)

    edges = fixed_grid.get_world_axes()[0] @ from_fixed_cube[:-1, :-1]
    # An orthonormal frame along the grid's edges. The stack axis comes last, so the others span its slices.
    order = sorted(range(dimension), key=lambda axis: axis == stack_axis)
    linear = np.empty((dimension, dimension))
    linear[np.ix_(order, order)] = np.linalg.cholesky(edges[:, order].T @ edges[:, order]).T
    linear /= np.linalg.norm(edges) / 2
    frame = make_homogeneous(np.column_stack([linear, -linear.sum(1) / 2]))

    moving_extents = np.abs(np.linalg.inv(to_moving_cube @ from_fixed_cube)[:-1, :-1]).max(1)
    canvas_shape = plan_canvas(levels[0].fixed, moving_extents.tolist()) if should_search else None
    plan = _Plan(fixed_shape, moving_shape, levels, stack_axis, canvas_shape)
    return _Geometry(plan, frame, from_fixed_cube, to_moving_cube)


def _group_pairs(geometries: dict[int, _Geometry]) -> Iterator[Sequence[int]]:
    """Yield the indices of each batch."""
    indices_by_plan: defaultdict[_Plan, list[int]] = defaultdict(list)
    for plan, run in groupby(geometries, lambda index: geometries[index].plan):
        indices_by_plan[plan].extend(run)
    for plan, indices in indices_by_plan.items():
        voxel_count = max(math.prod(plan.fixed_shape), math.prod(plan.moving_shape))
        yield from batched(indices, min(max(MAX_BATCH_VOXELS // voxel_count, 1), MAX_BATCH_SIZE))


def _make_problem(
    pairs: Sequence[Pair], geometries: Sequence[_Geometry], device: torch.device
) -> AlignmentProblem:
    plan = geometries[0].plan
    has_missing_voxels = any(
        pair.non_finite_voxels or pair.mask is not None or pair.fixed.data.ndim != pair.moving.data.ndim
        for pair in pairs
    )

    def stack_images(images: list[Tensor], shape: Shape) -> ImageBatch:
        if len({x.device for x in images}) > 1 or min(shape) == 2:  # an axis of one voxel was repeated
            images = [x.to(device).expand(shape) for x in images]
        return ImageBatch(torch.stack(images).to(device)[:, None].expand(-1, 1, *shape), has_missing_voxels)

    # A stacked batch is one run of one geometry.
    runs = [list(run) for _, run in groupby(geometries, id)]
    columns = zip(*(run[0][1:] for run in runs), strict=True)
    frames, from_fixed_cube, to_moving_cube = (np.repeat(x, list(map(len, runs)), 0) for x in columns)
    for index, pair in enumerate(pairs):
        if pair.initial is not None:
            to_moving_cube[index] @= pair.initial.matrix
    return AlignmentProblem(
        fixed=stack_images(list(map(_prepare_fixed, pairs)), plan.fixed_shape),
        moving=stack_images([_get_moving(pair).data for pair in pairs], plan.moving_shape),
        levels=plan.levels,
        frames=torch.from_numpy(frames).to(device),
        initial_maps=torch.from_numpy(to_moving_cube @ from_fixed_cube).to(device),
        stack_axis=plan.stack_axis,
        canvas_shape=plan.canvas_shape,
    )


def _prepare_fixed(pair: Pair) -> Tensor:
    """Return the image that the affine map takes to the moving one, with NaN outside the mask."""
    fixed = pair.fixed.data
    if pair.mask is not None:
        fixed = fixed.where(pair.mask.to(fixed.device), torch.nan)
    if pair.initial is None or pair.initial.deformation is None:
        return fixed
    return warp_on_grid(fixed, pair.initial.deformation.inverse[0])


def _convert_to_affine(unit_map: np.ndarray, pair: Pair, geometry: _Geometry) -> AffineTransform:
    matrix = np.linalg.solve(geometry.to_moving_cube, unit_map) @ np.linalg.inv(geometry.from_fixed_cube)
    return AffineTransform(torch.from_numpy(matrix)[None].to(pair.fixed.data.device), pair.fixed.grid.shape)


def _resample_moving(pair: Pair, unit_map: np.ndarray, geometry: _Geometry, device: torch.device) -> Tensor:
    """Return the moving image on the fixed grid, with NaN where it has no data."""
    moving = _remove_padding(_get_moving(pair).data.to(device), pair.fixed.data.to(device))
    points = make_grid_points(pair.fixed.grid.shape, device)
    if pair.initial is not None and pair.initial.deformation is not None:
        points += pair.initial.deformation.forward[0].to(device)
    cell_counts = np.subtract(geometry.plan.moving_shape, 1)
    # The coordinates of `grid_sample` without `align_corners` span the voxels from −1 to 1, with x first.
    to_voxels = cell_counts[:, None] * (unit_map @ np.linalg.inv(geometry.from_fixed_cube))[:-1]
    to_voxels[:, -1] += 0.5 - np.divide(moving.shape, 2)
    matrix = torch.from_numpy(2 * to_voxels / np.c_[list(moving.shape)]).flip(0).to(device)
    positions = torch.addmm(matrix[:, -1], points.flatten(1).T.double(), matrix[:, :-1].T).float()
    positions = positions.view(1, *pair.fixed.grid.shape, -1)
    values = F.grid_sample(moving[None, None], positions, padding_mode="border", align_corners=False)[0, 0]
    is_outside = positions[0].abs().amax(-1) > 1 + VOXEL_TOLERANCE / max(moving.shape)
    return values.masked_fill_(is_outside, torch.nan).to(pair.fixed.data.device)


def _remove_padding(moving: Tensor, fixed: Tensor) -> Tensor:
    """Return `moving` with NaN for the fill of an earlier resampling, which `fixed` does not have.

    The normalisation recognises such padding, but not once it has been interpolated with its neighbours.
    """
    value = moving[tuple(slice(None, None, max(n - 1, 1)) for n in moving.shape)].min()  # of the corners
    is_padding = moving == value
    threshold = MIN_PADDING_FRACTION + MIN_PADDING_RATIO * (fixed == value).float().mean()
    return moving.masked_fill(is_padding & (is_padding.float().mean() > threshold), torch.nan)
