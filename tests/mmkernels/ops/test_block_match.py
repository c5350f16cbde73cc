import pytest
import torch

from mmkernels import lowlevel


@pytest.fixture
def image(grid, device):
    """Smooth, with a variance in each block that is far above the kernel's ε."""
    noise = torch.randn(1, 1, *(3 * n for n in grid), generator=torch.Generator().manual_seed(0))
    return lowlevel.resample(5 * noise.to(device, torch.float64), noise.shape[2:], [1.0] * len(grid))


def match_with_shift(fixed, moving, shift):
    dimension = fixed.ndim - 2
    matrices = torch.eye(dimension, dimension + 1).to(fixed)
    matrices[-1, -1] = shift
    return lowlevel.match_blocks(fixed, moving, matrices[None], 4, [3] * dimension)[0].flatten(1)


@pytest.mark.parametrize("gain", [1, -3])
def test_match_blocks_is_perfect_and_stationary_under_a_linear_change_of_contrast(image, gain):
    weights, squared_correlations, gradient, *_ = match_with_shift(image, gain * image + 1, 0)
    assert weights.min() > 0.99
    assert squared_correlations.min() > 0.9999
    assert gradient.abs().max() < 1e-4


def test_match_blocks_step_recovers_a_small_shift(image):
    dimension = image.ndim - 2
    terms = match_with_shift(image, image, 0.02).sum(1)
    step = torch.linalg.solve(terms[2 + dimension :].view(dimension, dimension), terms[2 : 2 + dimension])
    assert step.tolist() == pytest.approx([0] * (dimension - 1) + [0.02], abs=2e-3)


@pytest.mark.parametrize(("shift", "value"), [(1e9, 1), (0, torch.nan), (torch.nan, 1)])
def test_match_blocks_is_zero_without_data(image, shift, value):
    assert not match_with_shift(image, value * image, shift).any()
