from dataclasses import replace

import pytest
import torch

import mmkernels
from mmreg.config.registry import LOSSES
from mmreg.config.resolved import ThickSliceConfig
from mmreg.config.settings import Settings
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice, resize_displacement
from mmreg.solver.objective import integrate_fields, make_field_gradient
from mmreg.solver.problem import Problem
from mmreg.solver.resolve import resolve_settings

LATTICES = {"2d": Lattice((41, 50), (1.5, 1.2)), "3d": Lattice((16, 26, 29), (3.2, 1.5, 1.5), 0)}
GRADIENT_CASES = {
    **{name: ({"loss": name}, {}) for name in LOSSES},
    "dirichlet-euler": ({"boundary": "dirichlet", "integrator": "euler"}, {}),
    "callable": ({"loss": "custom"}, {"loss_function": lambda a, b: (a - b).cosh().flatten(1).mean(1)}),
    "penalty": ({"loss": "mse"}, {"penalty": lambda u: (u[:, 0] - 0.5).square().flatten(1).mean(1)}),
}


def make_smooth_noise(lattice, channel_count, seed, device, sigma=6.0):
    noise = torch.randn(2, channel_count, *lattice.shape, generator=torch.Generator().manual_seed(seed))
    field = mmkernels.blur(noise.double(), [sigma / h for h in lattice.spacing])
    return (field / field.std()).to(device)


def make_loss(lattice, device, settings, **functions):
    """Return the loss of masked noise images, those pairs, and the deformation's configuration."""
    config = resolve_settings(Settings(**settings), len(lattice.shape), **functions).moving_mesh
    weights = (make_smooth_noise(lattice, 1, 1, device) > -0.5).double()
    pairs = ImagePairs(0.5 + 0.2 * make_smooth_noise(lattice, 2, 0, device), weights, lattice)
    return Problem(pairs, config, lambda: None).get_loss(lattice), pairs, config.deformation


@pytest.mark.parametrize("lattice", LATTICES.values(), ids=LATTICES)
@pytest.mark.parametrize("voxel_size", [1.0, 3.0], ids=["same-mesh", "coarse-mesh"])
@pytest.mark.parametrize(("settings", "functions"), GRADIENT_CASES.values(), ids=GRADIENT_CASES)
def test_gradient_predicts_the_change_of_the_loss(device, lattice, voxel_size, settings, functions):
    loss, pairs, config = make_loss(lattice, device, settings, **functions)
    config = replace(config, thick_slices=ThickSliceConfig(gradient_gain=1))
    mesh = lattice.with_voxel_size(voxel_size)

    def compute_value(fields):
        return loss.compute_value(
            resize_displacement(integrate_fields(fields, mesh, mesh, 2, config), mesh, lattice)
        )

    fields = 0.15 * make_smooth_noise(mesh, 2 * len(mesh.shape) - 2, 2, device)
    grad = make_field_gradient(loss, lattice, mesh, 2, config, like=pairs.images)(fields.clone())
    direction = mmkernels.blur(grad, 1.0)
    direction *= 1e-3 / direction.abs().max()
    change = (compute_value(fields + direction) - compute_value(fields - direction)) / 2
    # The gradient uses a continuous spatial gradient of the image; that of the value jumps between cells.
    torch.testing.assert_close((grad * direction).flatten(1).sum(1), change, rtol=0.05, atol=0)


def test_stack_inside_a_longer_mesh_moves_with_that_part_of_the_mesh(device):
    stack = LATTICES["3d"]
    config = resolve_settings(Settings(), 3).moving_mesh.deformation
    mesh = stack.with_slice_margin(3)
    fields = 0.15 * make_smooth_noise(mesh, 4, 2, device)
    mesh_displacement = integrate_fields(fields, mesh, mesh, 2, config)
    torch.testing.assert_close(
        integrate_fields(fields, mesh, stack, 2, config), mesh_displacement[:, :, 3:-3]
    )


@pytest.mark.parametrize("shape", [(41, 50), (5, 2000)], ids=["matrices", "fft"])
@pytest.mark.parametrize("boundary", ["slide", "dirichlet"])
def test_replayed_gradient_equals_the_first_call_of_a_new_function(shape, boundary):
    lattice = Lattice(shape, (1.5, 1.5))
    loss, pairs, config = make_loss(lattice, "cpu", {"boundary": boundary})
    compute_replayed = make_field_gradient(loss, lattice, lattice, 2, config, like=pairs.images)
    for seed in range(3):
        fields = 0.1 * make_smooth_noise(lattice, 2, seed, "cpu")
        compute_uncached = make_field_gradient(loss, lattice, lattice, 2, config, like=pairs.images)
        assert torch.equal(compute_replayed(fields.clone()), compute_uncached(fields))
