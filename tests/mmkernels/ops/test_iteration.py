"""The kernels of the monitor function and of Adam, against `monitor`, autograd and a recurrence."""

import math

import pytest
import torch

import mmkernels
from mmkernels import lowlevel

BOUNDS = (0.02, 4.0), (0.5, 1.5)


@pytest.fixture
def raw(grid, device, make_smooth_noise):
    return 3 * make_smooth_noise((2, 2 * len(grid) - 2, *grid)).to(device)


def test_apply_monitor_and_adjoint_equal_monitor_with_bounds_of_each_item(raw, assert_close_to_scale):
    def compute_fields(raw):
        items = zip(raw[:, None, :1], BOUNDS, strict=True)
        mu = torch.cat([mmkernels.monitor(x, bounds=bounds, scaling="once") for x, bounds in items])
        return torch.cat([mu - 1, raw[:, 1:]], 1)

    expected, pull_back = torch.func.vjp(compute_fields, raw)
    fields, derivative = lowlevel.apply_monitor(raw, raw.new_tensor(BOUNDS))
    assert_close_to_scale(fields, expected)
    assert_close_to_scale(
        lowlevel.apply_monitor_adjoint(raw.cos(), fields, derivative), *pull_back(raw.cos())
    )


def test_apply_monitor_gives_exact_identity_for_zero(raw):
    fields, _ = lowlevel.apply_monitor(torch.zeros_like(raw).float(), raw.new_tensor(BOUNDS).float())
    assert not fields.any()


@pytest.mark.parametrize("value", [1e30, -math.inf, math.nan])
def test_apply_monitor_saturates_and_keeps_nan_in_its_item(raw, value):
    raw = raw.float()
    raw[0].view(-1)[3] = value
    fields, derivative = lowlevel.apply_monitor(raw, raw.new_tensor(BOUNDS))
    for output in fields, derivative:
        assert output.isfinite().flatten(1).all(1).tolist() == [not math.isnan(value), True]


def test_apply_monitor_has_mean_one_on_large_grid_in_float32(device):
    raw = torch.linspace(-9, 14, 2 * 1500 * 1400, device=device).view(1, 2, 1500, 1400)
    fields, _ = lowlevel.apply_monitor(raw, raw.new_tensor(BOUNDS[:1]))
    assert lowlevel.compute_mean(fields[:, :1].double()).abs() < 1e-6


@pytest.mark.parametrize("is_shared", [False, True])
def test_step_adam_follows_its_recurrence(raw, is_shared, assert_close_to_scale):
    count = raw[0].numel()
    actual = raw.clone()
    moments = (
        torch.zeros_like(raw),
        raw.new_zeros(2, lowlevel.count_partial_sums(count) if is_shared else count),
    )
    expected = raw.flatten(1)
    rates = raw.new_tensor([[0.1], [0.0]])
    hyperparameters = torch.cat([rates, raw.new_tensor([0.8, 0.9, 1e-6]).expand(2, 3)], 1)
    first = second = 0
    for _ in range(3):
        lowlevel.step_adam(actual, actual.sin(), *moments, hyperparameters, is_shared=is_shared)
        grad = expected.sin()
        first = 0.8 * first + 0.2 * grad
        second = 0.9 * second + 0.1 * (grad.square().sum(1, keepdim=True) if is_shared else grad.square())
        expected = expected - rates * (0.8 * first + 0.2 * grad) / (second + 1e-6).sqrt()
    assert_close_to_scale(actual.flatten(1), expected)
    assert torch.equal(actual[1], raw[1])
