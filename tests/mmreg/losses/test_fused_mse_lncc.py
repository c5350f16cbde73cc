import torch

import mmkernels
from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.losses.fused_mse_lncc import make_lncc_loss, make_mse_lncc_loss, make_mse_loss

CONFIG = LossConfig(window_sigma=4.0)


def make_smooth_noise(lattice, channel_count, seed, device, sigma=6.0):
    noise = torch.randn(2, channel_count, *lattice.shape, generator=torch.Generator().manual_seed(seed))
    field = mmkernels.blur(noise.double(), [sigma / h for h in lattice.spacing])
    return (field / field.std()).to(device)


def make_masked_pairs(lattice, device):
    weights = (make_smooth_noise(lattice, 1, 1, device) > -0.5).double()
    return ImagePairs(0.5 + 0.2 * make_smooth_noise(lattice, 2, 0, device), weights, lattice)


def test_mse_is_the_mean_over_the_mask_in_both_directions(device):
    lattice = Lattice((41, 50), (1.5, 1.2))
    pairs = make_masked_pairs(lattice, device)
    displacement = make_smooth_noise(lattice, 4, 3, device)
    fixed, moving = pairs.images.split(1, 1)
    forward, inverse = displacement.chunk(2, 1)
    errors = (mmkernels.reference.warp(moving, forward) - fixed) ** 2
    errors += (mmkernels.reference.warp(fixed, inverse) - moving) ** 2
    expected = (errors / 2 * pairs.weights).sum((1, 2, 3)) / pairs.weights.sum((1, 2, 3))
    torch.testing.assert_close(make_mse_loss(pairs, CONFIG).compute_value(displacement), expected)


def test_lncc_loss_is_the_mean_of_the_lncc_operator(device):
    lattice = Lattice((90, 90), (1.0, 1.0))
    images = make_smooth_noise(lattice, 2, 0, device, 2.0) + 2 * make_smooth_noise(lattice, 1, 1, device, 2.0)
    loss = make_lncc_loss(ImagePairs(images, torch.ones_like(images[:, :1]), lattice), CONFIG)
    expected = -mmkernels.lncc(*images.split(1, 1), 4.0).mean((1, 2, 3))
    torch.testing.assert_close(loss.compute_initial_value(), expected, rtol=0.02, atol=0)


def test_gradient_is_zero_for_a_voxel_that_has_left_a_stack(device):
    stack = Lattice((16, 26, 29), (3.2, 1.5, 1.5), 0)
    displacement = torch.zeros(2, 6, *stack.shape, dtype=torch.float64, device=device)
    compute_gradient = make_mse_lncc_loss(make_masked_pairs(stack, device), CONFIG).make_gradient(stack)
    assert compute_gradient(displacement)[:, 0, 0].any()
    displacement[:, 0] = -1.5
    assert not compute_gradient(displacement)[:, 0, 0].any()
