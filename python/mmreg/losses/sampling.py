"""The arguments with which a kernel warps each image of a pair onto the other."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor

from mmkernels import lowlevel
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, get_item_ratios
from mmreg.losses.base import GradientFunction

MIN_WEIGHT_SUM = 1e-6

SampleArguments = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def resample_gradient(
    compute_gradient: GradientFunction, lattice: Lattice, mesh: Lattice
) -> GradientFunction:
    """Return the gradient function for displacements on `mesh`, from that for those on `lattice`."""
    if mesh.grids == lattice.grids:
        return compute_gradient

    def compute_mesh_gradient(displacement: Tensor) -> Tensor:
        grad = compute_gradient(lowlevel.resample(displacement, lattice.grids, grids=mesh.grids))
        return lowlevel.resample_adjoint(grad, mesh.grids, grids=lattice.grids)

    return compute_mesh_gradient


class PairSampler:
    """Calls kernels whose first arguments are `(pairs, texels, weights, displacement, scales)`.

    Attributes:
        weights: Those of the pairs, scaled so that they sum to `weight_sum` for each pair.
    """

    def __init__(self, pairs: ImagePairs, weight_sum: float = 1.0) -> None:
        self.pairs = pairs
        sums = pairs.weights.sum(tuple(range(1, pairs.weights.ndim)), keepdim=True)
        self.weights = pairs.weights * (weight_sum / sums.clamp(min=MIN_WEIGHT_SUM))

    @cached_property
    def texels(self) -> Tensor:
        """`make_image_texels` of the images. A loss that is only evaluated may not need them."""
        lattice = self.pairs.lattice
        return lowlevel.make_image_texels(self.pairs.images, lattice.slice_axis, grids=lattice.grids)

    def get_arguments(self, displacement: Tensor) -> SampleArguments:
        """Return the arguments for a displacement on the lattice of the pairs, in its voxels."""
        scales = displacement.new_ones(len(displacement), displacement.ndim - 2)
        return self.pairs.images, self.texels, self.weights, displacement, scales

    def make_gradient(
        self, compute_gradient: Callable[[*SampleArguments], Tensor], mesh: Lattice
    ) -> GradientFunction:
        """Return the gradient on `mesh`. `compute_gradient` returns that on the pairs' lattice."""
        constants = self.pairs.images, self.texels, self.weights
        scales = get_item_ratios(mesh, self.pairs.lattice, self.weights)
        return resample_gradient(lambda x: compute_gradient(*constants, x, scales), self.pairs.lattice, mesh)
