"""The prior on the descent of the base: where it applies, its symmetries, and its effect on `register`."""

from functools import cache

import numpy as np
import pytest
import torch

import mmreg
from mmkernels.lowlevel import PerItem
from mmreg.config.resolved import LossConfig
from mmreg.config.settings import Settings
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.lattice import Lattice
from mmreg.core.normalization import normalize_pairs
from mmreg.core.padding import concatenate_padded
from mmreg.losses.base_descent import estimate_descent_prior
from mmreg.losses.fused_mse_lncc import make_mse_loss
from mmreg.phantom import Phantom
from mmreg.solver.resolve import resolve_settings

SPACING = 10.0, 3.0, 3.0


@cache
def make_phantom():
    return Phantom((9, 64, 64), SPACING, noise=0.01)


def make_images():
    """Return end diastole and end systole, with the base at the first slice."""
    phantom = make_phantom()
    return np.stack([phantom.image(0), phantom.image(phantom.es_frame)])


def make_pairs(images, spacing=SPACING, device="cpu"):
    fixed, moving = torch.tensor(images.copy(), dtype=torch.float32, device=device)[:, None]
    return ImagePairs(
        *normalize_pairs(fixed, moving, None), Lattice.from_image(images.shape[1:], spacing, 1.4)
    )


def compute_slopes(images, spacing=SPACING):
    return estimate_descent_prior(make_pairs(images, spacing)).slopes[0, 0]


def test_prior_pulls_the_base_of_an_off_center_heart_toward_the_apex(device):
    images = np.concatenate(
        [make_images(), make_images()[[0, 0]], make_images()[[0, 0]]], 3
    )  # two are static
    prior = estimate_descent_prior(make_pairs(images, device=device))
    slopes = prior.slopes[0, 0]
    assert prior.strength.item() > 0.5
    assert slopes[0, 13, 13] < slopes[4, 13, 13] < slopes[-1, 13, 13] == 0
    assert slopes[..., -1].abs().max() < 1e-3 * slopes.abs().max()


def test_prior_follows_the_order_of_the_phases_the_slices_and_the_axes():
    images = make_images()
    expected = compute_slopes(images)
    torch.testing.assert_close(-compute_slopes(images[::-1]), expected)
    torch.testing.assert_close(-compute_slopes(images[:, ::-1]).flip(0), expected)
    torch.testing.assert_close(compute_slopes(np.moveaxis(images, 1, 3), (3, 3, 10)).movedim(2, 0), expected)


@pytest.mark.parametrize(
    "make_moving", [np.copy, np.sqrt, lambda x: np.roll(x, 2, 2)], ids=["identical", "gamma", "shifted"]
)
def test_prior_is_off_without_a_contraction(make_moving):
    fixed = make_images()[0]
    prior = estimate_descent_prior(make_pairs(np.stack([fixed, make_moving(fixed)])))
    assert not prior.slopes.any()
    assert (prior.weights == 1).all()


def test_padding_of_a_batch_does_not_change_the_prior():
    items = [make_pairs(make_images()), make_pairs(make_images()[:, :7, 4:, 6:], (11, 2.8, 2.8))]
    lattice = Lattice.from_geometries(PerItem(tuple(x.lattice for x in items), (0, 1)))
    batch = ImagePairs(
        concatenate_padded([x.images for x in items]), concatenate_padded([x.weights for x in items]), lattice
    )
    expected = concatenate_padded([estimate_descent_prior(x).slopes for x in items])
    assert expected[1].any()
    torch.testing.assert_close(estimate_descent_prior(batch).slopes, expected, atol=1e-7, rtol=1e-4)


def test_gradient_is_that_of_the_value():
    pairs = make_pairs(make_images())
    blank = ImagePairs(torch.zeros_like(pairs.images), pairs.weights, pairs.lattice)
    loss = estimate_descent_prior(pairs).add_to_loss(make_mse_loss)(blank, LossConfig(window_sigma=5))
    displacement = torch.full((1, 6, *pairs.lattice.shape), 0.3)
    step = torch.zeros_like(displacement)
    step[:, 0] = 0.1
    difference = loss.compute_value(displacement + step) - loss.compute_value(displacement - step)
    actual = (2 * step * loss.make_gradient(pairs.lattice)(displacement)).sum()
    assert actual.item() == pytest.approx(difference.item(), rel=1e-3)


def test_register_recovers_more_of_the_descent_with_the_prior():
    phantom = make_phantom()
    myocardium = phantom.labels(0) == 2
    expected = phantom.displacement(0, phantom.es_frame)[0]
    with_prior, without_prior = (
        np.abs(np.asarray(mmreg.register(*make_images(), SPACING, **x).forward[0]) - expected)[
            myocardium
        ].mean()
        for x in ({}, {"rate": 24.01})  # any other rate disables the prior
    )
    assert with_prior < 0.8 * without_prior


@pytest.mark.parametrize("options", [{"rate": 3}, {"loss": "mi"}])
def test_only_the_default_loss_and_schedule_have_the_prior(options):
    assert not resolve_settings(Settings(**options), 3).moving_mesh.method.has_descent_prior
