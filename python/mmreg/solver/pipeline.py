"""Registers a batch of tensors: normalises them, runs each stage, and composes the stages' transforms."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.lowlevel import lock_device
from mmreg.config.settings import Schedule
from mmreg.core.contrast import compute_contrast_evidence
from mmreg.core.guides import NO_GUIDES, Guides
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.core.normalization import normalize_channels, normalize_pairs
from mmreg.core.padding import Region, concatenate_padded
from mmreg.core.transforms import CompositeTransform, Transform
from mmreg.solver.batching import run_in_batches
from mmreg.solver.fold_repair import Repair
from mmreg.solver.stage import Stage, StageResult
from mmreg.solver.transfers import open_transfer_queue

MatchFunction = Callable[[ImagePairs, Tensor], Tensor]


class PairFit(NamedTuple):
    """One pair's part of a `StageResult`. `transform` has batch size 1, and `parameters` no batch axis.

    `similarity_terms` has the numerator and the denominator of `measure_similarity` before, then after, and
    `contrast_evidence` is `compute_contrast_evidence`. They are empty and 0 without `measure_match`.
    """

    transform: Transform
    loss_before: float
    loss_after: float
    similarity_terms: list[float]
    repair: Repair | None
    parameters: Tensor
    schedule: Schedule
    contrast_evidence: float


class _Inputs(NamedTuple):
    fixed: Tensor
    moving: Tensor
    mask: Tensor | None
    initial_parameters: Tensor | None
    guides: Guides


class _Outputs(NamedTuple):
    """The fields of `PairFit` for a batch. There is one transform for each of its regions."""

    transforms: list[Transform]
    loss_before: Tensor
    loss_after: Tensor
    similarity_terms: Tensor
    repairs: list[Repair | None]
    parameters: Tensor
    schedules: list[Schedule]
    contrast_evidence: Tensor
    inputs: _Inputs  # held until the fit has ended, since the transfers' stream would reuse their memory


def register_tensors(
    fixed: Tensor,
    moving: Tensor,
    lattice: Lattice,
    stages: Sequence[Stage],
    *,
    mask: Tensor | None = None,
    guides: Guides = NO_GUIDES,
    device: torch.device | None = None,
    initial_parameters: Tensor | None = None,
    progress: Callable[[float], None] | None = None,
    measure_match: MatchFunction | None = None,
) -> list[PairFit]:
    """Register each pair, and return the fits on the device of `fixed`.

    Args:
        fixed: `(B, *lattice.shape)` in raw scanner units.
        moving: Likewise.
        lattice: The lattice of the images. If it has several geometries, the images are padded, and those of
            one shape should be adjacent. The transforms have no padding.
        stages: Each receives the moving image as warped by the stages before it. The losses, the repair and
            the parameters of a fit are those of the last.
        mask: `(B, *lattice.shape)`, boolean: the voxels that count in the loss.
        guides: For a lattice of one geometry and one stage. The channels are in raw scanner units.
        device: Where to compute, in batches that fit it. The default is that of `fixed`.
        initial_parameters: The stacked `parameters` of other fits, from which the last stage starts.
        progress: Called with the fraction done.
        measure_match: `measure_similarity` with any options, to measure the similarity before and after.
    """
    device = device or fixed.device
    step_count = 1 + sum(stage.count_iterations() for stage in stages)
    downloads: list[Future[list[PairFit]]] = []
    uploads: dict[range, Future[_Inputs]] = {}  # of the next batch
    max_fraction = 0.0

    def upload_inputs(batch: range) -> _Inputs:
        def upload_tensor(x: Tensor) -> Tensor:
            return x[batch.start : batch.stop].to(device)

        tensors = [None if x is None else upload_tensor(x) for x in (fixed, moving, mask, initial_parameters)]
        return _Inputs._make([*tensors, guides.map_tensors(upload_tensor)])

    def fit_batch(batch: range, next_batch: range) -> None:
        steps = count(1)

        def report_step() -> None:
            nonlocal max_fraction
            fraction = (batch.start + len(batch) * next(steps) / step_count) / len(fixed)
            max_fraction = max(max_fraction, fraction)  # a batch that ran out of memory starts again
            if progress:
                progress(max_fraction)

        inputs = uploads.pop(batch).result() if batch in uploads else upload_inputs(batch)
        uploads.clear()
        if next_batch:
            uploads[next_batch] = submit_transfer(partial(upload_inputs, next_batch))
        outputs = _fit_pairs(inputs, lattice.select_items(batch), stages, report_step, measure_match)
        downloads.append(submit_transfer(partial(_split_outputs, outputs, fixed.device)))
        report_step()

    with lock_device(device), open_transfer_queue(fixed.device, device) as submit_transfer:
        run_in_batches(fit_batch, len(fixed), lattice, stages, device)
    return [fit for download in downloads for fit in download.result()]


def stack_displacements(fits: Sequence[PairFit], *, inverse: bool = False) -> Tensor:
    """Return the displacements of `fits` as `(B, D, *grid)`."""
    return torch.cat([fit.transform.compute_displacement(inverse=inverse) for fit in fits])


def _fit_pairs(
    inputs: _Inputs,
    lattice: Lattice,
    stages: Sequence[Stage],
    report_iteration: Callable[[], None],
    measure_match: MatchFunction | None,
) -> _Outputs:
    regions = lattice.list_regions(len(inputs.fixed))
    with torch.inference_mode(), torch.autocast(inputs.fixed.device.type, enabled=False):
        pairs = _normalize_regions(inputs, lattice, regions)
        start = None if inputs.initial_parameters is None else inputs.initial_parameters.clone()
        result = _run_stages(stages, pairs, start, report_iteration)
        if measure_match:
            forward = result.transform.compute_displacement()
            terms = torch.cat(
                [measure_match(pairs.crop_to_region(x), x.crop_tensor(forward)) for x in regions]
            )
            similarity_terms = terms[..., :2].flatten(1)
            contrast_evidence = compute_contrast_evidence(terms)
        else:
            similarity_terms = pairs.images.new_empty(len(pairs.images), 0)
            contrast_evidence = pairs.images.new_zeros(len(pairs.images))
    # These are copied out of inference mode, so that autograd can use them.
    transforms = [result.transform.map_tensors(partial(_copy_region, region)) for region in regions]
    return _Outputs(
        transforms=transforms,
        loss_before=result.loss_before,
        loss_after=result.loss_after,
        similarity_terms=similarity_terms,
        repairs=result.repairs,
        parameters=result.parameters,
        schedules=result.schedules or ["cardiac"] * len(result.repairs),
        contrast_evidence=contrast_evidence,
        inputs=inputs,
    )


def _normalize_regions(inputs: _Inputs, lattice: Lattice, regions: Sequence[Region]) -> ImagePairs:
    fixed, moving, mask, _, guides = inputs
    normalized = [
        normalize_pairs(
            x.crop_tensor(fixed), x.crop_tensor(moving), None if mask is None else x.crop_tensor(mask)
        )
        for x in regions
    ]
    images, weights = (concatenate_padded(x, lattice.shape) for x in zip(*normalized, strict=True))
    if guides.channels is not None:
        guides = guides._replace(channels=normalize_channels(guides.channels, mask))
    return ImagePairs(images, weights, lattice, guides)


def _run_stages(
    stages: Sequence[Stage],
    pairs: ImagePairs,
    initial_parameters: Tensor | None,
    report_iteration: Callable[[], None],
) -> StageResult:
    *earlier_stages, last_stage = stages
    if not earlier_stages:
        return last_stage.run(pairs, initial_parameters, report_iteration)
    earlier = _run_stages(earlier_stages, pairs, None, report_iteration).transform
    result = last_stage.run(
        pairs.warp_moving(earlier.compute_displacement()), initial_parameters, report_iteration
    )
    return replace(result, transform=CompositeTransform(result.transform, earlier))


def _copy_region(region: Region, x: Tensor) -> Tensor:
    """Copy the region's part of a transform's tensor, which need not be a field."""
    is_field = x.ndim == 2 + len(region.shape)
    return (region.crop_tensor(x) if is_field else x[region.items]).clone(
        memory_format=torch.contiguous_format
    )


def _split_outputs(outputs: _Outputs, device: torch.device) -> list[PairFit]:
    """Return each pair's fit on `device`. The number of tensor operations does not grow with the pairs."""
    columns = (
        chain.from_iterable(_split_transform(transform, device) for transform in outputs.transforms),
        outputs.loss_before.tolist(),
        outputs.loss_after.tolist(),
        outputs.similarity_terms.tolist(),
        outputs.repairs,
        outputs.parameters.to(device).unbind(),
        outputs.schedules,
        outputs.contrast_evidence.tolist(),
    )
    return list(map(PairFit._make, zip(*columns, strict=True)))


def _split_transform(transform: Transform, device: torch.device) -> list[Transform]:
    items: dict[int, list[Tensor]] = {}  # by the id of each of its tensors

    def split_tensor(x: Tensor) -> Tensor:
        items[id(x)] = list(reversed(x.to(device).split(1)))
        return x

    def pop_item(x: Tensor) -> Tensor:
        return items[id(x)].pop()

    transform.map_tensors(split_tensor)
    return [transform.map_tensors(pop_item) for _ in range(max(map(len, items.values())))]
