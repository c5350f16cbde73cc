"""Fits pairs that have been read, in groups that can share a batch."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from statistics import fmean
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from mmkernels.lowlevel import PerItem
from mmreg.config.registry import CUSTOM_LOSS
from mmreg.config.resolved import ThickSliceConfig
from mmreg.config.settings import Schedule, Settings, SolverKeywords, make_settings
from mmreg.core.device import choose_device
from mmreg.core.errors import InputError
from mmreg.core.guides import NO_GUIDES, Guides
from mmreg.core.lattice import Lattice
from mmreg.core.padding import concatenate_padded
from mmreg.core.similarity import measure_similarity
from mmreg.core.slices import drop_stack_axis, find_stack_axis, join_transforms, split_images
from mmreg.losses.autograd import LossFunction
from mmreg.losses.penalty import PenaltyFunction
from mmreg.registration.alignment import align_pairs
from mmreg.registration.composition import compose_results
from mmreg.registration.guided_alignment import align_guides, keep_volumes
from mmreg.registration.guides import resample_guides
from mmreg.registration.inputs import Pair
from mmreg.registration.loss_choice import choose_losses
from mmreg.registration.quality import assess_similarity
from mmreg.registration.result import Result
from mmreg.solver.batching import partition_geometries, should_mix_geometries
from mmreg.solver.fold_repair import Repair
from mmreg.solver.pipeline import PairFit, register_tensors
from mmreg.solver.resolve import RegistrationConfig, resolve_settings

Progress = Callable[[float], None]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Geometry:
    """The pairs of one shape and spacing. An item of a batch is a pair, or one of its slices."""

    indices: list[int]
    config: RegistrationConfig
    lattice: Lattice  # of an item
    stack_axis: int | None
    items_per_pair: int
    output_device: torch.device
    has_guides: bool

    @property
    def item_count(self) -> int:
        return len(self.indices) * self.items_per_pair


class _SharedFields(NamedTuple):
    """The fields of `Result` that are equal within a group."""

    thick_slices: ThickSliceConfig | None
    seconds: float
    device: str


def register_pairs(
    unread_pairs: Iterable[Pair],
    *,
    method: str | None = None,
    loss: str | LossFunction | None = None,
    penalty: PenaltyFunction | None = None,
    settings: Settings | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
    **options: Unpack[SolverKeywords],
) -> list[Result]:
    """As `register_batch`, for callers that read the pairs and report the flags themselves.

    `unread_pairs` is consumed after the other arguments are validated.
    """
    if penalty is not None and not callable(penalty):
        raise InputError(f"penalty must be a function of the displacement, not {penalty!r}")
    loss_function = loss if callable(loss) else None
    keywords: dict[str, Any] = dict(options)
    if method is not None:
        keywords["method"] = method
    if loss is not None:
        keywords["loss"] = loss if loss_function is None else CUSTOM_LOSS
    settings = make_settings(keywords, settings)
    compute_device = choose_device(device)
    pairs = list(unread_pairs)
    geometries = list(_find_geometries(pairs, settings, loss_function, penalty))
    if not geometries:
        return []
    start_time = time.perf_counter()
    alignments = align_pairs(pairs, geometries[0].config.settings.alignment, settings.slices, compute_device)
    alignments |= keep_volumes(pairs, alignments, settings, compute_device)
    alignment_seconds = (time.perf_counter() - start_time) / len(pairs)
    logger.debug("aligned %d of %d pair(s) globally", len(alignments), len(pairs))
    aligned_pairs = pairs.copy()
    for index, alignment in alignments.items():
        guides = align_guides(pairs[index], alignment)
        aligned_pairs[index] = replace(
            pairs[index], moving_on_fixed_grid=alignment.aligned_moving, guides=guides
        )
    results = _register_geometries(aligned_pairs, geometries, compute_device, progress, alignment_seconds)

    def register_again(pairs: Sequence[Pair], **overrides: Any) -> list[Result]:
        if not pairs:
            return []
        geometries = list(_find_geometries(pairs, replace(settings, **overrides), loss_function, penalty))
        return _register_geometries(pairs, geometries, compute_device, None, 0.0)

    return compose_results(choose_losses(results, register_again), pairs, alignments, register_again)


def _register_geometries(
    pairs: Sequence[Pair],
    geometries: Sequence[_Geometry],
    device: torch.device,
    progress: Progress | None,
    earlier_seconds: float,
) -> list[Result]:
    """Return the result of each pair after the global stage, which took `earlier_seconds` for each."""
    results: dict[int, Result] = {}
    for group in _group_geometries(geometries, device):
        indices = [index for geometry in group for index in geometry.indices]
        logger.debug("registering %d pair(s) of %d geometries on %s", len(indices), len(group), device)
        logger.debug("resolved %s", group[0].config.settings)
        group_progress = _scale_progress(progress, len(results) / len(pairs), len(indices) / len(pairs))
        results.update(
            zip(indices, _register_group(pairs, group, device, group_progress, earlier_seconds), strict=True)
        )
    return [results[index] for index in range(len(pairs))]


def _find_geometries(
    pairs: Sequence[Pair],
    settings: Settings,
    loss_function: LossFunction | None,
    penalty: PenaltyFunction | None,
) -> Iterator[_Geometry]:
    indices_by_geometry = defaultdict(list)
    for index, pair in enumerate(pairs):
        data, grid = pair.fixed
        guide_counts = pair.guides and pair.guides.count_channels()
        indices_by_geometry[grid.shape, grid.spacing, data.device, guide_counts].append(index)
    for (shape, voxel_size, device, guide_counts), indices in indices_by_geometry.items():
        stack_axis = find_stack_axis(pairs[indices[0]].fixed.grid, settings.slices)
        item_shape = drop_stack_axis(shape, stack_axis)
        spacing = drop_stack_axis(voxel_size, stack_axis)
        _, label_count, mask_count = guide_counts or (0, 0, 0)
        config = resolve_settings(
            replace(settings, slices=stack_axis is not None),
            dimension=len(item_shape),
            extent=max(n * h for n, h in zip(item_shape, spacing, strict=True)),
            spacing=spacing,
            has_labels=label_count > 0,
            is_incompressible=mask_count > 0,
            loss_function=loss_function,
            penalty=penalty,
        )
        lattice = config.make_lattice(item_shape, spacing)
        yield _Geometry(
            indices,
            config,
            lattice,
            stack_axis,
            1 if stack_axis is None else shape[stack_axis],
            device,
            guide_counts is not None,
        )


def _group_geometries(geometries: Sequence[_Geometry], device: torch.device) -> Iterator[list[_Geometry]]:
    """Yield the geometries that share batches, with those of one shape adjacent."""
    compatible: defaultdict[Hashable, list[_Geometry]] = defaultdict(list)
    for geometry in geometries:
        lattice = geometry.lattice
        can_mix = geometry.config.supports_mixed_geometry and not geometry.has_guides
        if can_mix and should_mix_geometries(lattice, device):
            compatible[
                geometry.config, len(lattice.shape), lattice.slice_axis, geometry.output_device
            ].append(geometry)
        else:
            yield [geometry]
    for members in compatible.values():
        for indices in partition_geometries([x.lattice for x in members], [x.item_count for x in members]):
            yield sorted(
                (members[index] for index in indices), key=lambda x: (x.lattice.shape, x.lattice.spacing)
            )


def _register_group(
    pairs: Sequence[Pair],
    group: Sequence[_Geometry],
    device: torch.device,
    progress: Progress | None,
    earlier_seconds: float,
) -> list[Result]:
    """Return the result of each pair of each geometry."""
    start_time = time.perf_counter()
    config = group[0].config
    lattice = group[0].lattice
    if len(group) > 1:
        geometry_indices = tuple(index for index, x in enumerate(group) for _ in range(x.item_count))
        lattice = Lattice.from_geometries(PerItem(tuple(x.lattice for x in group), geometry_indices))
    fixed, moving, mask = _stack_items(pairs, group, lattice.shape)
    fits = register_tensors(
        fixed,
        moving,
        lattice,
        config.make_stages(),
        mask=mask,
        guides=_stack_guides(pairs, group[0]),
        device=device,
        progress=progress,
        measure_match=partial(
            measure_similarity, is_cross_contrast=config.moving_mesh.loss.is_cross_contrast
        ),
    )

    seconds = (time.perf_counter() - start_time) / sum(len(geometry.indices) for geometry in group)
    repair_count = sum(fit.repair is not None for fit in fits)
    logger.debug("registered in %.3f s for each pair; %d fit(s) repaired", seconds, repair_count)
    shared = _SharedFields(
        thick_slices=None if lattice.slice_axis is None else config.moving_mesh.deformation.thick_slices,
        seconds=earlier_seconds + seconds,
        device=str(device),
    )
    remaining_fits = iter(fits)
    return [result for x in group for result in _make_results(pairs, remaining_fits, x, shared)]


def _stack_items(
    pairs: Sequence[Pair], group: Sequence[_Geometry], shape: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the fixed images, the moving images and any masks, each `(items, *shape)`."""
    device = group[0].output_device
    runs = [
        (stack_axis, [pairs[index] for geometry in run for index in geometry.indices])
        for (_, stack_axis), run in groupby(
            group, lambda x: (pairs[x.indices[0]].fixed.grid.shape, x.stack_axis)
        )
    ]

    def stack_images(list_images: Callable[[list[Pair]], list[Tensor]]) -> Tensor:
        batches = []
        for stack_axis, run in runs:
            batch = torch.stack([x if x.device == device else x.to(device) for x in list_images(run)])
            batches.append(batch if stack_axis is None else split_images(batch, stack_axis))
        return concatenate_padded(batches, shape)

    def list_masks(run: list[Pair]) -> list[Tensor]:
        full_mask = torch.ones_like(run[0].fixed.data, dtype=torch.bool)
        return [full_mask if pair.mask is None else pair.mask for pair in run]

    has_mask = any(pair.mask is not None for _, run in runs for pair in run)
    return (
        stack_images(lambda run: [pair.fixed.data for pair in run]),
        stack_images(lambda run: [pair.moving_on_fixed_grid for pair in run]),
        stack_images(list_masks) if has_mask else None,
    )


def _stack_guides(pairs: Sequence[Pair], geometry: _Geometry) -> Guides:
    """Return the guides of the items of `geometry`."""
    if not geometry.has_guides:
        return NO_GUIDES
    columns = zip(*(resample_guides(pairs[index]) for index in geometry.indices), strict=True)
    guides = Guides(*(None if column[0] is None else torch.stack(column) for column in columns))
    axis = geometry.stack_axis
    return (
        guides
        if axis is None
        else guides.map_tensors(lambda x: x.movedim(2 + axis, 1).flatten(0, 1).contiguous())
    )


def _join_fits(fits: Sequence[PairFit], stack_axis: int) -> PairFit:
    """Return the fit of a volume from those of its slices. It has the first one's repair and schedule."""
    return fits[0]._replace(
        transform=join_transforms([fit.transform for fit in fits], stack_axis),
        loss_before=fmean(fit.loss_before for fit in fits),
        loss_after=fmean(fit.loss_after for fit in fits),
        similarity_terms=list(map(sum, zip(*(fit.similarity_terms for fit in fits), strict=True))),
        contrast_evidence=fmean(fit.contrast_evidence for fit in fits),
    )


def _make_results(
    pairs: Sequence[Pair], fits: Iterator[PairFit], geometry: _Geometry, shared: _SharedFields
) -> Iterator[Result]:
    """Yield the result of each pair of `geometry`, from the next of `fits`."""
    config = geometry.config
    has_penalty = bool(config.moving_mesh.penalties)
    for index in geometry.indices:
        pair = pairs[index]
        repairs: tuple[Repair | None, ...]
        schedules: tuple[Schedule, ...]
        if geometry.stack_axis is None:
            fit = next(fits)
            repairs = (fit.repair,)
            schedules = (fit.schedule,)
        else:
            slice_fits = list(islice(fits, geometry.items_per_pair))
            fit = _join_fits(slice_fits, geometry.stack_axis)
            repairs = tuple(x.repair for x in slice_fits)
            schedules = tuple(x.schedule for x in slice_fits)
        verdict = assess_similarity(fit.similarity_terms, pair, config.settings.loss)
        yield Result(
            transform=fit.transform,
            fixed_grid=pair.fixed.grid,
            moving_grid=pair.moving.grid,
            loss_before=fit.loss_before,
            loss_after=fit.loss_after,
            similarity_before=verdict.similarity_before,
            similarity_after=verdict.similarity_after,
            contrast_evidence=fit.contrast_evidence if config.is_loss_provisional else None,
            flags=verdict.flags,
            repairs=repairs,
            schedules=schedules,
            non_finite_voxels=pair.non_finite_voxels,
            pair=pair,
            settings=config.settings,
            has_penalty=has_penalty,
            thick_slices=shared.thick_slices,
            seconds=shared.seconds,
            device=shared.device,
        )


def _scale_progress(progress: Progress | None, offset: float, scale: float) -> Progress | None:
    return None if progress is None else lambda fraction: progress(offset + scale * fraction)
