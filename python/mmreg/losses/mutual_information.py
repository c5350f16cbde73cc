"""Mutual information with the Parzen windows of Mattes et al. (2003), with a gradient in fused kernels."""

from dataclasses import replace

from torch import Tensor

from mmkernels import lowlevel
from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.losses.base import GradientFunction
from mmreg.losses.sampling import PairSampler, SampleArguments

BIN_COUNT = 10  # with more, a misaligned region forms its own peak in the histogram, which holds it there
PSEUDOCOUNT = 0.01 / BIN_COUNT**2  # added to each bin of a histogram whose sum is 1


class MutualInformationLoss:
    """Minus the mutual information of each target and its warped image, in nats."""

    is_fused = True

    def __init__(self, pairs: ImagePairs, config: LossConfig) -> None:
        self.grids = pairs.lattice.grids
        self.sampler = PairSampler(replace(pairs, images=pairs.images.clamp(0, 1)))  # the range of the bins

    def compute_initial_value(self) -> Tensor:
        images = self.sampler.pairs.images
        return self.compute_value(images.new_zeros(len(images), 2 * (images.ndim - 2), *images.shape[2:]))

    def compute_value(self, displacement: Tensor) -> Tensor:
        joint = lowlevel.compute_histogram(
            *self.sampler.get_arguments(displacement), BIN_COUNT, grids=self.grids
        )
        joint += PSEUDOCOUNT
        joint /= joint.sum((2, 3), keepdim=True)
        independent = joint.sum(2, keepdim=True) * joint.sum(3, keepdim=True)
        return -(joint * (joint / independent).log()).sum((2, 3)).mean(1)

    def make_gradient(self, mesh: Lattice) -> GradientFunction:
        images = self.sampler.pairs.images
        factors = images.new_tensor([PSEUDOCOUNT, -0.5 / (1 + BIN_COUNT**2 * PSEUDOCOUNT)]).repeat(
            len(images), 1
        )

        def compute_gradient(*arguments: *SampleArguments) -> Tensor:
            histogram = lowlevel.compute_histogram(*arguments, BIN_COUNT, grids=self.grids)
            grad_histogram = lowlevel.compute_information_adjoint(histogram, factors)
            return lowlevel.compute_histogram_adjoint(*arguments, grad_histogram, grids=self.grids)

        return self.sampler.make_gradient(compute_gradient, mesh)
