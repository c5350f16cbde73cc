"""The soft Dice loss of warped label masks."""

import torch
from torch import Tensor

from mmkernels import warp

MIN_STRUCTURE_VOXELS = 1.0  # a structure smaller than this in either image counts as absent
DICE_SMOOTHING = 20.0  # voxels added to a structure's size, so that a tiny one does not dominate the gradient


def compute_dice_loss(masks: Tensor, weights: Tensor, displacement: Tensor) -> Tensor:
    """Return `(B,)`: 1 − soft Dice, averaged over both directions and the structures that both images have.

    Args:
        masks: `(B, 2, structures, *grid)`: those of the fixed image, then those of the moving one.
        weights: `(B, 1, *grid)`: 0 where a voxel is ignored.
        displacement: `(B, 2D, *grid)`: forward, then inverse.
    """
    fields = displacement.reshape(2 * len(masks), -1, *displacement.shape[2:])
    warped = (warp(masks.flip(1).flatten(0, 1), fields).view_as(masks) * weights[:, None]).flatten(3)
    targets = (masks * weights[:, None]).flatten(3)
    target_sizes = torch.linalg.vector_norm(targets, dim=3).square()
    size_sums = target_sizes + torch.linalg.vecdot(warped, warped)
    losses = (size_sums - 2 * torch.linalg.vecdot(warped, targets)) / (size_sums + DICE_SMOOTHING)
    is_present = target_sizes.amin(1) > MIN_STRUCTURE_VOXELS
    return (losses.mean(1) * is_present).sum(1) / is_present.sum(1).clamp(min=1)
