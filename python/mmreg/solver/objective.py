"""From fields (μ − 1, γ) to their displacement, and to the gradient of a loss.

A displacement here is `(B, 2D, *grid)`: forward, then inverse.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mmkernels import lowlevel
from mmreg.config.resolved import DeformationConfig
from mmreg.core.lattice import Lattice, map_geometries, resize_displacement
from mmreg.core.padding import make_item_tensor
from mmreg.losses.base import GradientFunction, Loss


def integrate_fields(
    fields: Tensor, mesh: Lattice, image_lattice: Lattice, step_count: int, config: DeformationConfig
) -> Tensor:
    """Return the displacement of `fields`, in voxels of `mesh`, over the part that `image_lattice` spans."""
    points, _ = _make_particles(mesh, image_lattice, fields)
    v = lowlevel.solve_div_curl(fields, mesh.spacings, config.boundary, grids=mesh.grids)
    return lowlevel.integrate_flow(
        v, fields, points, step_count, config.integrator, keep_trajectory=False, grids=mesh.grids
    )[0]


def compute_image_displacement(
    fields: Tensor, mesh: Lattice, image_lattice: Lattice, step_count: int, config: DeformationConfig
) -> Tensor:
    """Return the result of `integrate_fields` on `image_lattice`, in its voxels."""
    _, particle_lattice = _make_particles(mesh, image_lattice, fields)
    displacement = integrate_fields(fields, mesh, image_lattice, step_count, config)
    return resize_displacement(displacement, particle_lattice, image_lattice)


def make_field_gradient(
    loss: Loss,
    loss_lattice: Lattice,
    mesh: Lattice,
    step_count: int,
    config: DeformationConfig,
    *,
    like: Tensor,
    is_last_level: bool = True,
) -> GradientFunction:
    """Return the function from fields on `mesh` to the gradient of `loss`.

    The loss's images lie on `loss_lattice`. `like` gives the batch size, the type and the device.
    Before the last level, whose fit corrects the errors of the others, graded steps take the midpoint rule.
    In a thick stack the result is only a descent direction, because of `ThickSliceConfig.gradient_gain`.
    A coarse iteration takes less time than autograd's overhead, so this chains the adjoints itself.
    """
    grids = mesh.grids
    points, particle_lattice = _make_particles(mesh, loss_lattice, like)
    compute_grad_displacement = loss.make_gradient(particle_lattice)
    uses_midpoint_rule = config.integrator == "graded-rk4" and not is_last_level
    flow_options = points, step_count, "graded-rk2" if uses_midpoint_rule else config.integrator
    gains = None
    if mesh.slice_axis is not None:
        gains = like.new_ones(len(like), 6, *particle_lattice.shape)
        gains[:, mesh.slice_axis :: 3] = config.thick_slices.gradient_gain  # in both directions

    def compute_gradient(fields: Tensor) -> Tensor:
        v = lowlevel.solve_div_curl(fields, mesh.spacings, config.boundary, grids=grids)
        displacement, trajectory = lowlevel.integrate_flow(
            v, fields, *flow_options, keep_trajectory=True, grids=grids
        )
        grad_displacement = compute_grad_displacement(displacement)
        if gains is not None:
            grad_displacement = lowlevel.multiply_elements(grad_displacement, gains)
        grad_v, grad_mu = lowlevel.integrate_flow_adjoint(
            grad_displacement, trajectory, v, fields, *flow_options, grids=grids
        )
        grad_fields = lowlevel.solve_div_curl_adjoint(grad_v, mesh.spacings, config.boundary, grids=grids)
        return lowlevel.add_to_first_channel(grad_fields, grad_mu)

    return lowlevel.make_replayable(compute_gradient) if loss.is_fused else compute_gradient


def _make_particles(mesh: Lattice, image_lattice: Lattice, like: Tensor) -> tuple[Tensor | None, Lattice]:
    """Return the start points of the flow, and `mesh` with their shape.

    They are `(B, D, *grid)` in voxels of `mesh`, or None for all its nodes. A mesh may extend beyond the
    images, as that of a thick stack does, and nodes there have nothing to match.
    """
    first_mesh, first_images = (x.geometries.values[0] if x.geometries else x for x in (mesh, image_lattice))
    if all(map(math.isclose, first_mesh.lengths, first_images.lengths)):
        return None, mesh
    axes = range(len(mesh.shape))
    positions = [map_geometries(_compute_positions, mesh, image_lattice, axis) for axis in axes]

    def resize_mesh(mesh: Lattice, *positions: Tensor) -> Lattice:
        return replace(mesh, shape=tuple(map(len, positions)))

    lattice = Lattice.from_geometries(map_geometries(resize_mesh, mesh, *positions))
    points = like.new_empty(len(like), len(axes), *lattice.shape)
    for axis, size in enumerate(lattice.shape):
        coordinates = make_item_tensor(positions[axis], like)
        points[:, axis].movedim(1 + axis, -1).copy_(coordinates.view(-1, *[1] * (len(axes) - 1), size))
    return points, lattice


def _compute_positions(mesh: Lattice, image_lattice: Lattice, axis: int) -> Tensor:
    """Return evenly spaced coordinates along `axis`, in voxels of `mesh`, across the extent of the images."""
    image_length = image_lattice.lengths[axis] / mesh.spacing[axis]
    first = (mesh.shape[axis] - 1) / 2 - image_length / 2
    cell_count = max(round(image_length), 2)
    if not math.isclose(mesh.lengths[axis], image_lattice.lengths[axis]):
        cell_count = min(cell_count, image_lattice.shape[axis] - 1)
    return torch.linspace(first, first + image_length, cell_count + 1, dtype=torch.float64, device="cpu")
