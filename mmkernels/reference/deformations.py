"""The flow, the moving mesh, the warp and the fold count."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from mmkernels.ops import layer
from mmkernels.ops.validation import (
    INTEGRATORS,
    MODES,
    Spacing,
    promote_tensors,
    validate_choice,
)
from mmkernels.reference.filters import blur
from mmkernels.reference.sampling import (
    compute_normalized_voxel_size,
    make_node_coordinates,
    sample_normalized,
    sample_voxels,
)
from mmkernels.reference.solves import solve_div_curl


def flow(
    v: Tensor,
    mu: Tensor,
    *,
    steps: int = 10,
    integrator: str = "rk4",
    inverse: bool = False,
    points: Tensor | None = None,
) -> Tensor:
    """Compute `mmkernels.flow` with one `grid_sample` for each stage.

    Args:
        v: The velocity in voxels, `(B, D, *grid)`.
        mu: The monitor function μ, `(B, 1, *grid)`.
        steps: The number of time steps.
        integrator: `"rk4"`, `"euler"`, `"graded-rk4"` or `"graded-rk2"`.
        inverse: Whether to integrate from t = 1 to 0.
        points: Start positions in voxels, `(B, N, D)`. None means every node.

    Returns:
        The displacement in voxels: `(B, D, *grid)`, or `(B, N, D)` with `points`.
    """
    validate_choice("integrator", integrator, INTEGRATORS)
    dimension = v.shape[1]
    if points is None:
        v, mu = promote_tensors(v, mu)
        start = make_node_coordinates(v)
    else:
        v, mu, points = promote_tensors(v, mu, points)
        start = points[:, *[None] * (dimension - 1)]
    # Positions stay in grid_sample's units and axis order throughout.
    voxel_size = compute_normalized_voxel_size(v)
    start = (start.flip(-1) * voxel_size - 1).expand(len(v), *start.shape[1:])
    step_scale = voxel_size.view(-1, *[1] * dimension) * ((-1 if inverse else 1) / steps)
    fields = torch.cat([v.flip(1) * step_scale, mu], 1)
    initial_slope = 0.35 if "graded" in integrator else 1  # dt/du at 0, for steps that are uniform in u

    def compute_increment(x: Tensor, step: float) -> Tensor:
        u = 1 - step / steps if inverse else step / steps
        t = u * (initial_slope + (1 - initial_slope) * u)
        sampled_v, sampled_mu = sample_normalized(fields, x, "bilinear").split([dimension, 1], 1)
        slope = initial_slope + 2 * (1 - initial_slope) * u
        return (sampled_v / (t / slope + (1 - t) / slope * sampled_mu)).movedim(1, -1)

    x = start
    for step in range(steps):
        k1 = compute_increment(x, step)
        if integrator == "euler":
            x = x + k1
        elif integrator == "graded-rk2":
            x = x + compute_increment(x.add(k1, alpha=1 / 2), step + 1 / 2)
        else:
            k2 = compute_increment(x.add(k1, alpha=1 / 3), step + 1 / 3)
            k3 = compute_increment(x.add(k1, alpha=-1 / 3) + k2, step + 2 / 3)
            k4 = compute_increment(x + k1 - k2 + k3, step + 1)
            x = x.add((k1 + k4).add(k2 + k3, alpha=3), alpha=1 / 8)
    displacement = ((x - start) / voxel_size).flip(-1)
    return displacement.movedim(-1, 1) if points is None else displacement.flatten(1, -2)


def moving_mesh(
    mu: Tensor,
    gamma: Tensor,
    *,
    spacing: Spacing = None,
    steps: int = 10,
    integrator: str = "rk4",
    boundary: str = "slide",
) -> tuple[Tensor, Tensor]:
    """Compute `mmkernels.moving_mesh` by this module's solve and flow.

    Args:
        mu: The monitor function μ, `(B, 1, *grid)`.
        gamma: The curl γ, `(B, 1, *grid)` in 2D and `(B, 3, *grid)` in 3D.
        spacing: The distance between nodes: one number, or one per axis. None means 1.
        steps: The number of time steps.
        integrator: `"rk4"`, `"euler"`, `"graded-rk4"` or `"graded-rk2"`.
        boundary: `"slide"` or `"dirichlet"`.

    Returns:
        The displacements `(forward, inverse)` in voxels, each `(B, D, *grid)`.
    """
    v = solve_div_curl(mu, gamma, spacing=spacing, boundary=boundary)
    forward = flow(v, mu, steps=steps, integrator=integrator)
    return forward, flow(v, mu, steps=steps, integrator=integrator, inverse=True)


def warp(image: Tensor, displacement: Tensor, *, mode: str = "linear") -> Tensor:
    """Compute `mmkernels.warp` by `grid_sample`.

    Args:
        image: `(B, C, *grid)`.
        displacement: In voxels, `(B, D, *grid)`.
        mode: `"linear"` or `"nearest"`.

    Returns:
        The image at x + `displacement`(x), `(B, C, *grid)`.
    """
    validate_choice("mode", mode, MODES)
    if mode == "nearest" and not image.is_floating_point():
        return warp(image.double(), displacement, mode=mode).to(image.dtype)
    image, displacement = promote_tensors(image, displacement)
    positions = make_node_coordinates(displacement) + displacement.movedim(1, -1)
    return sample_voxels(image, positions, "bilinear" if mode == "linear" else mode)


def count_folds(displacement: Tensor) -> Tensor:
    """Compute `mmkernels.count_folds` from the edges of each cell.

    Args:
        displacement: In voxels, `(B, D, *grid)`.

    Returns:
        The number of folded cells, `(B,)`, int64.
    """
    return _mark_folds(*promote_tensors(displacement)).flatten(1).count_nonzero(1)


def _mark_folds(displacement: Tensor) -> Tensor:
    """Return `(B, *grid)`: 1 at the lowest corner of each folded cell, and 0 elsewhere."""
    phi = displacement + make_node_coordinates(displacement).movedim(-1, 1)
    differences = [phi.diff(dim=dim) for dim in range(2, phi.ndim)]
    is_positive = torch.ones((), dtype=torch.bool, device=phi.device)
    for corner in itertools.product([slice(None, -1), slice(1, None)], repeat=len(differences)):
        edges = [x[:, :, *corner[:k], :, *corner[k + 1 :]] for k, x in enumerate(differences)]
        if len(edges) == 2:
            determinant = edges[0][:, 0] * edges[1][:, 1] - edges[0][:, 1] * edges[1][:, 0]
        else:
            determinant = (edges[0] * torch.linalg.cross(edges[1], edges[2], dim=1)).sum(1)
        is_positive = is_positive & (determinant > 0)
    return F.pad((~is_positive).to(phi.dtype), [0, 1] * len(differences))


class MovingMesh(layer.MovingMesh):
    """`mmkernels.MovingMesh` on this module's blur, solve, flow and fold check."""

    _blur = staticmethod(blur)
    _mark_folds = staticmethod(_mark_folds)
    _moving_mesh = staticmethod(moving_mesh)
