"""What the global stage does differently for a pair with guides."""

from collections.abc import Sequence

import torch

from mmkernels import jacobian_determinant
from mmreg.config.settings import Settings
from mmreg.core.errors import InputError
from mmreg.core.transforms import CompositeTransform, Transform
from mmreg.registration.alignment import PairAlignment, align_pairs
from mmreg.registration.inputs import Pair, PairGuides

MAX_INITIAL_VOLUME_CHANGE = 0.1  # the mean of |Jacobian determinant − 1| over an incompressible region


def keep_volumes(
    pairs: Sequence[Pair], alignments: dict[int, PairAlignment], settings: Settings, device: torch.device
) -> dict[int, PairAlignment]:
    """Return a rigid alignment for each pair that has an affine one and an incompressible region."""
    indices = [
        index
        for index, alignment in alignments.items()
        if alignment.transform_type == "affine" and _get_incompressible(pairs[index]) is not None
    ]
    if not indices:
        return {}
    if settings.alignment == "affine":
        raise InputError('alignment="affine" changes every volume, which incompressible forbids; use "rigid"')
    rigid = align_pairs([pairs[index] for index in indices], "rigid", settings.slices, device)
    return {indices[position]: alignment for position, alignment in rigid.items()}


def align_guides(pair: Pair, alignment: PairAlignment) -> PairGuides | None:
    """Return the guides of `pair` under `alignment` and its initial transform."""
    if pair.guides is None:
        return None
    transform: Transform = alignment.affine
    if pair.initial is not None and pair.initial.deformation is not None:
        transform = CompositeTransform(pair.initial.deformation, transform)
    mask = pair.guides.incompressible
    if pair.initial is not None and mask is not None:
        displacement = transform.compute_displacement()
        thin_axes = [axis for axis, size in enumerate(mask.shape) if size == 1]
        plane_axes = [axis for axis in range(mask.ndim) if axis not in thin_axes]
        determinants = jacobian_determinant(displacement[:, plane_axes].squeeze([2 + x for x in thin_axes]))
        change = (determinants.view_as(mask)[mask.to(determinants.device)] - 1).abs().mean().item()
        if change > MAX_INITIAL_VOLUME_CHANGE:
            raise InputError(
                f"initial_transform changes the volume inside incompressible by {change:.0%}, where at most "
                f"{MAX_INITIAL_VOLUME_CHANGE:.0%} is allowed"
            )
    return pair.guides._replace(transform=transform)


def _get_incompressible(pair: Pair) -> torch.Tensor | None:
    return None if pair.guides is None else pair.guides.incompressible
