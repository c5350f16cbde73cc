"""Padding, outliers and a small animal's scale leave a registration as accurate as that of the clean pair."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import ndimage

import mmreg
from mmreg.metrics import dice
from mmreg.phantom import Phantom

GRIDS = {2: ((96, 96), (1.5, 1.5)), 3: ((6, 48, 48), (10.0, 3.0, 3.0))}
parametrize_solver = pytest.mark.parametrize(
    ("dimension", "method"), [(2, "direct"), (2, "unet"), (3, "direct")]
)


@cache
def make_pair(dimension):
    """Return the images and the labels of end diastole and end systole, each `(2, *grid)`."""
    phantom = Phantom(*GRIDS[dimension], noise=0.02)
    frames = 0, phantom.es_frame
    return 300 * np.stack([phantom.image(x) for x in frames]), np.stack([phantom.labels(x) for x in frames])


def compute_dice(images, labels, spacing, region=..., **options):
    warped = mmreg.register(*images, spacing, **options).warp_labels(labels[1])
    return np.mean([dice(labels[0][region] == x, warped[region] == x) for x in np.unique(labels[0])[1:]])


@cache
def compute_clean_dice(dimension, method):
    return compute_dice(*make_pair(dimension), GRIDS[dimension][1], method=method)


def make_disc(shape, radius, center=(0.5, 0.5)):
    """Return a mask over the last two axes of `shape`. The arguments are fractions of their length."""
    y, x = np.indices(shape[-2:]) / shape[-1]
    return np.hypot(y - center[0], x - center[1]) < radius


def pad_in_plane(array, width):
    return np.pad(array, [(0, 0)] * (array.ndim - 2) + [(width, width)] * 2)


def corrupt_images(images, artifact):
    generator = np.random.default_rng(0)
    fixed, moving = images
    disc = make_disc(images.shape, 0.47)
    is_speckle = generator.random(images.shape) < 0.04
    blob = make_disc(images.shape, 0.1, (0.15, 0.85))
    return {
        "CT padding": np.where(disc, images - 100, -3024),
        "padding in one image": [np.where(disc, fixed, 0), moving],
        "different paddings": [np.where(disc, fixed, 0), np.where(make_disc(images.shape, 0.52), moving, 0)],
        "shared speckle": np.where(is_speckle[0], 10 * images, images),
        "varied speckle": np.where(is_speckle, generator.uniform(3e3, 3e5, images.shape), images),
        "shared blob": np.where(blob, 3e4, images),
        "blob in one image": [fixed, np.where(blob, 100 * moving, moving)],
    }[artifact]


@parametrize_solver
@pytest.mark.parametrize(
    "artifact",
    [
        "CT padding",
        "padding in one image",
        "different paddings",
        "shared speckle",
        "varied speckle",
        "shared blob",
        "blob in one image",
    ],
)
def test_artifact_keeps_the_dice_of_the_clean_pair(dimension, method, artifact):
    images, labels = make_pair(dimension)
    actual = compute_dice(corrupt_images(images, artifact), labels, GRIDS[dimension][1], method=method)
    assert actual > compute_clean_dice(dimension, method) - 0.01


@pytest.mark.parametrize("method", ["direct", "unet"])
def test_wide_zero_padding_keeps_the_dice_of_the_clean_pair(method):
    images, labels = (pad_in_plane(x, 112) for x in make_pair(2))
    assert compute_dice(images, labels, 1.5, method=method) > compute_clean_dice(2, method) - 0.01


def test_empty_slices_keep_the_dice_of_the_clean_pair():
    images, labels = (np.pad(x, [(0, 0), (3, 3), (0, 0), (0, 0)]) for x in make_pair(3))
    actual = compute_dice(images, labels, GRIDS[3][1], region=slice(3, -3))
    assert actual > compute_clean_dice(3, "direct") - 0.01


@pytest.mark.parametrize("artifact", ["CT padding", "shared speckle"])
def test_affine_intensity_change_keeps_the_deformation_of_a_pair_with_an_artifact(artifact):
    fixed, moving = corrupt_images(make_pair(2)[0], artifact).round()
    expected = mmreg.register(fixed, moving, 1.5).forward
    actual = mmreg.register(0.001 * fixed - 5, 1300 * moving, 1.5).forward
    assert (actual - expected).square().sum(0).mean().sqrt() < 0.01


@pytest.mark.parametrize("kind", ["binary", "noisy levels", "textured", "small on noise"])
def test_object_on_an_empty_background_is_registered_by_its_outline(kind):
    generator = np.random.default_rng(0)
    shape = 80, 80
    radius = 0.11 if kind == "small on noise" else 0.27
    masks = np.stack([make_disc(shape, radius), make_disc(shape, 0.85 * radius, (0.52, 0.51))])
    noise = generator.normal(0, 0.03, masks.shape)
    texture = 1 + 20 * ndimage.gaussian_filter(noise[0], 2)
    moved_texture = ndimage.affine_transform(texture, [1 / 0.85] * 2, 40 - np.array([41.6, 40.8]) / 0.85)
    images = {
        "binary": masks,
        "noisy levels": masks * (0.5 + 0.5 * make_disc(shape, 0.1) + noise),
        "textured": masks * [texture, moved_texture],
        "small on noise": masks + noise,
    }[kind]
    assert compute_dice(images, masks.astype(int), 1.5) > 0.97


@pytest.mark.parametrize(("dimension", "method"), [(2, "direct"), (2, "unet"), (2, "siren"), (3, "direct")])
@pytest.mark.parametrize("pixel_size", [0.1, 0.3], ids=["mouse", "rat"])
def test_small_animal_has_the_dice_of_a_human(dimension, method, pixel_size):
    images, labels = make_pair(dimension)
    human_spacing = np.array([10.0, 1.5, 1.5][-dimension:])
    expected = compute_dice(images, labels, human_spacing, method=method)
    actual = compute_dice(images, labels, human_spacing * pixel_size / 1.5, method=method)
    # The SIREN amplifies the rounding of the scaled lengths, so it gets the 0.02 that users are promised.
    assert actual == pytest.approx(expected, abs=0.02 if method == "siren" else 0.005)


@pytest.mark.parametrize("method", ["direct", "unet"])
def test_small_animal_records_true_lengths_that_reproduce_its_result(method):
    images, _ = make_pair(2)
    result = mmreg.register(*images, 0.1, method=method, window=0.4)
    assert result.settings.window == 0.4
    assert result.settings.wavelength == pytest.approx(12 / 15)
    assert mmreg.register(*images, 0.1, settings=result.settings).forward.equal(result.forward)


@pytest.mark.filterwarnings("ignore:The registration has probably failed")  # this rate is meant to fold
def test_fold_repair_of_a_small_animal_is_reported_in_true_millimeters():
    images, _ = make_pair(2)
    human, mouse = (mmreg.register(*images, h, rate=100).repair for h in (1.5, 0.1))
    assert mouse == replace(human, blur_mm=pytest.approx(human.blur_mm / 15))
