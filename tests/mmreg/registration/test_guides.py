"""`fixed_labels`, `moving_labels`, `channel_axis` and `incompressible`, through `register`."""

import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.core.labels import LV, MYOCARDIUM
from mmreg.evaluation import score_pair, summarize_scores
from mmreg.io.datasets import find_patients

VOLUME = (6, 40, 44), (12.0, 3.0, 3.5)
pytestmark = pytest.mark.filterwarnings("ignore:The registration has probably failed")


def make_disk(center, shape=(48, 52), radius=9):
    return np.hypot(*(np.indices(shape) - np.array(center)[:, None, None])) < radius


def make_texture(shape, seed, sigma=2.0):
    noise = torch.randn(1, 1, *shape, generator=torch.Generator().manual_seed(seed))
    return mmkernels.blur(noise, sigma)[0, 0].numpy()


def count_mismatches(result, moving_labels, fixed_labels):
    return np.count_nonzero(result.warp_labels(moving_labels) != fixed_labels)


def test_labels_move_a_structure_that_the_images_do_not_show(device):
    image = make_texture((48, 52), 0, sigma=8.0)
    fixed_labels, moving_labels = (7 * make_disk(center) for center in [(24, 24), (26, 28)])
    moving_labels[:4, :4] = 9  # only this map has it, so it is ignored
    result = mmreg.register(
        image, image, 2, fixed_labels=fixed_labels, moving_labels=moving_labels, device=device
    )
    moving_labels[:4, :4] = 0
    assert count_mismatches(result, moving_labels, fixed_labels) < 0.1 * np.sum(moving_labels != fixed_labels)
    assert not mmkernels.count_folds(result.forward[None])


def test_many_labels_are_matched_through_few_channels():
    image = make_texture((48, 48), 0, sigma=8.0)
    rows, columns = np.indices(image.shape)
    fixed_labels, moving_labels = (
        1 + 10 * (rows // 8) + (columns + amplitude * np.sin(np.pi * columns / 47)) // 8
        for amplitude in (0, 3)
    )
    result = mmreg.register(image, image, 2, fixed_labels=fixed_labels, moving_labels=moving_labels)
    assert len(result.pair.guides.labels[0].data) == 8
    assert count_mismatches(result, moving_labels, fixed_labels) < 0.1 * np.sum(moving_labels != fixed_labels)


@pytest.mark.parametrize(("slices", "max_ratio"), [(False, 0.7), (True, 0.9)])
def test_labels_improve_a_volume_only_for_the_pair_that_has_them(make_heart_pair, slices, max_ratio):
    pair = make_heart_pair(*VOLUME)
    results = mmreg.register_batch(
        [pair.fixed] * 2,
        [pair.moving] * 2,
        pair.spacing,
        fixed_labels=[None, pair.fixed_labels],
        moving_labels=[None, pair.moving_labels],
        slices=slices,
    )
    unguided, guided = (count_mismatches(x, pair.moving_labels, pair.fixed_labels) for x in results)
    assert guided < max_ratio * unguided


def test_labels_and_channels_follow_the_global_alignment():
    scene = np.stack([make_texture((80, 80), seed) for seed in range(2)])
    labels = make_disk((40, 40), (80, 80))
    fixed_crop = np.s_[..., 8:72, 8:72]
    moving_crop = np.s_[..., 15:79, 2:66]
    result = mmreg.register(
        scene[fixed_crop],
        scene[moving_crop],
        channel_axis=0,
        fixed_labels=labels[fixed_crop],
        moving_labels=labels[moving_crop],
        alignment="translation",
    )
    assert result.forward[:, 32, 32].tolist() == pytest.approx([-7, 6], abs=0.3)


@pytest.mark.parametrize("channel_axis", [0, -1])
def test_each_channel_contributes_whatever_its_scale(device, channel_axis):
    """Each disk is visible in one channel, and the third is constant."""
    fixed, moving = (
        np.stack(
            [make_disk((14 + shift, 14)), 1e4 * make_disk((33, 36 - shift)), np.ones((48, 52))], channel_axis
        )
        for shift in (0, 3)
    )
    result = mmreg.register(fixed, moving, 2, channel_axis=channel_axis, alignment="none", device=device)
    errors = np.abs(result.warp(moving, channel_axis=channel_axis) - fixed), np.abs(moving - fixed)
    after, before = (np.moveaxis(x, channel_axis, 0)[:2].sum((1, 2)) for x in errors)
    assert (after < 0.35 * before).all()


def test_one_hot_channels_register_although_their_sum_is_constant_and_are_saved(make_heart_pair, tmp_path):
    pair = make_heart_pair()
    fixed, moving = (np.stack([x == LV, x != LV]) for x in (pair.fixed_labels, pair.moving_labels))
    result = mmreg.register(fixed, moving, pair.spacing, channel_axis=0)
    assert np.sum((result.warp(moving)[0] > 0.5) != fixed[0]) < 0.1 * np.sum(moving[0] != fixed[0])
    pytest.importorskip("imagecodecs", reason="the overview figure needs imagecodecs")
    result.save(tmp_path / "result")
    stored = mmreg.read_cine(tmp_path / "result" / "warped.nii.gz").data
    np.testing.assert_allclose(stored.reshape(moving.shape), result.warp(moving))
    loaded = mmreg.load(tmp_path / "result")
    assert np.mean(loaded.warp_labels(pair.moving_labels) != result.warp_labels(pair.moving_labels)) < 1e-3


def test_one_channel_equals_an_image_without_channels(make_heart_pair):
    pair = make_heart_pair()
    actual = mmreg.register(pair.fixed[None], pair.moving[None], pair.spacing, channel_axis=0, device="cpu")
    assert torch.equal(
        actual.forward, mmreg.register(pair.fixed, pair.moving, pair.spacing, device="cpu").forward
    )


@pytest.mark.parametrize(
    ("grid", "options"),
    [(((64, 72), (2.0, 2.0)), {}), (((64, 72), (2.0, 2.0)), {"method": "unet"}), (VOLUME, {})],
    ids=["2d", "unet", "3d"],
)
def test_jacobian_determinant_is_1_inside_the_incompressible_mask(make_heart_pair, device, grid, options):
    pair = make_heart_pair(*grid)
    mask = pair.fixed_labels == MYOCARDIUM
    free, constrained = (
        mmreg.register(pair.fixed, pair.moving, pair.spacing, incompressible=x, device=device, **options)
        for x in (None, mask)
    )
    free_error, error = ((x.jacobian_determinant()[mask] - 1).abs().mean() for x in (free, constrained))
    assert error < 0.06 < free_error / 2
    assert constrained.similarity_after > constrained.similarity_before + 0.1
    assert not mmkernels.count_folds(constrained.forward[None])


def test_incompressible_image_keeps_its_volume_under_a_zoom():
    texture = torch.from_numpy(make_texture((64, 64), 0, sigma=3.0))
    zoom = 0.1 * (torch.from_numpy(np.indices((64, 64))) - 31.5).float()
    arguments = mmkernels.warp(texture[None, None], -zoom[None])[0, 0], texture
    mask = np.ones((64, 64), bool)
    free = mmreg.register(*arguments)
    assert free.alignment == "affine"
    result = mmreg.register(*arguments, incompressible=mask)
    assert (result.jacobian_determinant() - 1).abs().mean() < 0.02
    with pytest.raises(mmreg.InputError, match="incompressible forbids"):
        mmreg.register(*arguments, incompressible=mask, alignment="affine")
    with pytest.raises(mmreg.InputError, match="initial_transform changes the volume"):
        mmreg.register(*arguments, incompressible=mask, initial_transform=free)


DISK = make_disk((24, 24))


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([DISK] * 2, {"fixed_labels": DISK}, "moving_labels is missing"),
        ([DISK] * 2, {"fixed_labels": DISK, "moving_labels": 2 * DISK}, "no label other than 0 in common"),
        ([DISK] * 2, {"fixed_labels": 0.5 * DISK, "moving_labels": DISK}, "fixed_labels must hold integers"),
        ([DISK] * 2, {"fixed_labels": DISK, "moving_labels": DISK[1:]}, "moving_labels"),
        ([DISK] * 2, {"incompressible": 0 * DISK}, "incompressible is empty"),
        ([DISK] * 2, {"channel_axis": 0}, "must have that axis and 2 or 3 others"),
        ([DISK[None]] * 2, {"channel_axis": 3}, "must have that axis and 2 or 3 others"),
        ([DISK[None]] * 2, {"channel_axis": 0.0}, "channel_axis must be an integer"),
        ([DISK[None], np.stack([DISK] * 2)], {"channel_axis": 0}, "fixed has 1 channels, but moving has 2"),
    ],
)
def test_invalid_guide_is_an_input_error(images, options, message):
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.register(*images, **options)


def test_labels_that_shear_the_slices_of_a_scan_keep_their_overlap_after_repair(data_directory):
    pytest.importorskip("nibabel")
    (pair,) = find_patients(data_directory / "acdc/train")[18].read_pairs(3)
    labels = {"fixed_labels": pair.fixed_labels, "moving_labels": pair.moving_labels}
    result = mmreg.register(pair.fixed, pair.moving, pair.spacing, **labels)
    scores = summarize_scores([score_pair(pair, result.forward.cpu())])
    assert scores["dice"] > 0.9
    assert not scores["folded"]
