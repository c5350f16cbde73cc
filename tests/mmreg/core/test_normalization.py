import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn.functional import pad

from mmreg.core.normalization import normalize_pairs
from mmreg.core.quantiles import HIGH_QUANTILE, LOW_QUANTILE


@pytest.mark.parametrize("masked", [False, True])
def test_quantiles_of_each_image_map_to_zero_and_one(device, masked):
    images = np.random.default_rng(0).gamma(2, [[[[30]]], [[[0.01]]]], (2, 3, 50, 60)).astype(np.float32)
    mask = images[0] > 40 if masked else np.ones_like(images[0], bool)
    tensors = [torch.from_numpy(x).to(device) for x in (*images, mask)]
    pairs, weights = normalize_pairs(*tensors[:2], tensors[2] if masked else None)
    assert torch.equal(weights[:, 0], tensors[2].float())
    for channel, pair_index in np.ndindex(2, 3):
        image = images[channel, pair_index]
        low = np.quantile(image[mask[pair_index]], LOW_QUANTILE, method="lower")
        high = np.quantile(image[mask[pair_index]], HIGH_QUANTILE, method="higher")
        np.testing.assert_allclose(
            pairs[pair_index, channel].cpu(), ((image - low) / (high - low)).clip(0, 1), atol=1e-6
        )


def test_small_object_on_a_constant_background_keeps_its_contrast(device):
    image = torch.zeros(1, 64, 64, device=device)
    image[0, 30:34, 30:34] = 80
    pairs, weights = normalize_pairs(image, image, None)
    assert torch.equal(pairs[:, 0], image / 80)
    assert weights.all()


def make_textured_pair(device):
    """Return `(2, 1, 64, 64)`: a smooth texture from 0 to about 200, with independent noise in each image."""
    generator = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(generator.normal(size=(64, 64)), 3)
    images = 200 * (texture - texture.min()) / np.ptp(texture) + generator.normal(0, 2, (2, 1, 64, 64))
    return torch.from_numpy(images).float().to(device)


@pytest.mark.parametrize("value", [-3024, 100, 4095])
def test_padding_has_no_weight_and_its_value_has_no_effect(device, value):
    images = make_textured_pair(device)
    expected, _ = normalize_pairs(*pad(images, [20] * 4, value=-1000), None)
    actual, weights = normalize_pairs(*pad(images, [20] * 4, value=value), None)
    assert torch.equal(weights, pad(torch.ones_like(images[:1]), [20] * 4))
    torch.testing.assert_close(actual, expected)
    assert (actual[..., 19, 20:-20] - actual[..., 20, 20:-20]).abs().mean() < 0.05


def test_padding_just_below_the_data_is_the_zero_level(device):
    images = make_textured_pair(device) + 20
    pairs, weights = normalize_pairs(*pad(images, [20] * 4), None)
    expected = images / images.flatten(2).quantile(HIGH_QUANTILE, 2, interpolation="higher")[..., None, None]
    torch.testing.assert_close(pairs[0, :, 20:-20, 20:-20], expected[:, 0].clamp(max=1))
    assert weights.sum() == 64 * 64


def test_two_nested_paddings_have_no_weight(device):
    images = pad(pad(make_textured_pair(device), [8] * 4, value=-3024), [20] * 4)
    _, weights = normalize_pairs(*images, None)
    assert torch.equal(weights, pad(torch.ones(1, 1, 64, 64, device=device), [28] * 4))


def test_label_map_keeps_its_background_and_every_level(device):
    labels = torch.zeros(1, 64, 64, device=device)
    for value in 1, 2, 3:
        labels[0, 7 * value : -7 * value, 7 * value : -7 * value] = value
    pairs, weights = normalize_pairs(labels, labels.roll(3, 1), None)
    torch.testing.assert_close(pairs[:, 0], labels / 3)
    assert weights.all()


def test_bright_region_in_one_image_does_not_change_the_relative_gain(device):
    fixed, moving = make_textured_pair(device)
    fixed[0, :12, :12] = 260 + moving[0, :12, :12] / 10
    pairs, _ = normalize_pairs(fixed, moving, None)
    assert (pairs[0, 0, 12:].mean() / pairs[0, 1, 12:].mean()).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize(("fixed_sigma", "moving_sigma"), [(8, 11), (8, 14), (12, 16), (11, 8)])
def test_smooth_object_that_changes_size_is_no_artifact(device, fixed_sigma, moving_sigma, noise):
    squared_radii = np.square(np.indices((96, 96)) - 48).sum(0)
    blobs = np.exp(-squared_radii / (2 * np.array([fixed_sigma, moving_sigma])[:, None, None, None] ** 2))
    pair = torch.tensor(np.random.default_rng(0).normal(blobs, noise), dtype=torch.float32, device=device)
    torch.testing.assert_close(
        normalize_pairs(*pair, None), normalize_pairs(*pair, None, detect_artifacts=False)
    )


def test_pair_is_normalized_independently_of_its_batch(device):
    clean = make_textured_pair(device)
    padded = clean.clone()
    padded[..., :20] = -3024
    speckled = clean.clone()
    speckled[..., ::5, ::6] *= 100
    pairs = [clean, padded, speckled, torch.zeros_like(clean), torch.full_like(clean, torch.nan)]
    batch_images, batch_weights = normalize_pairs(*torch.cat(pairs, 1), None)
    for index, pair in enumerate(pairs):
        images, weights = normalize_pairs(*pair, None)
        torch.testing.assert_close(batch_images[index], images[0])
        assert torch.equal(batch_weights[index], weights[0])
    assert not batch_weights[2, 0, ::5, ::6].any()


def test_normalization_reads_no_value_on_a_device_other_than_the_cpu(monkeypatch):
    monkeypatch.setattr("mmreg.core.neighborhoods.resample", lambda images, *_: images)
    images = torch.empty(2, 3, 8, 32, 32, device="meta")  # reading a meta tensor raises an error
    pairs, weights = normalize_pairs(*images, None)
    assert (pairs.shape, weights.shape) == ((3, 2, 8, 32, 32), (3, 1, 8, 32, 32))
