"""Voxel weights under which faint edges converge together with strong ones."""

from dataclasses import replace

import torch

from mmkernels.lowlevel import resample
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, map_geometries
from mmreg.losses.sampling import MIN_WEIGHT_SUM


def damp_strong_edges(pairs: ImagePairs, damping: float, sigma_mm: float) -> ImagePairs:
    """Return `pairs` with each weight divided by 1 + `damping` × the two images' mean local variance.

    The curvature of a squared error grows with that variance, so otherwise the strongest edges, such as those
    of fat, would set the optimiser's step. Voxels of weight 0 do not count in the variance.
    """
    images, weights, grids = pairs.images, pairs.weights, pairs.lattice.grids
    weighted = weights * images
    sigma = map_geometries(Lattice.to_in_plane_voxels, pairs.lattice, sigma_mm)
    moments = torch.cat([weights, weighted, (weighted * images).sum(1, keepdim=True)], 1)
    sums = resample(moments, grids, sigma, grids=grids)
    means = sums[:, 1:].div_(sums[:, :1] + MIN_WEIGHT_SUM)
    variance_sum = means[:, 2:].sub_(means[:, :2].square_().sum(1, keepdim=True))
    return replace(pairs, weights=weights / variance_sum.mul_(damping / 2).add_(1))
