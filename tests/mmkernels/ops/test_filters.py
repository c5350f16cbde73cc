import math

import numpy as np
import pytest
import scipy.ndimage
import torch

import mmkernels
from mmkernels import blur, lncc, reference

each_implementation = pytest.mark.parametrize("module", [mmkernels, reference], ids=["fused", "reference"])


@each_implementation
@pytest.mark.parametrize("sigma", [0, 0.1, 0.7, 3, 20, [0, 1.3, 0], [2.0, 0, 0.5]], ids=str)
def test_blur_equals_scipys_gaussian_filter(
    module, sigma, grid, device, make_smooth_noise, assert_close_to_scale
):
    sigma = sigma[-len(grid) :] if isinstance(sigma, list) else sigma
    image = make_smooth_noise((2, 3, *grid))
    expected = scipy.ndimage.gaussian_filter(image.numpy(), sigma, mode="nearest", axes=range(2, image.ndim))
    assert_close_to_scale(module.blur(image.to(device), sigma), expected)


@each_implementation
def test_lncc_is_correlation_in_gaussian_window(module, grid, device, operators, assert_close_to_scale):
    def blur_window(x):
        return scipy.ndimage.gaussian_filter(x, 1.5, mode="nearest", axes=range(2, x.ndim))

    def compute_covariance(x, y):
        return blur_window(x * y) - blur_window(x) * blur_window(y)

    tensors = operators["lncc"].make_arguments(device, grid, dtype=torch.float64)
    a, b = (x.cpu().numpy() for x in tensors)
    expected = compute_covariance(a, b) / np.sqrt(
        (compute_covariance(a, a) + 1e-5) * (compute_covariance(b, b) + 1e-5)
    )
    assert_close_to_scale(module.lncc(*tensors, 1.5), expected)


@pytest.mark.parametrize("gain", [3, -2])
def test_lncc_ignores_gain_and_offset(gain, grid, device, make_smooth_noise, assert_close_to_scale):
    a = make_smooth_noise((2, 1, *grid)).float().to(device)
    assert_close_to_scale(lncc(a, gain * a + 1000, 2), torch.full_like(a, math.copysign(1, gain)), 1e-3)


@pytest.mark.parametrize("intensity", [0, 1, 4000])
def test_lncc_and_its_gradient_are_finite_on_flat_regions(intensity, device, operators):
    operator = operators["lncc"]
    a, b = operator.make_arguments(device, (12, 60))
    a[0] = a[1, ..., :30] = b[1, ..., :40] = intensity
    correlation, *grads = operator.run_with_gradients([a, b])
    assert correlation[0].abs().max() < 1e-3
    assert correlation.abs().max() <= 1
    assert all(grad.isfinite().all() for grad in grads)


def test_blur_with_zero_sigma_returns_copy(device):
    image = torch.ones(1, 1, 3, 3, device=device)
    assert blur(image, 0).data_ptr() != image.data_ptr()


def test_blur_far_wider_than_the_grid_averages_the_edges(device):
    image = torch.arange(500.0, device=device).square().expand(1, 1, 3, 500)
    torch.testing.assert_close(
        mmkernels.blur(image, (0, 1e12)), torch.full_like(image, 499**2 / 2), rtol=1e-3, atol=0
    )
