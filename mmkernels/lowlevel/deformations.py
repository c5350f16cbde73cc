"""The flow and its adjoint, the warp and the fold check."""

from torch import Tensor

from mmkernels.ops import (
    fields,
    flow,
    warp,
)
from mmkernels.runtime.padding import Grids


def integrate_flow(
    v: Tensor,
    mu: Tensor,
    points: Tensor | None,
    steps: int,
    integrator: str,
    *,
    keep_trajectory: bool,
    grids: Grids | None = None,
) -> tuple[Tensor, Tensor]:
    """Integrate the flow of `mmkernels.flow` in both directions at once.

    Args:
        v: The velocity in voxels, `(B, D, *grid)`.
        mu: The monitor function μ, `(B, 1, *grid)`, or the `sources` of `solve_div_curl`, which have more
            channels and start with μ − 1.
        points: Start positions in voxels, `(B, D, *particles)` with any number of particle axes. None means
            every node, and then `particles` is `grid`.
        steps: The number of time steps.
        integrator: `"rk4"`, `"euler"`, `"graded-rk4"` or `"graded-rk2"`.
        keep_trajectory: Whether to store the steps for `integrate_flow_adjoint`.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        `(displacement, trajectory)`. The displacement is `(B, 2D, *particles)` in voxels: forward, then
            inverse. The trajectory of N particles is `(B, 2, steps − 1, D, N)`: the displacement after each
            step but the last. Without `keep_trajectory` its third axis is empty.
    """
    return flow.integrate_flow(
        v, mu, points, steps, integrator, *flow.BOTH_DIRECTIONS, keep_trajectory, grids=grids
    )


def integrate_flow_adjoint(
    grad: Tensor,
    trajectory: Tensor,
    v: Tensor,
    mu: Tensor,
    points: Tensor | None,
    steps: int,
    integrator: str,
    *,
    grids: Grids | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply the exact adjoint of `integrate_flow`. On CUDA it adds with atomics, so its last bits vary.

    Args:
        grad: The gradient of the displacement, `(B, 2D, *particles)`.
        trajectory: The trajectory that `integrate_flow` returned. An empty one is recomputed.
        v: As in that call.
        mu: As in that call.
        points: As in that call.
        steps: As in that call.
        integrator: As in that call.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        The gradients of `v`, `(B, D, *grid)`, and of μ, `(B, 1, *grid)`.
    """
    grad_v, grad_mu, _ = flow.integrate_flow_adjoint(
        grad, trajectory, v, mu, points, steps, integrator, *flow.BOTH_DIRECTIONS, grids=grids
    )
    return grad_v, grad_mu


def sample_image(image: Tensor, displacement: Tensor, *, grids: Grids | None = None) -> Tensor:
    """Interpolate `image` linearly at x + `displacement`(x), as `mmkernels.warp` does.

    Args:
        image: `(B, C, *grid)`.
        displacement: In voxels, `(B, D, *grid)`.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        `(B, C, *grid)`.
    """
    return warp.sample_image(image, displacement, False, grids=grids)


def mark_folds(displacement: Tensor, *, grids: Grids | None = None) -> Tensor:
    """Mark the cells that `mmkernels.count_folds` counts.

    Args:
        displacement: In voxels, `(B, D, *grid)`.
        grids: Those of the items, in a batch of several geometries.

    Returns:
        `(B, *grid)`, of the same type: 1 at the lowest corner of each folded cell, and 0 elsewhere.
    """
    return fields.mark_folds(displacement, grids=grids)
