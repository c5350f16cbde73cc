import pytest
import torch

from mmreg.losses.dice import compute_dice_loss


def test_dice_loss_is_zero_at_the_true_motion_and_ignores_a_structure_that_one_image_lacks():
    masks = torch.zeros(1, 2, 2, 32, 32)
    displacement = torch.zeros(1, 4, 32, 32)
    masks[0, 0, 0, 4:16, 4:16] = 1
    masks[0, 1, 0, 10:22, 4:16] = 1
    masks[0, 0, 1, 24:, 24:] = 1  # a structure of the fixed image only
    weights = torch.ones(1, 1, 32, 32)
    assert compute_dice_loss(masks, weights, displacement).item() == pytest.approx(144 / (288 + 20))
    displacement[0, 0] = 6
    displacement[0, 2] = -6
    assert compute_dice_loss(masks, weights, displacement).item() == pytest.approx(0, abs=1e-6)


def test_dice_loss_ignores_voxels_of_zero_weight():
    masks = torch.zeros(1, 2, 1, 6, 8, 8)
    weights = torch.ones(1, 1, 6, 8, 8)
    masks[:, :, :, 2:4] = 1
    masks[:, 0, :, :2] = 1
    weights[:, :, :2] = 0
    assert compute_dice_loss(masks, weights, torch.zeros(1, 6, 6, 8, 8)).item() < 1e-6
