"""Prescribes the Jacobian determinant inside a mask, by setting μ there."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmkernels import lowlevel
from mmreg.core.lattice import Lattice, downsample
from mmreg.losses.base import GradientFunction

# A step of μ at the mask's edge would fold, and its discretisation would reach the outermost voxels inside.
# So the transition lies outside the mask.
TRANSITION_RATIO = 0.25  # of σ of the transition to the setting `smoothness`
MIN_FREE_FRACTION = 1e-6  # of the domain, outside the mask


@dataclass(frozen=True)
class JacobianConstraint:
    """Sets μ inside a mask, and scales it outside so that its mean is 1 again.

    Attributes:
        coefficients: The argument `constraint` of `lowlevel.constrain_mu`, which sets μ to 1.
        offset: `(B, 1, *grid)` with a mean of 0, which is then added to μ, or None.
    """

    coefficients: Tensor
    offset: Tensor | None = None

    def constrain_fields(self, fields: Tensor) -> Tensor:
        """Return (μ − 1, γ) with the prescribed μ."""
        constrained = lowlevel.constrain_mu(fields, self.coefficients)
        return constrained if self.offset is None else lowlevel.add_to_first_channel(constrained, self.offset)

    def constrain_gradient(self, compute_gradient: GradientFunction) -> GradientFunction:
        """Return the gradient by the unconstrained fields, given that by the constrained ones."""

        def compute_constrained_gradient(fields: Tensor) -> Tensor:
            grad = compute_gradient(self.constrain_fields(fields))
            return lowlevel.constrain_mu_adjoint(grad, fields, self.coefficients)

        return compute_constrained_gradient

    def prescribe_determinant(self, determinant: float) -> "JacobianConstraint":
        """Return the constraint with `determinant` in place of 1."""
        freedom, weights = self.coefficients.split(1, 1)
        mask_fractions = lowlevel.compute_mean(1 - freedom)
        excess = determinant - 1
        outer_excess = -excess * mask_fractions / (1 - mask_fractions).clamp(min=MIN_FREE_FRACTION)
        return JacobianConstraint(
            coefficients=torch.cat([freedom * (1 + outer_excess), weights], 1),
            offset=excess + freedom * (outer_excess - excess),
        )


def make_constraint(mask: Tensor, domain: Lattice, mesh: Lattice, smoothness: float) -> JacobianConstraint:
    """Return the constraint on `mesh` that makes a region incompressible.

    Args:
        mask: `(B, 1, *grid)` on the images' lattice, which lacks any margin of `domain`.
        domain: The lattice of the deformation at full resolution.
        mesh: A lattice over `domain`.
        smoothness: That setting.
    """
    margins = [(outer - inner) // 2 for outer, inner in zip(domain.shape, mask.shape[2:], strict=True)]
    mask = pad(mask, [margin for margin in reversed(margins) for _ in range(2)])
    sigma = [x and max(x, 1.0) for x in domain.to_in_plane_voxels(TRANSITION_RATIO * smoothness)]
    widened = torch.maximum(mask, 2 * lowlevel.resample(mask, domain.shape, sigma)).clamp_(max=1)
    freedom = 1 - widened if mesh == domain else downsample(1 - widened, domain, mesh)
    weights = freedom * lowlevel.make_mean_weights(mesh.shape, mask.dtype, mask.device)
    free_fractions = weights.sum(tuple(range(1, mask.ndim)), keepdim=True)
    return JacobianConstraint(torch.cat([freedom, weights / free_fractions.clamp(min=MIN_FREE_FRACTION)], 1))
