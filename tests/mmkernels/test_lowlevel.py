"""The low-level functions against the reference and closed forms, and each adjoint against its kernel.

The loss kernels, replay and CUDA graphs are tested with the modules that implement them.
"""

import inspect
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mmkernels import lowlevel, reference

SPACING = 2.5, 1.0, 1.5


@pytest.fixture
def sources(grid, device, make_smooth_noise):
    """(μ − 1, γ), or any field with that many channels."""
    return 0.3 * make_smooth_noise((2, 2 * len(grid) - 2, *grid)).to(device)


@pytest.mark.parametrize("name", lowlevel.__all__)
def test_function_documents_each_parameter_and_has_test(name):
    function = getattr(lowlevel, name)
    for parameter in inspect.signature(function).parameters:
        assert re.search(rf"^ +\**{parameter}: ", inspect.getdoc(function), re.MULTILINE)
    assert any(f"{name}(" in path.read_text("utf-8") for path in Path(__file__).parent.rglob("test_*.py"))


def test_padded_shape_contains_every_shape():
    assert lowlevel.get_padded_shape([(3, 9), (5, 4)]) == (5, 9)


@pytest.mark.parametrize("sigma", [None, (0.7, 0.0, 1.2)])
def test_resample_equals_blur_then_interpolation(sigma, sources, grid, assert_close_to_scale):
    sigma = sigma and sigma[-len(grid) :]
    target_grid = (3, 12, 4)[-len(grid) :]
    mode = "bilinear" if len(grid) == 2 else "trilinear"
    expected = F.interpolate(reference.blur(sources, sigma or 0), target_grid, mode=mode, align_corners=True)
    assert_close_to_scale(lowlevel.resample(sources, target_grid, sigma), expected)


def test_resample_with_infinite_sigma_is_mean(sources, grid, assert_close_to_scale):
    actual = lowlevel.resample(sources, [1] * len(grid), [math.inf] * len(grid))
    assert_close_to_scale(actual.flatten(2)[..., 0], sources.flatten(2).mean(2))


def test_evaluate_series_sums_cosines_and_sines(grid, device, make_node_coordinates, assert_close_to_scale):
    dimension = len(grid)
    mode = (2, 1, 3)[:dimension]
    cosine_axes = [(0, 1), ()] if dimension == 2 else [(0, 1, 2), (0,), (1,), (2,)]
    coefficients = torch.zeros(1, len(cosine_axes), *[4] * dimension, dtype=torch.float64, device=device)
    coefficients[0, :, *mode] = 1.5
    nodes = make_node_coordinates(grid, device)[0]
    phases = [math.pi * k * x / (n - 1) for k, x, n in zip(mode, nodes, grid, strict=True)]
    expected = [
        1.5 * math.prod(x.cos() if axis in axes else x.sin() for axis, x in enumerate(phases))
        for axes in cosine_axes
    ]
    assert_close_to_scale(lowlevel.evaluate_series(coefficients, grid)[0], torch.stack(expected))


def test_resample_and_series_adjoints_are_transposes(sources, grid, make_smooth_noise, assert_close_to_scale):
    target_grid = (6, 12, 4)[-len(grid) :]
    sigma = (0.7, 0.0, 1.2)[-len(grid) :]
    grad = make_smooth_noise((*sources.shape[:2], *target_grid), 1).to(sources)
    assert_close_to_scale(
        (lowlevel.resample(sources, target_grid, sigma) * grad).sum(),
        (sources * lowlevel.resample_adjoint(grad, grid, sigma)).sum(),
    )
    assert_close_to_scale(
        (lowlevel.evaluate_series(sources, target_grid) * grad).sum(),
        (sources * lowlevel.evaluate_series_adjoint(grad, grid)).sum(),
    )


@pytest.mark.parametrize(
    "name", ["resample", "resample_adjoint", "evaluate_series", "evaluate_series_adjoint"]
)
def test_grid_change_has_first_and_second_derivatives(name, sources, grid):
    def change_grid(x):
        return getattr(lowlevel, name)(x, [5] * len(grid))

    assert torch.autograd.gradcheck(change_grid, sources.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(change_grid, sources, fast_mode=True)


@pytest.mark.parametrize("boundary", ["slide", "dirichlet"])
def test_solve_div_curl_and_adjoint_equal_reference(
    boundary, solve_method, sources, grid, assert_close_to_scale
):
    spacing = SPACING[-len(grid) :]
    expected, pull_back = torch.func.vjp(
        lambda x: reference.solve_div_curl(x[:, :1] + 1, x[:, 1:], spacing=spacing, boundary=boundary),
        sources,
    )
    grad = expected.sin() + 1
    assert_close_to_scale(lowlevel.solve_div_curl(sources, spacing, boundary), expected)
    assert_close_to_scale(lowlevel.solve_div_curl_adjoint(grad, spacing, boundary), pull_back(grad)[0])


@pytest.mark.parametrize("keep_trajectory", [True, False])
@pytest.mark.parametrize("has_points", [True, False])
@pytest.mark.parametrize("integrator", ["rk4", "euler", "graded-rk4", "graded-rk2"])
def test_integrate_flow_and_adjoint_equal_reference(
    integrator, has_points, keep_trajectory, grid, device, operators, assert_close_to_scale
):
    v, mu, points = operators["flow-points"].make_arguments(device, grid, dtype=torch.float64)
    points = points if has_points else None

    def integrate_by_reference(v, mu):
        integrate = partial(reference.flow, v, mu, steps=3, integrator=integrator, points=points)
        displacements = [integrate(inverse=inverse) for inverse in (False, True)]
        return torch.cat([u.mT if has_points else u for u in displacements], 1)

    expected, pull_back = torch.func.vjp(integrate_by_reference, v, mu)
    arguments = v, mu, points.mT if has_points else None, 3, integrator
    displacement, trajectory = lowlevel.integrate_flow(*arguments, keep_trajectory=keep_trajectory)
    assert_close_to_scale(displacement, expected)
    assert trajectory.shape == (2, 2, 2 if keep_trajectory else 0, len(grid), expected[0, 0].numel())
    grad = expected.cos()
    assert_close_to_scale(lowlevel.integrate_flow_adjoint(grad, trajectory, *arguments), pull_back(grad))


def test_integrate_flow_and_adjoint_take_mu_from_sources(sources, grid):
    v = lowlevel.solve_div_curl(sources, SPACING[-len(grid) :], "slide")
    results = []
    for mu in sources, sources[:, :1] + 1:
        arguments = v, mu, None, 2, "rk4"
        displacement, trajectory = lowlevel.integrate_flow(*arguments, keep_trajectory=True)
        results.append((displacement, *lowlevel.integrate_flow_adjoint(displacement, trajectory, *arguments)))
    torch.testing.assert_close(*results)


def test_elementwise_kernels_equal_reference(sources):
    factors = sources.cos()
    assert torch.equal(lowlevel.multiply_elements(sources, factors), sources * factors)
    addend = factors[:, :1]
    expected = reference.add_to_first_channel(sources, addend)
    assert torch.equal(lowlevel.add_to_first_channel(sources, addend), expected)


def test_sample_image_equals_reference_warp(grid, device, operators, assert_close_to_scale):
    image, u = operators["warp-linear"].make_arguments(device, grid, dtype=torch.float64)
    assert_close_to_scale(lowlevel.sample_image(image, u), reference.warp(image, u))


def test_mark_folds_marks_lowest_corner_of_each_folded_cell(device):
    u = torch.zeros(1, 2, 5, 6, device=device)
    u[0, 1, 2, 2] = 1.5  # past the node (2, 3)
    assert lowlevel.mark_folds(u).nonzero().tolist() == [[0, 1, 2], [0, 2, 2]]


def test_mean_and_its_weights_follow_trapezoid_rule(sources, grid, assert_close_to_scale):
    expected = sources
    for size in reversed(grid):
        expected = torch.trapezoid(expected) / (size - 1)
    weights = lowlevel.make_mean_weights(grid, sources.dtype, sources.device)
    assert_close_to_scale((sources * weights).flatten(2).sum(2), expected)
    assert_close_to_scale(lowlevel.compute_mean(sources), expected[..., *[None] * len(grid)])


def test_validate_monitor_options_allows_cubic_only_for_its_bounds():
    lowlevel.validate_monitor_options((0.2, 8.0), "once", "cubic")
    with pytest.raises(ValueError, match="cubic activation"):
        lowlevel.validate_monitor_options((0.1, 8.0), "once", "cubic")


def test_limit_velocity_saturates_at_limit_and_keeps_small_values():
    velocity = torch.tensor([-1e3, 1e-4, 1e3])
    assert lowlevel.limit_velocity(velocity, 2.0).tolist() == pytest.approx([-2, 1e-4, 2])
    assert all(lowlevel.limit_velocity(velocity, limit) is velocity for limit in (None, 0))


def test_lock_device_excludes_other_threads_from_same_gpu_only():
    def try_lock(index):
        lock = lowlevel.lock_device(torch.device("cuda", index))
        is_acquired = lock.acquire(blocking=False)
        if is_acquired:
            lock.release()
        return is_acquired

    with lowlevel.lock_device(torch.device("cuda", 0)), ThreadPoolExecutor(1) as other_thread:
        assert try_lock(0)
        assert list(other_thread.map(try_lock, [0, 1])) == [False, True]
