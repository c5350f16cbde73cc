"""Training a network that segments: its labels, its loss, and the run."""

import math

import pytest
import torch

import mmreg
from mmreg.core.grid import Grid
from mmreg.models.weights import load_segmentation_weights, load_weights
from mmreg.phantom import Phantom
from mmreg.training.segmentation import compute_segmentation_loss
from mmreg.training.slice_data import UNLABELED, split_stack
from mmreg.training.slice_patches import sample_slice_patches

OPTIONS = {"task": "segmentation", "updates": 4, "validate_every": 2, "batch": 2, "filters": 0.2, "voxel": 5}
GRID = Grid((7, 48, 48), (16.0, 3.0, 3.0))


@pytest.fixture(scope="module")
def stack():
    phantom = Phantom(GRID.shape, GRID.spacing)
    return torch.tensor(phantom.image(0)), torch.tensor(phantom.labels(0))


def test_structure_is_unlabeled_only_if_no_slice_has_it(stack):
    image, labels = stack
    labels = labels.clone()
    labels[3][labels[3] == 1] = 0
    labels[2][labels[2] == 2] = 0
    unlabeled = [x.unlabeled_structures for x in split_stack(image, labels, GRID, (1, 2, 3), 3)]
    assert unlabeled == [set(), set(), {2}, set(), set(), set(), set()]

    slices = split_stack(image, labels * (labels == 3), GRID, (2, 3), 3)
    assert all(x.unlabeled_structures == {2} for x in slices)
    assert set(slices[3].labels[labels[3] == 2].tolist()) == {2, UNLABELED}
    assert slices[3].labels[0, 0] == 0


def test_loss_does_not_penalize_an_unlabeled_structure(stack):
    image, labels = stack

    def make_batch(labels):
        return sample_slice_patches(
            split_stack(image, labels, GRID, (1, 2, 3), 3)[2:4], (1, 2, 3), (33, 33), 3, None
        )

    logits = (make_batch(labels).masks + 1e-4).log()
    full_loss = compute_segmentation_loss(logits, make_batch(labels))
    partial_batch = make_batch(labels * (labels != 1))
    assert compute_segmentation_loss(logits, partial_batch) <= full_loss
    assert compute_segmentation_loss(logits[:, [0, 3, 2, 1]], partial_batch) > full_loss + 1


def test_augmented_labels_follow_the_image(stack):
    _, labels = stack
    slices = split_stack((labels == 3).float(), labels, GRID, (1, 2, 3), 3)[2:3] * 12
    batch = sample_slice_patches(slices, (1, 2, 3), (41, 41), 3, torch.Generator().manual_seed(0))
    brightness, cavity, myocardium = batch.images[:, 0], batch.masks[:, 3] > 0.99, batch.masks[:, 2] > 0.99
    assert brightness[cavity].median() > 3 * brightness[myocardium].median()
    torch.testing.assert_close(batch.masks.sum(1), torch.ones(12, 41, 41))


def test_interrupted_run_resumes_to_weights_with_a_right_ventricle(acdc_directory, tmp_path):
    def interrupt_training(_):
        raise KeyboardInterrupt

    paths = tmp_path / "whole.safetensors", tmp_path / "resumed.safetensors"
    curve = mmreg.train(acdc_directory, paths[0], **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        mmreg.train(acdc_directory, paths[1], report=interrupt_training, **OPTIONS)
    with pytest.raises(mmreg.InputError, match="unfinished run that differs in its recipe"):
        mmreg.train(acdc_directory, paths[1], updates=4)
    mmreg.train(acdc_directory, paths[1], **OPTIONS)

    whole, resumed = map(load_segmentation_weights, paths)
    assert curve[-1].validation_loss < 3 * math.log(4) + 1
    assert whole.labels == (1, 2, 3)
    torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)
    with pytest.raises(mmreg.InputError, match="cannot register"):
        load_weights(paths[0])


def test_table_of_images_is_training_data(acdc_directory, tmp_path):
    stems = [acdc_directory / f"heart{index}" / f"heart{index}_frame00" for index in range(2)]
    table_path = tmp_path / "images.csv"
    table_path.write_text("image,labels\n" + "".join(f"{x}.nii.gz,{x}_gt.nii.gz\n" for x in stems))
    mmreg.train(table_path, tmp_path / "weights.safetensors", **OPTIONS)
    assert load_segmentation_weights(tmp_path / "weights.safetensors").training["data"]["patients"] == [1, 1]


@pytest.mark.parametrize("options", [{"dimension": 3}, {"label_weight": 0.4}, {"smoothness": 2}])
def test_options_of_registration_are_rejected(acdc_directory, tmp_path, options):
    with pytest.raises(mmreg.InputError, match=f"task='segmentation' .*{next(iter(options))}"):
        mmreg.train(acdc_directory, tmp_path / "weights.safetensors", **OPTIONS | options)
    assert list(tmp_path.iterdir()) == []
