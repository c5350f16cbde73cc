"""From (μ, γ) to a deformation and its inverse."""

import torch
from torch import Tensor

from mmkernels.ops.flow import BOTH_DIRECTIONS, IntegrateFlow, validate_flow_options
from mmkernels.ops.solve import solve_div_curl
from mmkernels.ops.validation import Spacing
from mmkernels.runtime.dispatch import apply_operator


def moving_mesh(
    mu: Tensor,
    gamma: Tensor,
    *,
    spacing: Spacing = None,
    steps: int = 10,
    integrator: str = "rk4",
    boundary: str = "slide",
) -> tuple[Tensor, Tensor]:
    """Compute the deformation with the local volume change μ and the rotation γ, and its inverse.

    This is `solve_div_curl`, then `flow` in both directions. det ∇φ = μ needs the free-slip boundary, a μ of
    mean 1, and fields that the grid resolves. Rough fields can fold, which `count_folds` detects.

    Args:
        mu: The monitor function μ, `(B, 1, *grid)`. It must be positive, which is not checked.
        gamma: The curl γ of the velocity, `(B, 1, *grid)` in 2D and `(B, 3, *grid)` in 3D.
        spacing: The distance between nodes: one number, or one per axis. None means 1.
        steps: The number of time steps of the flow.
        integrator: `"rk4"`, `"euler"`, `"graded-rk4"` or `"graded-rk2"`.
        boundary: `"slide"` or `"dirichlet"`, as for `solve_div_curl`.

    Returns:
        The displacements `(forward, inverse)` in voxels, each `(B, D, *grid)`.

    Raises:
        ValueError: The shapes or devices disagree, or an option is invalid.
    """
    step_count = validate_flow_options(steps, integrator)
    v = solve_div_curl(mu, gamma, spacing=spacing, boundary=boundary)
    displacement, _ = apply_operator(IntegrateFlow, v, mu, step_count, integrator, BOTH_DIRECTIONS, None)
    forward, inverse = displacement.chunk(2, 1)
    layout = torch.contiguous_format
    return forward.clone(memory_format=layout), inverse.clone(memory_format=layout)
