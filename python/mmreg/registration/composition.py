"""Joins the global stage, an initial transform and the deformation fitted after them into one result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mmkernels import blur, count_folds
from mmreg.core.interpolation import make_grid_points, warp_on_grid
from mmreg.core.slices import drop_stack_axis, find_stack_axis, join_field, split_field
from mmreg.core.transforms import AffineTransform, CompositeTransform, DisplacementTransform, Transform
from mmreg.registration.alignment import PairAlignment
from mmreg.registration.deformation_support import measure_support
from mmreg.registration.inputs import Pair
from mmreg.registration.loss_choice import RegisterFunction
from mmreg.registration.quality import find_flags
from mmreg.registration.result import Result
from mmreg.solver.fold_repair import Repair

# Of a global map's motion. Moved training slices keep over 0.85 of it as the rigid motion of their result.
MIN_RIGID_FRACTION = 0.85
MIN_MAP_GAIN = 2.2  # the factor by which a map that keeps less must lower the final dissimilarity
FIRST_BLUR_SIGMA = 0.35  # pixels, for fields that fold; each further attempt doubles the variance


def compose_results(
    results: Sequence[Result],
    pairs: Sequence[Pair],
    alignments: Mapping[int, PairAlignment],
    register: RegisterFunction,
) -> list[Result]:
    """Return `results` as those of the original `pairs`.

    Args:
        results: For a pair with an alignment, that of the fixed image and its `aligned_moving`.
        pairs: The pairs as they were read.
        alignments: The outcome of the global stage by index, for the pairs that it moved.
        register: Fits further pairs.
    """
    composed = list(results)
    for loss_name in {results[index].settings.loss for index in alignments}:
        indices = [index for index in alignments if results[index].settings.loss == loss_name]
        identities = register([pairs[index] for index in indices], loss=loss_name, deformable=False)
        doubtful_indices = []
        for index, identity in zip(indices, identities, strict=True):
            composed[index] = _compose_result(results[index], identity, alignments[index], register)
            if _may_be_needless(composed[index], results[index], alignments[index].affine):
                doubtful_indices.append(index)
        deformations = register([pairs[index] for index in doubtful_indices], loss=loss_name)
        for index, deformation in zip(doubtful_indices, deformations, strict=True):
            composed[index] = _choose_simpler_result(composed[index], deformation)
    return composed


def _compose_result(
    aligned: Result, identity: Result, alignment: PairAlignment, register: RegisterFunction
) -> Result:
    """Return the result of one moved pair. `identity` is that of the original pair without any transform."""
    assert identity.pair is not None
    assert identity.similarity_before is not None
    if alignment.transform_type != "none" and aligned.settings.deformable:
        support = measure_support(aligned)
        if not support.any():
            aligned = replace(
                aligned,
                transform=identity.transform,
                schedules=identity.schedules,
                repairs=identity.repairs,
                loss_after=aligned.loss_before,
                similarity_after=aligned.similarity_before,
            )
        elif support.ndim:
            aligned = _weight_deformation(aligned, support, register)
    initial = identity.pair.initial
    if initial is not None and initial.deformation is not None:
        aligned = _append_deformation(aligned, initial.deformation)
    assert aligned.similarity_after is not None
    return replace(
        aligned,
        transform=CompositeTransform(aligned.transform, alignment.affine),
        alignment=alignment.transform_type,
        loss_before=identity.loss_before,
        similarity_before=identity.similarity_before,
        flags=find_flags(identity.similarity_before, aligned.similarity_after, aligned.settings.loss),
        pair=identity.pair,
    )


def _weight_deformation(result: Result, support: Tensor, register: RegisterFunction) -> Result:
    """Return `result` with its displacement multiplied by `support`, and its match measured again."""
    pair = result.pair
    assert pair is not None
    forward = support * result.forward
    inverse = warp_on_grid(support, result.inverse) * result.inverse
    result = _replace_fields(result, torch.stack([forward, inverse]))
    guides = pair.guides
    if guides is not None and guides.transform is not None:
        guides = guides._replace(transform=CompositeTransform(result.transform, guides.transform))
    warped = warp_on_grid(pair.moving_on_fixed_grid, result.forward)
    warped_pair = replace(pair, moving_on_fixed_grid=warped, guides=guides)
    (match,) = register([warped_pair], loss=result.settings.loss, deformable=False)
    return replace(result, loss_after=match.loss_before, similarity_after=match.similarity_before)


def _may_be_needless(composed: Result, aligned: Result, affine: AffineTransform) -> bool:
    """Return whether a map that "auto" chose may follow a part of a deformation, not a misalignment.

    In a tight crop a contraction passes for a scaling, or for a shift or a rotation that matches one side.
    Such a map does not raise the similarity, or the deformation reverts much of its motion.
    """
    assert composed.pair is not None
    assert composed.similarity_before is not None
    assert aligned.similarity_before is not None
    is_deformed = set(composed.schedules) != {"none"}
    if composed.settings.alignment != "auto" or composed.pair.initial is not None or not is_deformed:
        return False
    if aligned.similarity_before < composed.similarity_before:
        return True
    # The motions are in millimetres, and the points are relative to the centre of the grid.
    grid = composed.fixed_grid
    spacing = np.c_[list(grid.spacing)]
    points, map_motion, total_motion = (
        spacing * x.flatten(1).numpy(force=True)
        for x in (
            make_grid_points(grid.shape, affine.matrices.device),
            affine.compute_displacement()[0],
            composed.forward,
        )
    )
    points -= points.mean(1, keepdims=True)
    left, _, right = np.linalg.svd(spacing * affine.matrices[0, :-1, :-1].numpy(force=True) / spacing.T)
    rigid_motion = left @ right @ points - points + map_motion.mean(1, keepdims=True)
    return bool(np.vdot(total_motion, rigid_motion) < MIN_RIGID_FRACTION * np.vdot(map_motion, map_motion))


def _choose_simpler_result(composed: Result, deformation: Result) -> Result:
    """Return the result without a global map, unless it is flagged or the one with it matches far better."""
    assert composed.similarity_after is not None
    assert deformation.similarity_after is not None
    is_sufficient = 1 - deformation.similarity_after < MIN_MAP_GAIN * (1 - composed.similarity_after)
    return replace(
        deformation if is_sufficient and not deformation.flags else composed,
        contrast_evidence=composed.contrast_evidence,
        seconds=composed.seconds + deformation.seconds,
    )


def _append_deformation(result: Result, deformation: Transform) -> Result:
    """Return `result` followed by `deformation`, as one pair of fields without folds."""
    composite = CompositeTransform(result.transform, deformation)
    fields = torch.cat([composite.compute_displacement(inverse=inverse) for inverse in (False, True)])
    return _replace_fields(result, fields)


def _replace_fields(result: Result, fields: Tensor) -> Result:
    """Return `result` with `fields`, forward and inverse as `(2, D, *grid)`, blurred until they do not fold.

    Maps without folds can give a cell with one where they are composed or weighted.
    """
    grid = result.fixed_grid
    stack_axis = find_stack_axis(grid, result.settings.slices)
    spacing = drop_stack_axis(grid.spacing, stack_axis)
    if stack_axis is not None:
        fields = torch.cat([split_field(field, stack_axis) for field in fields])
    repaired = fields
    repairs = result.repairs
    blur_mm = FIRST_BLUR_SIGMA * min(spacing)
    while count_folds(repaired).any():
        # In the limit a blur leaves a linear map, which could still mirror the image.
        scale = float(blur_mm < max(grid.shape) * max(spacing))
        repaired = scale * blur(fields, [blur_mm / h for h in spacing])
        repairs = (Repair(blur_mm, scale),) * len(repairs)
        blur_mm *= 2**0.5
    if stack_axis is not None:
        repaired = torch.stack([join_field(slices, stack_axis) for slices in repaired.chunk(2)])
    return replace(result, transform=DisplacementTransform(*repaired.split(1)), repairs=repairs)
