"""Removes the folds that sampling a diffeomorphism on a grid leaves, differentiably."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mmkernels.ops.local_fields import Blur, make_boundary_taper

REPAIR_SIGMAS = (1.0, 1.5, 2.5, 4.0, 6.0)  # in voxels, one for each pass
FOLD_MARGIN = 1.01  # the displacement is checked at this multiple, so that rounding cannot fold the result
MAX_GRADIENT_NORM = 0.9  # under 1, where every determinant is positive


def repair_folds(
    displacement: Tensor, boundary: str, blur: Blur, mark_folds: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return `displacement` without folded cells. An item that has none is returned unchanged.

    Each pass blurs the displacement around the remaining folds. An item that folds after the last pass is
    scaled down until its gradient's norm excludes a fold.
    """
    dimension = displacement.shape[1]
    is_free = make_boundary_taper(displacement, [1.0] * dimension)
    if boundary == "dirichlet":
        is_free = is_free.amin(0)

    def find_folds(u: Tensor) -> Tensor:
        return mark_folds(FOLD_MARGIN * u.detach())[:, None]

    for sigma in REPAIR_SIGMAS:
        fold_mask = find_folds(displacement)
        if _can_skip_repair(fold_mask):
            return displacement
        sigmas = [sigma] * dimension
        peak = (math.sqrt(2 * math.pi) * sigma) ** -dimension  # of one blurred cell
        weight = (blur(fold_mask, sigmas) * (1.5 / peak)).clamp(max=1) * is_free
        displacement = torch.lerp(displacement, blur(displacement, sigmas), weight)

    axes = tuple(range(2, displacement.ndim))
    is_folded = find_folds(displacement).amax(axes, keepdim=True) > 0
    slopes = [displacement.diff(dim=axis).abs().amax(axes, keepdim=True) for axis in axes]
    gradient_norm = torch.stack(slopes).sum(0).amax(1, keepdim=True)
    return displacement * torch.where(
        is_folded, MAX_GRADIENT_NORM / gradient_norm.clamp(min=MAX_GRADIENT_NORM), 1
    )


def _can_skip_repair(fold_mask: Tensor) -> bool:
    """Return whether no cell is folded, if the host can read that without a synchronisation or a trace."""
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return fold_mask.is_cpu and not is_traced and not fold_mask.any()
