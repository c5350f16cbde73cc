import copy
import math
import pickle

import pytest
import torch
from torch import nn

from mmkernels import MovingMesh, blur, count_folds, curl, monitor, moving_mesh, reference, warp
from mmkernels.lowlevel import compute_mean

each_rotation = pytest.mark.parametrize("rotation", [None, "curl", "velocity"])
INITIALIZERS = {
    "default": lambda layer: None,
    "kaiming": lambda layer: nn.init.kaiming_normal_(layer.weight),
    "xavier": lambda layer: nn.init.xavier_uniform_(layer.weight),
    "zeros": lambda layer: [nn.init.zeros_(x) for x in layer.parameters()],
    "tiny": lambda layer: nn.init.normal_(layer.weight, std=1e-5),
    "large": lambda layer: nn.init.normal_(layer.weight, std=1.0),
    "positive": lambda layer: nn.init.constant_(layer.bias, 10.0),
    "negative": lambda layer: nn.init.constant_(layer.bias, -100.0),
}


def make_ball(grid, radius):
    axes = torch.meshgrid(*(torch.linspace(-1, 1, size) for size in grid), indexing="ij")
    return torch.sigmoid(10 * (radius - torch.stack(axes).norm(dim=0)))[None, None]


@each_rotation
@pytest.mark.parametrize(
    ("shape", "initializer"),
    [*(((24, 24), name) for name in INITIALIZERS), ((10, 10, 10), "default")],
    ids=str,
)
def test_module_trains_from_any_initialization(shape, initializer, rotation):
    fixed = make_ball(shape, 0.6)
    moving = make_ball(shape, 0.45)
    mesh = MovingMesh(rotation=rotation)
    convolution = nn.Conv2d if len(shape) == 2 else nn.Conv3d
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        last_layer = convolution(8, mesh.channels(len(shape)), 3, padding=1)
        network = nn.Sequential(convolution(2, 8, 3, padding=1), nn.LeakyReLU(0.2), last_layer)
        INITIALIZERS[initializer](last_layer)
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(40):
        forward, _ = mesh(network(torch.cat([fixed, moving], 1)))
        loss = (warp(moving, forward) - fixed).square().mean()
        optimizer.zero_grad()
        loss.backward()
        assert last_layer.weight.grad.flatten(1).any(1).all()
        optimizer.step()
    assert loss < 0.25 * (moving - fixed).square().mean()


@each_rotation
@pytest.mark.parametrize("amplitude", [1, 10, 1e4])
def test_module_keeps_mu_in_bounds_and_never_folds(amplitude, rotation, grid, device, make_smooth_noise):
    mesh = MovingMesh(rotation=rotation)
    shape = (4, mesh.channels(len(grid)), *(3 * size for size in grid))
    raw = amplitude * make_smooth_noise(shape).to(device, torch.float32)
    mu, _ = mesh.fields(raw)
    assert ((mu >= 0.03) & (mu <= 8)).all()
    torch.testing.assert_close(compute_mean(mu), torch.ones_like(compute_mean(mu)))
    displacements = torch.cat(mesh(raw))
    assert not count_folds(displacements).any()
    assert (displacements.flatten(1).abs().amax(1) > 0.1).all()


def test_module_repair_equals_reference_with_and_without_early_exit(
    device, make_smooth_noise, assert_close_to_scale, operators
):
    raw = 5 * make_smooth_noise((2, 2, 20, 24)).to(device)
    assert count_folds(torch.cat(MovingMesh(steps=1, repair=False)(raw))).any()

    def call_with_vmap(x):  # which runs every pass, as on a GPU
        return [u[0] for u in torch.func.vmap(MovingMesh(steps=1))(x[None])]

    expected, *results = (
        operators["MovingMesh"].run_with_gradients([raw], lambda x, mesh=mesh: torch.cat(mesh(x)))
        for mesh in (reference.MovingMesh(steps=1), MovingMesh(steps=1), call_with_vmap)
    )
    for actual in results:
        assert_close_to_scale(actual, expected, 1e-8)


def test_module_follows_small_velocity_away_from_boundary(device):
    velocity = (
        0.05 * make_ball((48, 48), 0.3).to(device) * torch.tensor([1, -0.5], device=device).view(2, 1, 1)
    )
    forward, _ = MovingMesh(smoothing=0)(velocity)
    torch.testing.assert_close(forward, velocity, rtol=0, atol=0.0025)


@pytest.mark.parametrize(("spacing", "sigma"), [(1e-3, 1.5), (1, 1.5), (2, 0.75), (1e3, 0.5)])
def test_module_default_smoothing_is_within_range_of_voxels(spacing, sigma, make_smooth_noise):
    raw = make_smooth_noise((1, 2, 9, 12))
    torch.testing.assert_close(MovingMesh(spacing=spacing)(raw), MovingMesh(smoothing=sigma)(raw))


@each_rotation
def test_module_keeps_nan_visible(rotation):
    mesh = MovingMesh(rotation=rotation)
    assert mesh(torch.full((1, mesh.channels(2), 5, 6), math.nan))[0].isnan().all()


@pytest.mark.parametrize("scaling", ["local", "centered", "balanced", "once", "iterative", "none"])
@pytest.mark.parametrize(
    "options", [{}, {"rotation": "velocity", "limit": 10.0, "activation": "cubic", "boundary": "dirichlet"}]
)
def test_module_maps_zeros_to_identity_with_gradient_in_every_channel(
    options, scaling, grid, device, make_smooth_noise
):
    mesh = MovingMesh(scaling=scaling, **options)
    raw = torch.zeros(1, mesh.channels(len(grid)), *grid, device=device, requires_grad=True)
    forward, inverse = mesh(raw)
    assert not forward.any()
    assert not inverse.any()
    (grad,) = torch.autograd.grad(forward, raw, make_smooth_noise(forward.shape).to(forward))
    assert grad.isfinite().all()
    assert grad.flatten(2).any(2).all()


@pytest.mark.parametrize("limit", [None, 0.5])
def test_module_is_smoothing_then_monitor_then_moving_mesh(
    limit, grid, device, make_smooth_noise, assert_close_to_scale
):
    spacing = (4.0, 1.0, 2.0)[-len(grid) :]
    monitor_options = {"bounds": (0.5, 3.0), "scaling": "once"}
    flow_options = {"spacing": spacing, "steps": 3, "integrator": "euler", "boundary": "dirichlet"}
    raw = make_smooth_noise((2, 1 + len(grid), *grid)).to(device)
    blurred = blur(raw, [1.5 / h for h in spacing])
    v = blurred[:, 1:] if limit is None else limit * torch.tanh(blurred[:, 1:] / limit)
    expected = moving_mesh(
        monitor(blurred[:, :1], **monitor_options), curl(v, spacing=spacing), **flow_options
    )
    assert_close_to_scale(
        MovingMesh(smoothing=1.5, rotation="velocity", limit=limit, **monitor_options, **flow_options)(raw),
        expected,
    )


def test_module_call_spacing_overrides_constructor_spacing(device, make_smooth_noise, assert_close_to_scale):
    raw = make_smooth_noise((1, 2, 9, 12)).to(device)
    assert_close_to_scale(
        MovingMesh(spacing=5.0)(raw, spacing=(1.0, 2.0)), MovingMesh(spacing=(1.0, 2.0))(raw)
    )


def test_module_has_no_state_and_can_be_copied(device, make_smooth_noise, assert_close_to_scale):
    mesh = MovingMesh(smoothing=1.0, steps=2)
    raw = make_smooth_noise((1, 2, 9, 12)).to(device)
    expected = mesh(raw)
    assert not mesh.state_dict()
    for duplicate in (copy.deepcopy(mesh), pickle.loads(pickle.dumps(mesh))):
        assert_close_to_scale(duplicate(raw), expected)
