"""The squared error between images of several channels, with a gradient in one fused kernel."""

from functools import partial

import torch
from torch import Tensor

from mmkernels import lowlevel
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.losses.base import GradientFunction
from mmreg.losses.sampling import PairSampler


class ChannelErrorLoss:
    """The squared error, summed over channels and averaged over voxels and both directions.

    `pairs.images` is `(B, 2C, *grid)`: the C channels of the fixed image, then those of the moving one.
    """

    is_fused = True

    def __init__(self, pairs: ImagePairs) -> None:
        self.pairs = pairs
        self.sampler = PairSampler(pairs, weight_sum=0.5)  # in each direction

    def compute_initial_value(self) -> Tensor:
        return self._sum_errors(self.pairs.images.roll(self.pairs.images.shape[1] // 2, 1))

    def compute_value(self, displacement: Tensor) -> Tensor:
        fixed, moving = self.pairs.images.chunk(2, 1)
        forward, inverse = displacement.chunk(2, 1)
        sample_image = partial(lowlevel.sample_image, grids=self.pairs.lattice.grids)
        warped = sample_image(moving, forward), sample_image(fixed, inverse)
        return self._sum_errors(torch.cat(warped, 1))

    def make_gradient(self, mesh: Lattice) -> GradientFunction:
        differentiate = partial(lowlevel.compute_channel_error_adjoint, grids=self.pairs.lattice.grids)
        return self.sampler.make_gradient(differentiate, mesh)

    def _sum_errors(self, warped: Tensor) -> Tensor:
        return (self.sampler.weights * (warped - self.pairs.images).square()).flatten(1).sum(1)
