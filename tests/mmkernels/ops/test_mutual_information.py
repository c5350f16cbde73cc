"""The kernels of mutual information against closed forms and autograd. `test_testing` has the references."""

import torch

from mmkernels import lowlevel, reference, testing

BIN_COUNT = 9


def make_arguments(kernel, grid, device):
    return [x.double() for x in testing.make_arguments(kernel, (2, *grid), device)[0]]


def test_histogram_has_the_weighted_moments_of_target_and_warped_image(grid, device, assert_close_to_scale):
    """Both Parzen windows sum to 1, and reproduce linear functions."""
    pairs, texels, weights, displacement, scales = arguments = make_arguments(
        "compute_histogram", grid, device
    )
    histogram = lowlevel.compute_histogram(*arguments, BIN_COUNT)
    bins = torch.arange(BIN_COUNT).to(pairs)
    targets = bins[:, None] / (BIN_COUNT - 1)
    warped_values = (bins - 1) / (BIN_COUNT - 3)
    moments = reference.compute_moments(pairs, texels, weights, displacement, scales).flatten(2).sum(2)
    assert_close_to_scale(histogram.sum((2, 3)), weights.flatten(1).sum(1, keepdim=True).expand(-1, 2))
    assert_close_to_scale((histogram * warped_values).sum((2, 3)), moments[:, ::3])
    assert_close_to_scale((histogram * warped_values * targets).sum((2, 3)), moments[:, 2::3])


def test_histogram_of_non_finite_and_unnormalized_images_stays_within_its_bins(grid, device):
    pairs, _, weights, displacement, scales = make_arguments("compute_histogram", grid, device)
    pairs = 100 * (pairs - 0.5)
    pairs[:, :, 1] = torch.nan
    texels = lowlevel.make_image_texels(pairs, None)
    histogram = lowlevel.compute_histogram(pairs, texels, weights, displacement, scales, BIN_COUNT)
    torch.testing.assert_close(histogram.sum((1, 2, 3)), 2 * weights.flatten(1).sum(1))


def test_information_adjoint_equals_autograd_up_to_a_constant_in_each_row(device, assert_close_to_scale):
    histogram, factors = make_arguments("compute_information_adjoint", (4, 4), device)
    pseudocount, factor = factors[..., None, None].split(1, 1)

    def compute_information(histogram):
        joint = histogram + pseudocount
        return (
            factor * joint * (joint / joint.sum(2, keepdim=True) / joint.sum(3, keepdim=True)).log()
        ).sum()

    expected = torch.func.grad(compute_information)(histogram)
    assert_close_to_scale(lowlevel.compute_information_adjoint(histogram, factors).diff(), expected.diff())


def test_histogram_adjoint_equals_autograd_for_linear_images(
    grid, device, make_node_coordinates, assert_close_to_scale
):
    """There the smoothed image gradient is exact, away from the cells at the boundary."""
    _, _, weights, displacement, _, grad = make_arguments("compute_histogram_adjoint", grid, device)
    nodes = make_node_coordinates(grid, device)
    ramp = nodes.sum(1, keepdim=True) / sum(grid)
    pairs = torch.cat([ramp, 1 - ramp], 1).expand(2, -1, *grid)
    texels = lowlevel.make_image_texels(pairs, None)
    inner_lengths = nodes.new_tensor(grid * 2).view(-1, *[1] * len(grid)) - 3
    displacement = (1 + inner_lengths * displacement.sigmoid() - torch.cat([nodes, nodes], 1)) / 2
    scales = nodes.new_full((2, len(grid)), 2)

    def compute_loss(displacement):
        return (grad * reference.compute_histogram(pairs, texels, weights, displacement, scales, 7)).sum()

    actual = lowlevel.compute_histogram_adjoint(pairs, texels, weights, displacement, scales, grad)
    assert_close_to_scale(actual, torch.func.grad(compute_loss)(displacement))
