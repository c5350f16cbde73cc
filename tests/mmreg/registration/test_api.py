import gc
import subprocess
import sys

import numpy as np
import pytest
import torch

import mmreg
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.metrics import dice
from mmreg.solver.resolve import resolve_settings

VOLUME_GRID = ((6, 40, 44), (12.0, 3.0, 3.5))
TOLERANCE = 0.01  # voxels


def compute_rms(field):
    return field.square().sum(0).mean().sqrt().item()


def compute_mean_dice(result, moving_labels, fixed_labels):
    warped = result.warp_labels(moving_labels)
    return np.mean([dice(warped == label, fixed_labels == label) for label in (LV, MYOCARDIUM, RV)])


@pytest.fixture(scope="module")
def pair(make_heart_pair):
    return make_heart_pair()


@pytest.fixture(scope="module")
def baseline_result(pair):
    return mmreg.register(pair.fixed, pair.moving, pair.spacing, device="cpu")


@pytest.fixture(scope="module")
def volume(make_heart_pair):
    return make_heart_pair(*VOLUME_GRID)


@pytest.fixture(scope="module")
def baseline_volume_result(volume):
    return mmreg.register(volume.fixed, volume.moving, volume.spacing, device="cpu")


@pytest.fixture(autouse=True)
def hide_gpus(request, monkeypatch):
    """The tolerances here are the CPU's, so "auto" must not find a GPU."""
    if "device" not in request.fixturenames:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_register_aligns_the_phantom(pair, device):
    result = mmreg.register(pair.fixed, pair.moving, pair.spacing, device=device)
    assert result.forward.shape == result.inverse.shape == (2, *pair.fixed.shape)
    assert (result.device, result.forward.device.type) == (device, "cpu")
    assert result.loss_after < result.loss_before
    assert compute_mean_dice(result, pair.moving_labels, pair.fixed_labels) > 0.85
    assert result.jacobian_determinant().min() > 0
    assert result.settings == resolve_settings(mmreg.Settings(), 2).settings


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(np.uint16),
        lambda a: a.astype(np.uint64),
        lambda a: a.astype(">i2"),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(np.longdouble),
        lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
        np.asfortranarray,
        lambda a: torch.tensor(a).bfloat16(),
        lambda a: torch.tensor(a, requires_grad=True),
        lambda a: a * 1000,
        lambda a: a * 0.001,
        lambda a: a - 1000,
    ],
)
def test_register_is_invariant_to_dtype_layout_and_scale(pair, convert):
    fixed, moving = np.round(200 * pair.fixed), np.round(200 * pair.moving)
    expected = mmreg.register(fixed, moving, pair.spacing).forward
    assert (
        compute_rms(mmreg.register(convert(fixed), convert(moving), pair.spacing).forward - expected)
        < TOLERANCE
    )


def test_register_is_invariant_to_the_gain_of_one_image(pair, baseline_result):
    assert (
        compute_rms(
            mmreg.register(pair.fixed, 1.3 * pair.moving, pair.spacing).forward - baseline_result.forward
        )
        < TOLERANCE
    )


def test_register_is_robust_to_intensity_outliers(make_heart_pair):
    pair = make_heart_pair((96, 96), (2.0, 2.0))
    moving = pair.moving.copy()
    moving[[5, 20, 80], [70, 10, 85]] = 1e6
    clean, with_outliers = mmreg.register_batch([pair.fixed] * 2, [pair.moving, moving], pair.spacing)
    assert compute_rms(with_outliers.forward - clean.forward) < 0.1 * compute_rms(clean.forward)


@pytest.mark.parametrize("case", ["identical", "constant", "zero"])
@pytest.mark.parametrize("grid", [(), VOLUME_GRID], ids=["2D", "3D"])
def test_identical_images_give_the_identity(make_heart_pair, grid, case):
    pair = make_heart_pair(*grid)
    image = {"identical": pair.fixed, "constant": 0 * pair.fixed + 7, "zero": 0 * pair.fixed}[case]
    result = mmreg.register(image, image, pair.spacing)
    assert max(result.forward.abs().max(), result.inverse.abs().max()) < TOLERANCE
    assert np.isfinite([result.loss_before, result.loss_after]).all()


def test_non_finite_voxels_are_ignored_and_counted(pair, baseline_result):
    fixed, moving = pair.fixed.copy(), pair.moving.copy()
    fixed[:2, :3] = np.nan
    moving[-1, -4:] = np.inf
    moving[0, -1] = -np.inf
    result = mmreg.register(fixed, moving, pair.spacing)
    assert (result.non_finite_voxels, baseline_result.non_finite_voxels) == (11, 0)
    assert result.forward.isfinite().all()
    labels = pair.moving_labels, pair.fixed_labels
    assert compute_mean_dice(result, *labels) > compute_mean_dice(baseline_result, *labels) - 0.01


def test_mask_excludes_voxels_from_the_loss(pair):
    mask = np.ones(pair.fixed.shape)
    mask[:, 40:] = 0
    modified = pair.fixed.copy()
    modified[:, 46:] = modified[::-1, 46:]  # the same histogram
    original, masked, unmasked = mmreg.register_batch(
        [pair.fixed, modified, modified], [pair.moving] * 3, pair.spacing, mask=[mask, mask, None]
    )
    assert compute_rms(original.forward - masked.forward) < 0.1 * compute_rms(
        original.forward - unmasked.forward
    )


def test_uncropped_scan_reaches_the_dice_of_its_crop(data_directory):
    scores = []
    for directory in ("acdc_uncropped", "acdc/validation"):
        stem = str(data_directory / directory / "patient001/patient001_frame")
        result = mmreg.register(stem + "01.nii.gz", stem + "12.nii.gz")
        scores.append(
            compute_mean_dice(result, stem + "12_gt.nii.gz", mmreg.read_image(stem + "01_gt.nii.gz").data)
        )
    assert min(scores) > 0.8
    assert abs(scores[0] - scores[1]) < 0.01


@pytest.mark.parametrize(("axis", "slice_count"), [(0, 1), (0, 2), (1, 2), (2, 1)])
def test_thin_volume_is_registered_in_2d_and_keeps_its_shape(pair, baseline_result, axis, slice_count):
    fixed, moving = (np.stack([image] * slice_count, axis) for image in (pair.fixed, pair.moving))
    result = mmreg.register(fixed, moving, np.insert(pair.spacing, axis, 1.0))
    assert result.forward.shape == (3, *fixed.shape)
    assert result.warp(moving).shape == result.jacobian_determinant().shape == fixed.shape
    assert not result.forward[axis].any()
    in_plane = result.forward[[k for k in range(3) if k != axis]].select(1 + axis, -1)
    assert compute_rms(in_plane - baseline_result.forward) < TOLERANCE


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_are_registered_independently_along_the_slice_axis(volume, axis):
    fixed, moving = np.moveaxis(volume.fixed, 0, axis), np.moveaxis(volume.moving, 0, axis)
    result = mmreg.register(fixed, moving, np.insert(volume.spacing[1:], axis, 12), slices=True)
    slice_result = mmreg.register(volume.fixed[2], volume.moving[2], volume.spacing[1:])
    assert not result.forward[axis].any()
    assert len(result.repairs) == 6
    for stacked, single in [(result.forward, slice_result.forward), (result.inverse, slice_result.inverse)]:
        assert (
            compute_rms(stacked[[k for k in range(3) if k != axis]].select(1 + axis, 2) - single) < TOLERANCE
        )
    torch.testing.assert_close(
        result.jacobian_determinant().select(axis, 2), slice_result.jacobian_determinant(), atol=0.05, rtol=0
    )


def test_slice_outside_the_mask_has_zero_displacement(volume):
    mask = np.ones(volume.fixed.shape, bool)
    mask[2] = False
    result = mmreg.register(volume.fixed, volume.moving, volume.spacing, mask=mask, slices=True)
    assert result.forward[:, 2].abs().max() < TOLERANCE < compute_rms(result.forward[:, 3])
    assert np.isfinite(result.loss_after)


@pytest.mark.parametrize("order", [(1, 2, 0), (2, 0, 1)])
def test_register_is_equivariant_to_the_slice_axis(volume, baseline_volume_result, write_nifti, order):
    affine = np.diag([*np.take(volume.spacing, order)[::-1], 1])
    fixed, moving = (
        write_nifti(f"{n}.nii", getattr(volume, n).transpose(order), affine) for n in ("fixed", "moving")
    )
    expected = baseline_volume_result.forward[list(order)].permute(0, *(1 + axis for axis in order))
    assert compute_rms(mmreg.register(fixed, moving).forward - expected) < TOLERANCE


def test_flipped_and_transposed_files_are_matched_in_world_coordinates(
    volume, write_nifti, make_oblique_affine
):
    affine = make_oblique_affine(volume.spacing)
    reoriented_affine = affine @ [[0, -1, 0, 43], [1, 0, 0, 0], [0, 0, -1, 5], [0, 0, 0, 1]]
    mask = np.zeros(volume.fixed.shape, np.uint8)
    mask[1:, 4:, :36] = 1

    def reorient(array):
        return array[::-1, :, ::-1].transpose(0, 2, 1)

    fixed = write_nifti("fixed.nii", volume.fixed, affine)
    expected = mmreg.register(fixed, volume.moving, mask=mask)
    result = mmreg.register(
        fixed,
        write_nifti("moving.nii", reorient(volume.moving), reoriented_affine),
        mask=write_nifti("mask.nii", reorient(mask), reoriented_affine),
    )
    assert torch.equal(result.forward, expected.forward)
    labels = write_nifti("labels.nii", reorient(volume.moving_labels), reoriented_affine)
    np.testing.assert_array_equal(result.warp_labels(labels), expected.warp_labels(volume.moving_labels))
    np.testing.assert_allclose(
        result.warp(fixed, inverse=True), reorient(expected.warp(fixed, inverse=True)), atol=1e-5
    )


def test_moving_image_of_another_spacing_and_extent_is_resampled(
    make_heart_pair, pair, baseline_result, write_nifti
):
    fine = make_heart_pair((64, 100), (2.0, 2.0))

    def write_centered_nifti(name, array, voxel_size):
        affine = np.diag([voxel_size, voxel_size, 1.0, 1.0])
        affine[:2, 3] = -voxel_size * (np.array(array.shape[::-1]) - 1) / 2
        return write_nifti(name, array, affine)

    result = mmreg.register(
        write_centered_nifti("fixed.nii", pair.fixed, 3), write_centered_nifti("moving.nii", fine.moving, 2)
    )
    score = compute_mean_dice(
        result, write_centered_nifti("labels.nii", fine.moving_labels, 2), pair.fixed_labels
    )
    assert score > compute_mean_dice(baseline_result, pair.moving_labels, pair.fixed_labels) - 0.02
    assert result.warp(pair.fixed, inverse=True).shape == fine.moving.shape
    assert result.non_finite_voxels == 0


def test_warp_labels_accepts_a_single_slice_volume_for_a_2d_file(pair, write_nifti, make_oblique_affine):
    affine = make_oblique_affine(pair.spacing)
    result = mmreg.register(
        write_nifti("fixed.nii", pair.fixed, affine), write_nifti("moving.nii", pair.moving, affine)
    )
    labels = write_nifti("labels.nii", pair.moving_labels[None], affine)
    np.testing.assert_array_equal(result.warp_labels(labels), result.warp_labels(pair.moving_labels))


@pytest.mark.parametrize("name", ["moving", "mask"])
def test_register_rejects_a_disjoint_mask_and_without_alignment_a_disjoint_image(volume, write_nifti, name):
    shifted_affine = np.eye(4)
    shifted_affine[2, 3] = 6
    fixed = write_nifti("fixed.nii", volume.fixed, np.eye(4))
    shifted = write_nifti("shifted.nii", volume.moving, shifted_affine)
    with pytest.raises(mmreg.InputError, match=f"{name} (and|lies outside) the fixed image"):
        mmreg.register(
            fixed, **{"moving": fixed, name: shifted}, alignment="none" if name == "moving" else "auto"
        )


def test_register_is_bitwise_equal_in_every_grad_mode_and_has_no_side_effects(pair, baseline_result):
    fixed, moving = torch.tensor(pair.fixed), torch.tensor(pair.moving)
    rng_state = torch.get_rng_state()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            result = mmreg.register(fixed, moving, pair.spacing)
        assert torch.equal(result.forward, baseline_result.forward)
        assert torch.equal(result.inverse, baseline_result.inverse)
        assert not result.forward.requires_grad
    np.testing.assert_array_equal([fixed, moving], [pair.fixed, pair.moving])
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_register_leaks_no_memory():
    images = np.random.default_rng(0).random((2, 16, 16))

    def count_blocks_after(call_count):
        for _ in range(call_count):
            mmreg.register(*images, 3, levels=[(3, 1, 1, 3)], steps=1).warp(images[1])
        gc.collect()
        return sys.getallocatedblocks()

    before = count_blocks_after(100)
    assert count_blocks_after(1000) - before < 500  # a leak of one tensor a call would add 1,000


def test_register_batch_equals_register_for_each_pair(make_heart_pair, pair, baseline_result, write_nifti):
    small = make_heart_pair((40, 40), (3.5, 3.5))
    files = [write_nifti(f"{n}.nii", getattr(pair, n), np.diag([3.0, 3, 1, 1])) for n in ("fixed", "moving")]
    fixed = [pair.moving, small.fixed, files[0], pair.fixed]
    moving = [pair.fixed, small.moving, files[1], pair.moving]
    spacings = [pair.spacing, small.spacing, None, 2.0]
    fractions = []
    results = mmreg.register_batch(iter(fixed), iter(moving), spacings, progress=fractions.append)
    for result, *arguments in zip(results, fixed, moving, spacings, strict=True):
        assert compute_rms(result.forward - mmreg.register(*arguments).forward) < TOLERANCE
    assert fractions == sorted(fractions)
    assert fractions[-1] == pytest.approx(1)

    stacked = mmreg.register_batch(
        np.stack([pair.fixed] * 2), torch.tensor(np.stack([pair.fixed, pair.moving])), 3
    )
    assert compute_rms(stacked[0].forward) < TOLERANCE
    assert compute_rms(stacked[1].forward - baseline_result.forward) < TOLERANCE
    assert mmreg.register_batch(np.zeros((0, 8, 8)), np.zeros((0, 8, 8))) == []


def test_register_batch_splits_a_batch_over_the_memory_limit(pair, baseline_result, monkeypatch):
    monkeypatch.setattr("mmreg.solver.batching._choose_batch_size", lambda *_: 2)
    results = mmreg.register_batch([pair.fixed] * 3, [pair.moving, pair.fixed, pair.moving], pair.spacing)
    for result, expected in zip(results, [baseline_result.forward, 0, baseline_result.forward], strict=True):
        assert compute_rms(result.forward - expected) < TOLERANCE


def test_register_aligns_an_image_smaller_than_a_heart(pair):
    result = mmreg.register(pair.fixed, pair.moving, 0.01)
    assert compute_mean_dice(result, pair.moving_labels, pair.fixed_labels) > 0.8


IMAGE = np.ones((8, 9))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"moving": IMAGE.T}, r"shape of moving, \(9, 8\), is not that of the fixed image, \(8, 9\)"),
        ({"mask": IMAGE[1:]}, "shape of mask"),
        ({"mask": 0 * IMAGE}, "mask is empty"),
        ({"fixed": IMAGE[0]}, r"fixed: its shape is \(9,\)"),
        ({"moving": IMAGE[None, None]}, "moving: .* not that of a 2D or 3D image"),
        ({"fixed": IMAGE[:2], "moving": IMAGE[:2]}, "two axes of at least 3 voxels"),
        ({"fixed": np.broadcast_to(0.0, (9000, 9000))}, "fixed: .* over the limit"),
        ({"fixed": [[1, 2], [3]]}, "fixed: .*inhomogeneous"),
        ({"spacing": [1, [2, 3]]}, "spacing: .*inhomogeneous"),
        ({"moving": IMAGE * 1j}, "moving must hold real numbers"),
        ({"moving": IMAGE * np.nan}, "moving has no finite voxel"),
        ({"spacing": (1, 1, 1)}, "spacing must be 2 positive"),
        ({"spacing": 0}, "spacing must be 2 positive"),
        ({"device": "gpu"}, "device must be auto, cpu, cuda"),
        ({"device": "cuda:99"}, "not available"),
        ({"method": "demons"}, "method must be one of"),
    ],
)
def test_invalid_argument_is_named_in_the_error(arguments, message):
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.register(**{"fixed": IMAGE, "moving": IMAGE, **arguments})


def test_register_rejects_2d_images_in_planes_that_are_not_parallel(write_nifti, make_oblique_affine):
    fixed = write_nifti("fixed.nii", IMAGE, np.eye(4))
    moving = write_nifti("moving.nii", IMAGE, make_oblique_affine((1.0, 1.0)))
    with pytest.raises(mmreg.InputError, match=r"moving and the fixed image do not match: .*parallel plane"):
        mmreg.register(fixed, moving)


def test_register_rejects_a_spacing_that_contradicts_the_header(write_nifti):
    path = write_nifti("in.nii", IMAGE, np.diag([2.0, 2, 1, 1]))
    with pytest.raises(mmreg.InputError, match="spacing is for images that have none"):
        mmreg.register(path, path, 3)


def test_invalid_batch_is_rejected_before_any_fit():
    fractions = []
    with pytest.raises(mmreg.InputError, match="pair 1: the shape of moving"):
        mmreg.register_batch([IMAGE, IMAGE], [IMAGE, IMAGE.T], progress=fractions.append)
    assert not fractions
    with pytest.raises(mmreg.InputError, match="fixed has 2 images, but moving has 1"):
        mmreg.register_batch([IMAGE, IMAGE], [IMAGE])
    with pytest.raises(mmreg.InputError, match="for one pair, use register"):
        mmreg.register_batch("fixed.nii", "moving.nii")


def test_registering_arrays_imports_neither_file_readers_nor_the_compiler():
    script = (
        "import sys, numpy, mmreg; image = numpy.eye(8); mmreg.register(image, image).warp_labels(image); "
        "mmreg.register(image, image, method='unet', device='cpu'); "
        "assert not {'nibabel', 'pydicom', 'PIL', 'matplotlib', 'torch._dynamo'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", script]).returncode == 0
