import math
from functools import partial

import numpy as np
import pytest
import scipy.integrate
import scipy.ndimage
import torch

import mmkernels
from mmkernels import Flow, flow, reference

each_implementation = pytest.mark.parametrize("module", [mmkernels, reference], ids=["fused", "reference"])
each_direction = pytest.mark.parametrize("inverse", [False, True], ids=["forward", "inverse"])
MU = 1.6


@pytest.fixture
def make_linear_flow(device, make_node_coordinates):
    """Returns v, mu, points and their exact displacement, for V = A (x − centre).

    μ is constant, so interpolation is exact. The flow is exp(τA), where
    τ = ∫ dt / (t + (1 − t) μ) = log μ / (μ − 1).
    """

    def make_case(dimension, inverse):
        grid = (15, 21, 18)[:dimension]
        matrix = [[0.2, -0.9, 0.3], [0.8, -0.1, 0.2], [-0.4, 0.1, 0.3]]
        a = torch.tensor(matrix, dtype=torch.float64, device=device)[:dimension, :dimension]
        center = (a.new_tensor(grid) - 1) / 2
        v = ((make_node_coordinates(grid, device).movedim(1, -1) - center) @ a.T).movedim(-1, 1)
        offsets = make_node_coordinates((3,) * dimension, device).flatten(2).mT * 2.3 - 2
        motion = torch.linalg.matrix_exp(a * (-1 if inverse else 1) * math.log(MU) / (MU - 1))
        return v, torch.full_like(v[:, :1], MU), center + offsets, offsets @ motion.T - offsets

    return make_case


@each_implementation
@each_direction
@pytest.mark.parametrize("dimension", [2, 3])
def test_flow_of_linear_field_is_its_exponential(
    module, dimension, inverse, make_linear_flow, assert_close_to_scale
):
    v, mu, points, expected = make_linear_flow(dimension, inverse)
    assert_close_to_scale(module.flow(v, mu, steps=20, inverse=inverse, points=points), expected, 1e-6)


@each_direction
@pytest.mark.parametrize(
    ("integrator", "order"), [("euler", 1), ("rk4", 4), ("graded-rk4", 4), ("graded-rk2", 2)]
)
def test_flow_converges_at_integrator_order(integrator, order, inverse, make_linear_flow):
    v, mu, points, expected = make_linear_flow(3, inverse)
    coarse, fine = (
        (flow(v, mu, steps=steps, integrator=integrator, inverse=inverse, points=points) - expected).norm()
        for steps in (16, 32)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.1)


@each_direction
def test_graded_steps_are_more_accurate_where_mu_is_small(inverse, make_linear_flow):
    v, mu, points, _ = make_linear_flow(2, inverse)
    integrate = partial(flow, v / 4, torch.full_like(mu, 0.05), inverse=inverse, points=points)
    uniform, graded = (integrate(steps=4, integrator=x) - integrate(steps=400) for x in ("rk4", "graded-rk4"))
    assert graded.norm() < uniform.norm() / 5


@each_direction
def test_flow_equals_scipys_integrator(inverse, grid, device, operators, assert_close_to_scale):
    v, mu, points = operators["flow-points"].make_arguments("cpu", grid, 1, torch.float64)

    def compute_velocity(t, x):
        x = x.reshape(len(grid), -1)
        *velocity, local_mu = (
            scipy.ndimage.map_coordinates(field.numpy(), x, order=1, mode="nearest")
            for field in (*v[0], *mu[0])
        )
        return (np.stack(velocity) / (t + (1 - t) * local_mu)).ravel()

    start = points[0].T.numpy().ravel()
    time_span = (1, 0) if inverse else (0, 1)
    end = scipy.integrate.solve_ivp(compute_velocity, time_span, start, rtol=1e-10, atol=1e-10).y[:, -1]
    actual = flow(v.to(device), mu.to(device), steps=3000, inverse=inverse, points=points.to(device))
    assert_close_to_scale(actual[0].T.flatten(), end - start, 1e-6)


def test_flow_of_points_at_nodes_equals_dense_flow(
    grid, device, operators, make_node_coordinates, assert_close_to_scale
):
    v, mu = operators["flow-rk4"].make_arguments(device, grid)
    points = make_node_coordinates(grid, device).float().flatten(2).mT.expand(2, -1, -1)
    assert_close_to_scale(flow(v, mu, points=points), flow(v, mu).flatten(2).mT)


@pytest.mark.parametrize("point_count", [0, 1, 8, 33])
def test_flow_of_any_point_count_equals_reference(
    point_count, grid, device, operators, assert_close_to_scale
):
    operator = operators["flow-points"]
    v, mu, points = operator.make_arguments(device, grid, dtype=torch.float64)
    tensors = v, mu, points.repeat(1, 3, 1)[:, :point_count]
    # `add_` checks that autograd allows the result to be changed in place.
    actual = operator.run_with_gradients(tensors, lambda *tensors: operator(*tensors).add_(0))
    assert_close_to_scale(actual, operator.reference.run_with_gradients(tensors))


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize("integrator", ["rk4", "euler"])
@pytest.mark.parametrize("name", ["flow-rk4", "flow-points"])
def test_flow_in_both_directions_equals_separate_flows(
    name, integrator, steps, grid, device, operators, assert_close_to_scale
):
    operator = operators[name].with_options(steps=steps, integrator=integrator)
    tensors = operator.make_arguments(device, grid, dtype=torch.float64)

    def integrate_jointly(v, mu, points=None):
        return Flow.apply(v, mu, steps, integrator, None, points)[0]

    def integrate_separately(*tensors):
        displacements = [
            operator.with_options(inverse=inverse).reference(*tensors) for inverse in (False, True)
        ]
        return torch.cat(displacements, 2 if name == "flow-points" else 1)

    assert_close_to_scale(
        operator.run_with_gradients(tensors, integrate_jointly),
        operator.run_with_gradients(tensors, integrate_separately),
    )


def test_flow_of_zero_velocity_is_zero(grid, device, operators):
    v, mu = operators["flow-rk4"].make_arguments(device, grid)
    assert not flow(torch.zeros_like(v), mu).any()


def test_flow_keeps_trajectory_only_for_gradients(device, operators):
    v, mu = operators["flow-rk4"].make_arguments(device)
    assert Flow.apply(v, mu)[1].numel() == 0
    assert Flow.apply(v, mu.requires_grad_())[1].numel() == 9 * v.numel()
