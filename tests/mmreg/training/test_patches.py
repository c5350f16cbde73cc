import numpy as np
import pytest
import torch

from mmreg.core.lattice import Lattice
from mmreg.training.data import make_example
from mmreg.training.patches import sample_patches

PATCH_LATTICE = Lattice((41, 41), (3.0, 3.0))
PIXEL_AREA_MM2 = 9
DISC_RADII_MM = 30, 20


def make_disc_example(spacing):
    """Return a pair of bright discs, labelled 1, off the centre of a 200 mm image."""
    y, x = np.meshgrid(*(np.arange(0, 200, step) for step in spacing), indexing="ij")
    is_inside = torch.tensor(np.stack([np.hypot(y - 70, x - 110) < radius for radius in DISC_RADII_MM]))
    return make_example(is_inside.float(), is_inside.to(torch.uint8), spacing)


@pytest.mark.parametrize("spacing", [(1.0, 1.0), (2.0, 0.8)])
def test_unaugmented_patch_is_centered_on_motion_and_keeps_physical_size(spacing):
    masks = sample_patches([make_disc_example(spacing)], PATCH_LATTICE, 1, None).masks[0, :, 0]
    areas = PIXEL_AREA_MM2 * masks.sum((1, 2))
    assert areas.tolist() == pytest.approx([np.pi * radius**2 for radius in DISC_RADII_MM], rel=0.04)
    for axis in 0, 1:
        centroid = masks[0].sum(axis) @ torch.arange(41.0) / masks[0].sum()
        assert centroid.item() == pytest.approx(20, abs=0.3)


def test_augmentation_moves_labels_with_their_images():
    examples = [make_disc_example((1.0, 1.0))] * 16
    batch = sample_patches(examples, PATCH_LATTICE, 1, torch.Generator().manual_seed(0))
    masks = batch.masks[:, :, 0]
    assert (batch.images[masks > 0.99] > 0.6).all()
    assert (batch.images[masks == 0] < 0.01).all()
    assert len({round(area) for area in masks[:, 0].sum((1, 2)).tolist()}) > 8


def test_voxels_outside_image_have_zero_weight():
    images = torch.rand(2, 31, 31, 3, generator=torch.Generator().manual_seed(0))
    example = make_example(images, None, (2.0, 2.0, 10.0))
    weights = sample_patches([example], Lattice((5, 41, 41), (10.0, 3.0, 3.0), 0), 0, None).weights[0, 0]
    assert weights.any(1).any(1).tolist() == [False, True, True, True, False]
    assert weights[2].sum().item() == pytest.approx(20**2, abs=41)
