"""The differentiable warp of the correlation and of callable losses: from a displacement to moments."""

from collections.abc import Callable

import torch
from torch import Tensor

from mmkernels import lowlevel
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, get_item_ratios
from mmreg.losses.base import GradientFunction
from mmreg.losses.sampling import resample_gradient


def chain_through_moments(
    compute_grad_moments: Callable[[Tensor], Tensor], pairs: ImagePairs, mesh: Lattice, mse_weight: Tensor
) -> GradientFunction:
    """Return the gradient of a loss as a function of a displacement on `mesh`, in kernels alone.

    The spatial gradient of the images is continuous from cell to cell. That of linear interpolation jumps,
    and the optimiser would amplify rounding errors at each jump.

    Args:
        compute_grad_moments: From the moments to the loss's gradient with respect to them. They are
            `(B, 6, *grid)`: weight × (w, w², w t) in each direction, for the warped image w and its target t.
        pairs: The images and voxel weights.
        mesh: The lattice of the displacement.
        mse_weight: `(B, 1)`: the factor on Σ weight × (w − t)², which the kernel adds to the loss.
    """
    grids = pairs.lattice.grids
    factors = torch.cat([get_item_ratios(mesh, pairs.lattice, pairs.images), mse_weight], 1)
    texels = lowlevel.make_image_texels(pairs.images, pairs.lattice.slice_axis, grids=grids)

    def compute_gradient(displacement: Tensor) -> Tensor:
        arguments = pairs.images, texels, pairs.weights, displacement, factors
        grad_moments = compute_grad_moments(lowlevel.compute_moments(*arguments, grids=grids))
        return lowlevel.compute_moments_adjoint(*arguments, grad_moments, grids=grids)

    return resample_gradient(compute_gradient, pairs.lattice, mesh)
