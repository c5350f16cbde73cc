import pytest
import torch

from mmkernels import lowlevel


@pytest.fixture
def arguments(grid, device, make_smooth_noise):
    """Fields, and a constraint whose mask has the values 0 and 1 and some between."""
    fields = make_smooth_noise((2, 2 * len(grid) - 2, *grid)).tanh().to(device)
    freedom = (0.5 + make_smooth_noise((2, 1, *grid), 1)).clamp(0, 1).to(device)
    return fields, torch.cat([freedom, freedom / freedom.sum(tuple(range(1, fields.ndim)), keepdim=True)], 1)


def test_constrained_mu_is_positive_with_mean_1_and_is_1_inside_the_mask(arguments):
    fields, constraint = arguments
    result = lowlevel.constrain_mu(fields, constraint)
    is_inside = constraint[:, 0] == 0
    assert is_inside.any()
    assert not result[:, 0][is_inside].any()
    assert result[:, 0].min() > -1
    assert result[:, 0].flatten(1).mean(1).abs().max() < 1e-12
    assert torch.equal(result[:, 1:], fields[:, 1:])


def test_constraint_adjoint_predicts_the_change_of_the_result(arguments, make_smooth_noise):
    fields, constraint = arguments
    grad, step = (make_smooth_noise(fields.shape, seed).to(fields) for seed in (2, 3))
    high, low = (lowlevel.constrain_mu(fields + h * step, constraint) for h in (1e-6, -1e-6))
    actual = (lowlevel.constrain_mu_adjoint(grad, fields, constraint) * step).sum()
    torch.testing.assert_close(actual, (grad * (high - low)).sum() / 2e-6, rtol=1e-6, atol=0)
