"""The evidence of another contrast, and the choice of the loss by `loss=None`."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import mmreg
from mmreg.core.contrast import convert_contrast, equalize_contrast, fit_conversion
from mmreg.core.labels import LV

CONTRASTS = {
    "inverted": lambda image: image.max() - image,
    "near-null": lambda image: np.abs(image - 0.45 * np.quantile(image, 0.99)),
}


def test_conversion_recovers_a_function_of_the_intensity_inside_the_mask(device):
    source = torch.rand(2, 1, 40, 50, generator=torch.Generator().manual_seed(0)).to(device)
    expected = torch.stack([(2 * source[0] - 1).square(), 1 - source[1]])
    weights = (torch.arange(50, device=device) < 30).float().expand_as(source)
    actual = convert_contrast(source, fit_conversion(source, expected * weights, weights))
    assert (actual - expected).abs().mean() < 0.01


@pytest.mark.parametrize("change_contrast", CONTRASTS.values(), ids=CONTRASTS)
def test_default_loss_is_chosen_for_each_pair_of_a_batch(make_heart_pair, device, change_contrast):
    pair = make_heart_pair()
    images = [pair.moving, change_contrast(pair.moving)]
    results = mmreg.register_batch([pair.fixed] * 2, images, pair.spacing, device=device)
    assert [result.settings.loss for result in results] == ["mse+lncc", "mi+mind"]
    assert results[0].contrast_evidence < 0 < results[1].contrast_evidence
    expected = pair.fixed_labels == LV
    for moving, result in zip(images, results, strict=True):
        assert not result.flags
        assert ((result.warp_labels(pair.moving_labels) == LV) != expected).sum() < 0.2 * expected.sum()
        repeated = mmreg.register(pair.fixed, moving, pair.spacing, settings=result.settings, device=device)
        assert (repeated.forward - result.forward).abs().mean() < 0.02


def test_named_loss_and_preset_are_not_replaced(make_heart_pair):
    pair = make_heart_pair()
    options = {"deformable": False, "alignment": "none"}
    with pytest.warns(UserWarning, match="no_improvement"):
        results = [
            mmreg.register(pair.fixed, -pair.moving, pair.spacing, **options, **keywords)
            for keywords in ({"loss": None}, {"loss": "mse+lncc"}, {"preset": "paper"})
        ]
    assert [result.settings.loss for result in results] == ["mi+mind", "mse+lncc", "mse"]


def test_slices_of_a_volume_share_one_choice_which_is_saved(make_heart_pair, tmp_path):
    pair = make_heart_pair((4, 40, 44), (12.0, 3.0, 3.5))
    result = mmreg.register(pair.fixed, -pair.moving, pair.spacing, slices=True)
    result.save(tmp_path / "result", picture=False)
    loaded = mmreg.load(tmp_path / "result")
    assert (loaded.settings.loss, loaded.contrast_evidence) == ("mi+mind", result.contrast_evidence)


def test_smooth_blob_that_grows_is_not_taken_for_another_contrast():
    """Its intensities are a function of the other image's, so mutual information would see no motion."""
    radii = np.hypot(*np.indices((64, 64)) - 31.5)
    fixed, moving = (np.tanh((radius - radii) / 8) for radius in (17, 20))
    result = mmreg.register(fixed, moving, 1.5, alignment="none")
    assert result.settings.loss == "mse+lncc"
    assert result.forward[1, 32, 48] > 2


@pytest.mark.filterwarnings("ignore:The registration has probably failed")
def test_noise_and_a_mask_about_the_heart_are_not_taken_for_another_contrast(make_heart_pair):
    pair = make_heart_pair()
    noise = np.random.default_rng(0).normal(0, 0.15 * pair.fixed.max(), (2, *pair.fixed.shape))
    noisy = mmreg.register(pair.fixed + noise[0], pair.moving + noise[1], pair.spacing)
    masked = mmreg.register(
        pair.fixed, pair.moving, pair.spacing, mask=ndimage.binary_dilation(pair.fixed_labels, iterations=3)
    )
    assert max(noisy.contrast_evidence, masked.contrast_evidence) < 0


def test_negative_of_a_fine_texture_is_another_contrast():
    rows, columns = np.indices((64, 64))
    fixed, moving = (np.sin(np.pi / 4 * rows) * np.sin(np.pi / 4 * (columns - shift)) for shift in (0, 0.5))
    assert mmreg.register(fixed, -moving, alignment="none").settings.loss == "mi+mind"


def test_equalization_converts_the_image_that_determines_the_other(device):
    ramp = torch.linspace(0, 1, 900, device=device).view(1, 1, 30, 30)
    folded = (2 * ramp - 1).square()
    images = torch.cat([torch.cat([ramp, folded], 1), torch.cat([folded, ramp], 1)])
    equalized = equalize_contrast(images, images[:, 1:], torch.ones_like(images[:, :1]))
    assert (equalized - folded).abs().mean() < 0.01
