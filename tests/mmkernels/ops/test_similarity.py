"""The loss kernels against their references, and the references against autograd."""

import inspect

import pytest
import torch

from mmkernels import lowlevel, reference, testing

each_kernel = pytest.mark.parametrize("kernel", testing.LOSS_KERNELS)
each_implementation = pytest.mark.parametrize("module", [lowlevel, reference], ids=["fused", "reference"])


def make_arguments(kernel, grid, device, dtype=torch.float64):
    return [x.to(dtype) for x in testing.make_arguments(kernel, (3, *grid), device)[0]]


@each_kernel
def test_reference_has_same_signature(kernel):
    expected, actual = (inspect.signature(getattr(module, kernel)) for module in (reference, lowlevel))
    assert actual.replace(parameters=[x for x in actual.parameters.values() if x.name != "grids"]) == expected


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("grid", [(3, 3), (7, 10), (33, 49), (4, 5, 7), (9, 13, 17)], ids=str)
def test_kernel_equals_reference(kernel, grid, dtype, device, assert_close_to_scale):
    expected = getattr(reference, kernel)(*make_arguments(kernel, grid, device))
    assert all(x.abs().max() > 0.1 for x in (expected if isinstance(expected, tuple) else [expected]))
    assert_close_to_scale(getattr(lowlevel, kernel)(*make_arguments(kernel, grid, device, dtype)), expected)


@pytest.mark.parametrize("slice_axis", [None, 0])
@pytest.mark.parametrize("shift", [0, 1, -0.5, -1, 2.25, 100])
def test_moments_adjoint_equals_reference_at_nodes_and_beyond_grid(
    shift, slice_axis, grid, device, assert_close_to_scale
):
    pairs, _, weights, displacement, factors, grad = make_arguments("compute_moments_adjoint", grid, device)
    texels = lowlevel.make_image_texels(pairs, slice_axis)
    arguments = pairs, texels, weights, torch.full_like(displacement, shift), torch.ones_like(factors), grad
    actual = lowlevel.compute_moments_adjoint(*arguments)
    assert_close_to_scale(actual, reference.compute_moments_adjoint(*arguments))


@each_implementation
@pytest.mark.parametrize("sign", [1, -1])
def test_correlation_of_linearly_related_images_is_their_sign(module, sign, grid, device):
    pairs, _, weights, *_ = make_arguments("compute_moments", grid, device)
    pairs[:, 1] = 3 * sign * pairs[:, 0] + 1
    moments, squared_errors = module.compute_warped_moments(pairs.flip(1), pairs, weights)
    torch.testing.assert_close(squared_errors[:, :1], weights * pairs.diff(dim=1).square())
    window_moments, window_weights = (reference.blur(x, 2.0) for x in (moments, weights))
    windows = module.make_windows(window_moments, window_weights, pairs.new_tensor([[2, 0, 1e-6]] * 3))
    expected = 2 * sign * window_weights.expand_as(pairs)
    torch.testing.assert_close(module.compute_correlation(window_moments, windows), expected)


def test_correlation_adjoint_equals_reference_for_negative_variance(grid, device, assert_close_to_scale):
    moments, windows = make_arguments("compute_correlation_adjoint", grid, device)
    moments[:, 1::3] = 0
    actual = lowlevel.compute_correlation_adjoint(moments, windows)
    assert_close_to_scale(actual, reference.compute_correlation_adjoint(moments, windows))


@each_implementation
def test_moments_are_weighted_products_of_warped_image_and_target(
    module, grid, device, assert_close_to_scale
):
    pairs, _, weights, displacement, factors = arguments = make_arguments("compute_moments", grid, device)
    fixed, moving = pairs.split(1, 1)
    forward, inverse = (u * factors[:, :-1, *[None] * len(grid)] for u in displacement.chunk(2, 1))
    directions = (reference.warp(moving, forward), fixed), (reference.warp(fixed, inverse), moving)
    expected = torch.cat([weights * x for w, t in directions for x in (w, w * w, w * t)], 1)
    assert_close_to_scale(module.compute_moments(*arguments), expected)


@each_implementation
def test_correlation_adjoint_equals_autograd(module, grid, device, assert_close_to_scale):
    moments, windows = make_arguments("compute_correlation_adjoint", grid, device)
    inverse_weight, target_mean, coefficient, epsilon = windows.unbind(2)

    def compute_loss(moments):
        mean, mean_square, mean_product = (moments[:, k::3] * inverse_weight for k in range(3))
        covariance = mean_product - mean * target_mean
        return (coefficient * covariance / (mean_square - mean**2 + epsilon).sqrt()).sum()

    expected = torch.func.grad(compute_loss)(moments)
    assert_close_to_scale(module.compute_correlation_adjoint(moments, windows), expected)


@each_implementation
def test_moments_adjoint_equals_autograd_for_linear_images(
    module, grid, device, make_node_coordinates, assert_close_to_scale
):
    """There the smoothed gradient is exact, away from the cells at the boundary."""
    _, _, weights, displacement, factors, grad = make_arguments("compute_moments_adjoint", grid, device)
    nodes = make_node_coordinates(grid, device)
    image_gradients = nodes.new_tensor([[0.3, -0.2, 0.5], [-0.1, 0.4, 0.2]])[:, : len(grid)]
    pairs = torch.einsum("ck,bk...->bc...", image_gradients, nodes).expand(len(weights), -1, *grid)
    texels = lowlevel.make_image_texels(pairs, None)
    inner_lengths = nodes.new_tensor(grid * 2).view(-1, *[1] * len(grid)) - 3
    positions = 1 + inner_lengths * displacement.sigmoid()
    scales = factors[:, :-1].repeat(1, 2)[..., *[None] * len(grid)]
    displacement = (positions - torch.cat([nodes, nodes], 1)) / scales

    def compute_loss(displacement):
        moments = reference.compute_moments(pairs, texels, weights, displacement, factors)
        squared_error = moments[:, 1::3] - 2 * moments[:, 2::3]  # without its constant term
        return (grad * moments).sum() + factors[:, -1] @ squared_error.flatten(1).sum(1)

    actual = module.compute_moments_adjoint(pairs, texels, weights, displacement, factors, grad)
    assert_close_to_scale(actual, torch.func.grad(compute_loss)(displacement))


@pytest.mark.parametrize(("slice_axis", "expected"), [(None, [0, 2, 4, 0]), (0, [0.5, 2, 4, 2.5])])
def test_image_texels_hold_central_differences_then_image(
    slice_axis, expected, device, make_node_coordinates
):
    images = make_node_coordinates((4, 3), device) ** 2
    texels = lowlevel.make_image_texels(images, slice_axis)
    assert texels[0, 0, :, 1, 0].tolist() == expected
    assert texels[0, 1, 1, :, 1].tolist() == [0, 2, 0]
    assert torch.equal(texels[..., 2], images)
    assert not texels[..., 3].any()
