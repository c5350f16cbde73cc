"""Mutual information, MIND and their sum: closed forms, invariances, and registration across contrasts."""

import math

import numpy as np
import pytest
import torch

import mmreg
from mmreg.config.registry import CROSS_CONTRAST_LOSSES
from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.labels import LV
from mmreg.core.lattice import Lattice
from mmreg.losses.mind import compute_descriptors, make_mind_loss
from mmreg.losses.mutual_information import MutualInformationLoss

CONFIG = LossConfig(window_sigma=4.0)


def make_pairs(fixed, moving, slice_axis=None):
    images = torch.stack([fixed, moving])[None]
    return ImagePairs(
        images, torch.ones_like(images[:, :1]), Lattice(fixed.shape, (1.0,) * fixed.ndim, slice_axis)
    )


def test_mutual_information_is_log_2_for_inverted_halves_and_0_for_independent_ones(device):
    left_half = (torch.arange(20, device=device) < 10).double().expand(20, 20)
    inverted = MutualInformationLoss(make_pairs(left_half, 1 - left_half), CONFIG)
    independent = MutualInformationLoss(make_pairs(left_half, left_half.T), CONFIG)
    assert inverted.compute_initial_value().item() == pytest.approx(-math.log(2), abs=0.04)  # the pseudocount
    assert independent.compute_initial_value().item() == pytest.approx(0, abs=0.04)


def test_mind_ignores_inversion_but_not_a_shift(device):
    image = torch.rand(12, 14, generator=torch.Generator().manual_seed(0)).to(device)
    assert make_mind_loss(make_pairs(image, 1 - image), CONFIG).compute_initial_value() < 1e-10
    assert make_mind_loss(make_pairs(image, image.roll(1, 0)), CONFIG).compute_initial_value() > 0.05


@pytest.mark.parametrize(("slice_axis", "neighbor_count"), [(None, 6), (0, 4)])
def test_mind_descriptor_is_1_along_an_edge_and_lower_across_it(device, slice_axis, neighbor_count):
    ramp = torch.linspace(0, 1, 15, device=device).expand(5, 6, 15)
    descriptors = compute_descriptors(make_pairs(ramp, ramp, slice_axis), 1e-12)[0, :neighbor_count, 2, 3, 7]
    expected = [1] * (neighbor_count - 2) + [math.exp(-neighbor_count / 2)] * 2
    assert descriptors.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("grid", [((64, 72), (2.0, 2.0)), ((6, 40, 44), (12.0, 3.0, 3.5))], ids=["2d", "3d"])
@pytest.mark.parametrize("loss", CROSS_CONTRAST_LOSSES)
def test_loss_registers_inverted_contrast_without_flags(make_heart_pair, device, grid, loss):
    pair = make_heart_pair(*grid)
    result = mmreg.register(pair.fixed, -pair.moving, pair.spacing, loss=loss, device=device)
    before, after = (
        np.count_nonzero((labels == LV) != (pair.fixed_labels == LV))
        for labels in (pair.moving_labels, result.warp_labels(pair.moving_labels))
    )
    assert after < before / 2
    assert not result.flags
    assert result.contrast_evidence is None
