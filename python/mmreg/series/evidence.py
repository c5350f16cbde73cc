"""Decides whether deformations align a series better than translations, or only fit noise and contrast.

Either of two tests suffices. A frame that has moved alone departs from its synthetic reference. Motion that
accompanies a change of contrast is part of that reference, but it misaligns the frames' edges.
The margins were set on simulations of training patients, between still series and a millimetre of motion.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from mmkernels.lowlevel import resample
from mmreg.core.lattice import Lattice
from mmreg.series.references import synthesize_references

MIN_AGREEMENT_GAIN = 0.025  # of the correlation of the edges, over all frames in some window
MIN_RESIDUAL_RATIO = 5.0  # of the references' squared errors, in some window of some frame
BLUR_SIGMA = 1.0  # voxels; without this blur, interpolation alone would gain by averaging the noise
EDGE_WINDOW_SIGMA_MM = 25.0
RESIDUAL_WINDOW_SIGMA_MM = 12.0

logger = logging.getLogger(__name__)


def is_deformation_supported(
    translated: Sequence[Tensor],
    deformed: Sequence[Tensor],
    has_data: Tensor,
    lattice: Lattice,
    device: torch.device,
) -> bool:
    """Return whether the `deformed` frames are aligned better than the `translated` ones, by a margin.

    Args:
        translated: Batches of frames, each `(B, *grid)`.
        deformed: The same frames.
        has_data: Boolean, on the grid: the voxels that count.
        lattice: The grid.
        device: Where to synthesise references.
    """
    before, after = (_measure_edge_agreement(x, has_data, lattice) for x in (translated, deformed))
    agreement_gain = float((after - before).mean(0).max())
    logger.debug("deformations raise the agreement of the edges by %.3f", agreement_gain)
    if agreement_gain > MIN_AGREEMENT_GAIN:
        return True
    before, after = (_measure_residuals(x, has_data, lattice, device) for x in (translated, deformed))
    floors = after.mean(1, keepdim=True) + 1e-6
    residual_ratio = float(((before + floors) / (after + floors)).max())
    logger.debug("deformations divide a residual by %.1f", residual_ratio)
    return residual_ratio > MIN_RESIDUAL_RATIO


def _measure_residuals(
    batches: Sequence[Tensor], has_data: Tensor, lattice: Lattice, device: torch.device
) -> Tensor:
    """Return `(frames, windows)`: the squared error of each reference, relative to its frame's variance."""
    residuals = []
    for batch, references in zip(batches, synthesize_references(batches, lattice, device), strict=True):
        errors = _blur_images((batch - references.cpu()) * has_data, lattice)
        squares = _average_windows(errors.square(), lattice, RESIDUAL_WINDOW_SIGMA_MM)
        variances = batch.flatten(1).var(1, keepdim=True)
        residuals.append(torch.where(variances > 0, squares / variances, 0))
    return torch.cat(residuals)


def _measure_edge_agreement(batches: Sequence[Tensor], has_data: Tensor, lattice: Lattice) -> Tensor:
    """Return `(frames, windows)`: the correlation of each frame's edge orientations with the others'."""

    def multiply_in_windows(first: Tensor, second: Tensor) -> Tensor:
        return _average_windows(
            (first * second).sum(1, keepdim=True) * has_data, lattice, EDGE_WINDOW_SIGMA_MM
        )

    total = sum(_compute_orientations(batch, lattice).sum(0) for batch in batches)
    correlations = []
    for batch in batches:
        own = _compute_orientations(batch, lattice)
        others = total - own
        norms = (multiply_in_windows(own, own) * multiply_in_windows(others, others)).sqrt()
        # The mean keeps a window without edges, whose correlation is noise, near 0.
        correlations.append(multiply_in_windows(own, others) / (norms + norms.mean(1, keepdim=True) + 1e-12))
    return torch.cat(correlations)


def _compute_orientations(images: Tensor, lattice: Lattice) -> Tensor:
    """Return `(B, A², *grid)`: the traceless part of n nᵀ, for the damped unit gradient n along A axes."""
    axes = [axis for axis in range(len(lattice.shape)) if axis != lattice.slice_axis]
    gradient = torch.cat(torch.gradient(_blur_images(images, lattice), dim=[2 + axis for axis in axes]), 1)
    products = gradient[:, :, None] * gradient[:, None]
    squared_norms = gradient.square().sum(1)
    products.diagonal(dim1=1, dim2=2).sub_(squared_norms[..., None] / len(axes))
    floors = squared_norms.mean(tuple(range(1, images.ndim)), keepdim=True)
    return (products.flatten(1, 2) / (squared_norms + floors)[:, None]).nan_to_num_(0)


def _blur_images(images: Tensor, lattice: Lattice) -> Tensor:
    """Return `(B, 1, *grid)`."""
    sigma = [BLUR_SIGMA * (axis != lattice.slice_axis) for axis in range(len(lattice.shape))]
    return resample(images[:, None], lattice.shape, sigma)


def _average_windows(values: Tensor, lattice: Lattice, sigma_mm: float) -> Tensor:
    """Convert `(B, 1, *grid)` to `(B, windows)`."""
    return resample(
        values, lattice.with_voxel_size(sigma_mm).shape, lattice.to_in_plane_voxels(sigma_mm)
    ).flatten(1)
