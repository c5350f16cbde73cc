import numpy as np
import pytest
import torch
from scipy import ndimage

import mmkernels
import mmreg
from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.phantom import Heart, Phantom

SPACING = 3.0, 3.0


def make_phantom(radius, orientation=190):
    return Phantom((56, 56), SPACING, heart=Heart(radius=radius, orientation=orientation))


def measure_cavity(image):
    """Return the radius in millimetres and the centre in pixels of the largest bright region."""
    regions, _ = ndimage.label(image > 0.7 * np.quantile(image, 0.99))
    mask = ndimage.binary_fill_holes(regions == regions[27, 31])
    return SPACING[0] * np.sqrt(mask.sum() / np.pi), np.array(ndimage.center_of_mass(mask))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_template_has_the_mean_shape_and_position_in_any_order(order):
    members = [(21, (-3, 2), 1), (26, (0, 0), 100), (31, (3, -2), 10)]
    images = [gain * ndimage.shift(make_phantom(r).image(0), x, mode="nearest") for r, x, gain in members]
    fractions = []
    template = mmreg.build_template((images[i] for i in order), SPACING, rounds=2, progress=fractions.append)
    radius, center = measure_cavity(template.template)
    expected_radius, expected_center = measure_cavity(images[1])
    assert radius == pytest.approx(expected_radius, abs=1)
    assert center == pytest.approx(expected_center, abs=0.5)
    assert template.template.max() == pytest.approx(np.mean([x.max() for x in images]), rel=0.1)
    for index, result in zip(order, template.results, strict=True):
        assert measure_cavity(result.warp(images[index]))[0] == pytest.approx(radius, abs=1)
    fields = torch.stack([field for result in template.results for field in (result.forward, result.inverse)])
    assert not mmkernels.count_folds(fields).any()
    assert fractions[-1] == 1


def test_images_on_distant_grids_give_a_template_between_them_that_loads_whole(tmp_path):
    pytest.importorskip("nibabel")
    image = make_phantom(26).image(0)
    grids = [
        Grid(shape, SPACING, ((3, 0, 0, x), (0, 3, 0, 0), (0, 0, 1, 0)))
        for shape, x in [((56, 56), 0), ((56, 50), 400)]
    ]
    images = [Image(image, grids[0]), Image(image[:, :50], grids[1])]
    template = mmreg.build_template(images, rounds=1)
    assert template.grid.get_world_affine()[:, 3] == pytest.approx([200, 0, 0], abs=0.5)
    assert np.abs(template.template - image).mean() < 0.01

    template.save(tmp_path / "first")
    mmreg.load(tmp_path / "first").save(tmp_path / "second", compress=False)
    loaded = mmreg.load(tmp_path / "second" / "template.json")
    assert np.array_equal(loaded.template, template.template)
    assert loaded.results[1].affine == pytest.approx(template.results[1].affine)
    assert np.abs(loaded.results[1].warp(loaded.image, inverse=True) - image[:, :50]).mean() < 0.02


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("image.nii", "a sequence of images"),
        (np.ones((1, 8, 8)), "at least 2 images, not 1"),
        ([np.ones((8, 8)), np.ones((8, 9))], "image 1: the shape"),
    ],
)
def test_invalid_images_are_rejected(images, message):
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.build_template(images)
