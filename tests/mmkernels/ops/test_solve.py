import functools
import math

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import torch

import mmkernels
from mmkernels import SolveDivCurl, SolvePoisson, curl, divergence, reference, solve_div_curl, solve_poisson
from mmkernels.linalg import spectral_systems
from mmkernels.runtime.plans import get_plan

each_implementation = pytest.mark.parametrize("module", [mmkernels, reference], ids=["fused", "reference"])
each_solve = pytest.mark.parametrize(
    "name", ["solve_poisson", "solve_div_curl-slide", "solve_div_curl-dirichlet"]
)

# Buhr (2024), Table 5.1: the mean of |f − Δu| in float32, at 64², 128² and 256².
THESIS_RESIDUALS = {
    "constant": (5.55e-5, 2.27e-4, 1.21e-3),
    "sine": (1.80e-7, 1.70e-7, 2.20e-7),
    "step": (1.57e-5, 6.42e-5, 3.22e-4),
}


def make_dense_laplacian(grid, spacing):
    total = 0
    for axis, (n, h) in enumerate(zip(grid, spacing, strict=True)):
        second_difference = (np.eye(n, k=1) - 2 * np.eye(n) + np.eye(n, k=-1)) / h**2
        total += functools.reduce(
            np.kron, [second_difference if k == axis else np.eye(m) for k, m in enumerate(grid)]
        )
    return total


@each_implementation
def test_poisson_equals_dense_solve(
    module, grid, solve_method, device, make_smooth_noise, assert_close_to_scale
):
    f = make_smooth_noise((2, 3, *grid))
    spacing = (2.5, 1.0, 0.7)[-len(grid) :]
    expected = np.linalg.solve(make_dense_laplacian(grid, spacing), f.numpy().reshape(6, -1).T).T
    assert_close_to_scale(module.solve_poisson(f.to(device), spacing=spacing), expected.reshape(f.shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("grid", [(64, 64), (127, 53), (3, 1601), (9, 31, 20)], ids=str)
def test_poisson_equals_scipys_sine_transform(grid, dtype, device, make_smooth_noise, assert_close_to_scale):
    f = make_smooth_noise((1, 1, *grid))
    eigenvalues = sum(np.ix_(*[2 * np.cos(np.pi * np.arange(1, n + 1) / (n + 1)) - 2 for n in grid]))
    expected = scipy.fft.idstn(scipy.fft.dstn(f[0, 0].numpy(), type=1) / eigenvalues, type=1)
    assert_close_to_scale(solve_poisson(f.to(device, dtype))[0, 0], expected)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("source", THESIS_RESIDUALS)
def test_poisson_residual_is_within_three_times_thesis(source, size, solve_method, device, record_property):
    x, y = np.indices((size, size))
    wave_number = math.pi / size
    f = {
        "constant": np.ones(x.shape),
        "sine": -2 * wave_number**2 * np.sin(wave_number * x) * np.sin(wave_number * y),
        "step": (x > size / 2) & (y > size / 2),
    }[source].astype(np.float32)
    u = solve_poisson(torch.tensor(f, device=device)[None, None])[0, 0].double().cpu().numpy()
    residual = np.abs(f - scipy.ndimage.laplace(u, mode="constant")).mean()
    record_property("residual", float(residual))
    assert residual <= 3 * THESIS_RESIDUALS[source][(64, 128, 256).index(size)]


@each_implementation
@pytest.mark.parametrize("grid", [(41, 56), (25, 41, 32)], ids=str)
def test_free_slip_solve_recovers_velocity_from_divergence_and_curl(
    module, grid, device, make_node_coordinates, assert_close_to_scale
):
    spacing = (2.5, 1.0, 1.5)[-len(grid) :]
    axes = range(len(grid))
    angles = [
        x * math.pi / (n - 1) for x, n in zip(make_node_coordinates(grid, device)[0], grid, strict=True)
    ]
    modes = [math.prod((torch.sin if j == k else torch.cos)(angles[j]) for j in axes) for k in axes]
    v = torch.stack([amplitude * mode for amplitude, mode in zip((3, -1, 2), modes, strict=False)])[None]
    actual = module.solve_div_curl(1 + divergence(v), curl(v, spacing=spacing), spacing=spacing)
    assert_close_to_scale(actual, v, 0.01)


def test_dirichlet_solve_is_poisson_solve_on_inner_nodes(
    solve_method, device, make_smooth_noise, assert_close_to_scale
):
    mu, gamma = make_smooth_noise((2, 2, 9, 12)).to(device).split(1, 1)
    (mu_0, mu_1), (gamma_0, gamma_1) = (torch.gradient(x, dim=(2, 3)) for x in (mu, gamma))
    source = torch.cat([mu_0 - gamma_1, mu_1 + gamma_0], 1)[..., 1:-1, 1:-1]
    assert_close_to_scale(
        solve_div_curl(mu, gamma, boundary="dirichlet")[..., 1:-1, 1:-1], solve_poisson(source)
    )


@pytest.mark.parametrize("boundary", ["slide", "dirichlet"])
def test_constrained_velocity_components_are_exactly_zero_on_boundary(
    boundary, grid, solve_method, device, operators
):
    operator = operators[f"solve_div_curl-{boundary}"]
    v = operator(*operator.make_arguments(device, grid))
    for axis in range(len(grid)):
        boundary_values = v.movedim(2 + axis, 0)[[0, -1]]
        is_nonzero = boundary_values.movedim(2, 0).flatten(1).ne(0).any(1).tolist()
        assert is_nonzero == [boundary == "slide" and k != axis for k in range(len(grid))]


@pytest.mark.parametrize("solve_method", ["torch-fft"], indirect=True)
def test_boundary_velocity_is_exactly_zero_with_inexact_fft(
    grid, solve_method, device, operators, monkeypatch
):
    rfft = torch.fft.rfft
    monkeypatch.setattr(torch.fft, "rfft", lambda x: rfft(x) * (1 + 1e-7j))
    v = operators["solve_div_curl-dirichlet"](
        *operators["solve_div_curl-dirichlet"].make_arguments(device, grid)
    )
    assert v.any()
    for axis in range(len(grid)):
        assert not v.movedim(2 + axis, 0)[[0, -1]].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@each_solve
def test_solves_by_product_and_fft_equal_reference(
    name, dtype, grid, solve_method, device, operators, assert_close_to_scale
):
    operator = operators[name]
    tensors = operator.make_arguments(device, grid, dtype=dtype)
    assert_close_to_scale(
        operator.run_with_gradients(tensors),
        operator.reference.run_with_gradients([x.double() for x in tensors]),
    )


@each_solve
def test_solves_have_second_derivatives(name, solve_method, device, operators):
    operator = operators[name]
    tensors = [x.requires_grad_() for x in operator.make_arguments(device, (4, 5), 1, torch.float64)]
    assert torch.autograd.gradgradcheck(operator, tensors, fast_mode=True)


@each_solve
def test_solution_can_be_changed_in_place(name, solve_method, device, operators, assert_close_to_scale):
    operator = operators[name]
    tensors = operator.make_arguments(device)
    doubled = operator.run_with_gradients(tensors, lambda *tensors: operator(*tensors).mul_(2))
    assert_close_to_scale(doubled, [2 * x for x in operator.run_with_gradients(tensors)])


@pytest.mark.parametrize(("grid", "uses_fft"), [((48, 48), False), ((12, 36, 36), False), ((4, 2048), True)])
def test_only_long_axes_use_fft(grid, uses_fft, device, monkeypatch):
    calls = []
    for module, name in (torch.fft, "rfft"), (spectral_systems, "make_fast_transform"):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, function=function: calls.append(x) or function(*x))
    get_plan.cache_clear()
    solve_poisson(torch.ones(1, 1, *grid, device=device))
    assert bool(calls) == uses_fft


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_velocity_in_voxels_does_not_depend_on_unit_of_length(
    scale, grid, solve_method, device, operators, assert_close_to_scale
):
    operator = operators["solve_div_curl-slide"]
    tensors = operator.make_arguments(device, grid)
    scaled = operator.with_options(spacing=[scale * h for h in operator.options["spacing"]])
    assert_close_to_scale(scaled.run_with_gradients(tensors), operator.run_with_gradients(tensors))


def test_autograd_functions_equal_solves(device, operators, assert_close_to_scale):
    for name, function in [("solve_poisson", SolvePoisson), ("solve_div_curl-slide", SolveDivCurl)]:
        operator = operators[name].with_options(spacing=None)
        tensors = operator.make_arguments(device)
        assert_close_to_scale(
            operator.run_with_gradients(tensors, function.apply), operator.run_with_gradients(tensors)
        )
