"""The modality independent neighbourhood descriptor (MIND) of Heinrich et al. (2012), as a loss."""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from mmkernels import lowlevel
from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.losses.channel_error import ChannelErrorLoss

PATCH_SIGMA = 0.7  # in voxels of the level


def compute_descriptors(pairs: ImagePairs, variance_epsilon: float) -> Tensor:
    """Return `(B, 2N, *grid)`: how much each patch resembles those of its N nearest voxels, in (0, 1].

    The fixed image's channels come first. In a thick stack, the patches and the neighbours are in plane.
    """
    lattice = pairs.lattice
    axes = [axis for axis in range(len(lattice.shape)) if axis != lattice.slice_axis]
    images = pairs.images
    differences = []
    for axis, step in product(axes, (-1, 1)):
        shift = images.new_zeros(len(images), len(lattice.shape), *lattice.shape)
        shift[:, axis] = step
        differences.append(images - lowlevel.sample_image(images, shift, grids=lattice.grids))
    sigma = tuple(PATCH_SIGMA * (axis in axes) for axis in range(len(lattice.shape)))
    squares = torch.stack(differences, 2).square_().flatten(1, 2)
    distances = lowlevel.resample(squares, lattice.grids, sigma, grids=lattice.grids).unflatten(1, (2, -1))
    variances = distances.mean(2, keepdim=True) + variance_epsilon
    return distances.div_(-variances).exp_().flatten(1, 2)


def make_mind_loss(pairs: ImagePairs, config: LossConfig) -> ChannelErrorLoss:
    """Return the squared error of the descriptors. They are computed once for a level, and then warped."""
    return ChannelErrorLoss(replace(pairs, images=compute_descriptors(pairs, config.variance_epsilon)))
