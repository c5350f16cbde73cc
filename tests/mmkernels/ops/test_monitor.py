import math

import pytest
import torch

from mmkernels import monitor

SCALINGS = ["centered", "balanced", "once", "iterative", "none"]
each_scaling = pytest.mark.parametrize("scaling", SCALINGS)
each_activation = pytest.mark.parametrize("activation", ["sigmoid", "cubic", "elu"])


def compute_trapezoid_mean(mu):
    for n in reversed(mu.shape[2:]):
        mu = torch.trapezoid(mu) / (n - 1)
    return mu


@pytest.fixture
def raw(grid, device, make_smooth_noise):
    """Items that are mostly above zero, mostly below, and saturated at both bounds."""
    noise = make_smooth_noise((3, 1, *grid)).to(device)
    return torch.stack([noise[0] + 0.5, noise[1] - 1, 8 * noise[2]])


@pytest.mark.parametrize("bounds", [(0.2, 8.0), (0.05, 8.0), (0.9, 1.05)])
def test_sigmoid_activation_equals_shifted_sigmoid(bounds, raw, assert_close_to_scale):
    low, high = bounds
    expected = low + (high - low) * torch.sigmoid(raw + math.log((1 - low) / (high - 1)))
    assert_close_to_scale(monitor(raw, bounds=bounds, scaling="none"), expected)


def test_cubic_activation_equals_published_polynomial(raw, assert_close_to_scale):
    x = torch.sigmoid(raw) + 0.5  # Buhr (2024), equation 4.10
    assert_close_to_scale(
        monitor(raw, scaling="none", activation="cubic"), 152 / 15 * x**3 - 18 * x**2 + 163 / 15 * x - 2
    )


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scaling", ["centered", "balanced", "iterative", "none"])
def test_mu_keeps_its_bounds(scaling, activation, dtype, raw):
    mu = monitor(
        torch.cat([raw, 1e30 * raw, math.inf * raw]).to(dtype), scaling=scaling, activation=activation
    )
    assert ((mu >= 0.2) & (mu <= 8)).all()


@each_activation
@pytest.mark.parametrize(
    ("scaling", "tolerance"), [("centered", 1e-12), ("balanced", 1e-12), ("once", 1e-12), ("iterative", 1e-6)]
)
def test_mu_has_mean_one(scaling, tolerance, activation, raw, assert_close_to_scale):
    assert_close_to_scale(
        compute_trapezoid_mean(monitor(raw, scaling=scaling, activation=activation)),
        torch.ones(3, 1),
        tolerance,
    )


def test_scaling_once_divides_by_mean(raw, assert_close_to_scale):
    unscaled = monitor(raw, scaling="none")
    assert_close_to_scale(
        monitor(raw, scaling="once").flatten(1), unscaled.flatten(1) / compute_trapezoid_mean(unscaled)
    )


def test_balanced_scaling_shrinks_only_larger_side(raw, assert_close_to_scale):
    balanced = monitor(raw, scaling="balanced")
    for unscaled, mu in zip(monitor(raw, scaling="none").split(1), balanced.split(1), strict=True):
        is_on_larger_side = (unscaled > 1) == (compute_trapezoid_mean(unscaled).item() > 1)
        factors = ((mu - 1) / (unscaled - 1))[is_on_larger_side]
        assert_close_to_scale(mu[~is_on_larger_side], unscaled[~is_on_larger_side])
        assert_close_to_scale(factors, factors[0].expand_as(factors))
        assert 0 < factors[0] < 1


def test_balanced_scaling_flattens_field_of_one_sign(raw):
    assert (monitor(torch.cat([raw.abs(), -raw.abs()]), scaling="balanced") == 1).all()


@pytest.mark.parametrize("offset", [-100, 100])
def test_default_scaling_is_independent_of_offset(offset, raw, operators, assert_close_to_scale):
    centered = raw - compute_trapezoid_mean(raw).view(-1, *[1] * (raw.ndim - 1))
    mu, grad = operators["monitor"].run_with_gradients([raw + offset])
    assert_close_to_scale(mu, monitor(centered, scaling="balanced"))
    assert grad.all()


def test_elu_activation_is_linear_above_zero_and_exponential_below(raw, assert_close_to_scale):
    expected = torch.where(raw > 0, 1 + raw, 0.2 + 0.8 * torch.exp(raw / 0.8)).clamp(max=8)
    assert_close_to_scale(monitor(raw, scaling="none", activation="elu"), expected)


@each_scaling
@each_activation
def test_zero_gives_exactly_one_and_finite_gradient(scaling, activation, raw):
    zero = torch.zeros_like(raw, dtype=torch.float32, requires_grad=True)
    mu = monitor(zero, scaling=scaling, activation=activation)
    (grad,) = torch.autograd.grad(mu, zero, raw.float())
    assert (mu == 1).all()
    assert (grad.isfinite() & (grad != 0)).all()


@each_scaling
@each_activation
def test_gradient_equals_finite_differences(scaling, activation, raw):
    assert torch.autograd.gradcheck(
        lambda x: monitor(x, scaling=scaling, activation=activation), raw.requires_grad_(), fast_mode=True
    )


@each_scaling
@each_activation
def test_nan_propagates_only_within_its_item(scaling, activation, raw):
    raw[1].view(-1)[5] = math.nan
    mu = monitor(raw, scaling=scaling, activation=activation)
    assert mu.isnan().flatten(1).any(1).tolist() == [False, True, False]
