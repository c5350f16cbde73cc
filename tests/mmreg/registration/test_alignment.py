"""The global stage, through `register`."""

from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch
from scipy import ndimage

import mmkernels
import mmreg
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, Image
from mmreg.phantom import Heart, Phantom
from mmreg.registration.alignment import align_pairs
from mmreg.registration.inputs import read_pair

pytestmark = pytest.mark.filterwarnings("ignore:.*(has probably failed|have flags)")

VOLUME = (16, 32, 36), (2, 3, -2), 10


def align_images(fixed, moving, spacing=None, **options):
    return mmreg.register(fixed, moving, spacing, deformable=False, **options)


def measure_error(result, expected_forward):
    return np.linalg.norm(result.forward.numpy(force=True) - expected_forward, axis=0).mean()


def place_image(data, affine):
    return Image(data, Grid(data.shape, np.linalg.norm(affine[:3, : data.ndim], axis=0)[::-1], affine[:3]))


@pytest.mark.parametrize(
    ("arguments", "expected_type"),
    [
        ((), "rigid"),
        (((56, 64), (-9, 12), 130), "rigid"),
        (((56, 64), (2, 1), 5, 1.15), "affine"),
        (VOLUME, "rigid"),
    ],
    ids=["near", "far", "stretched", "3D"],
)
def test_default_alignment_recovers_the_map_and_its_type(make_moved_pair, device, arguments, expected_type):
    pair = make_moved_pair(*arguments)
    result = align_images(pair.fixed, pair.moving, device=device)
    assert result.alignment == expected_type
    assert result.schedules == ("none",)
    assert measure_error(result, pair.forward) < 0.05
    assert result.similarity_before < 0.7 < 0.98 < result.similarity_after
    assert result.loss_after < result.loss_before
    assert not result.flags


@pytest.mark.parametrize("change_contrast", [np.negative, np.abs])
def test_alignment_ignores_the_contrast(make_moved_pair, change_contrast):
    pair = make_moved_pair()
    assert measure_error(align_images(pair.fixed, change_contrast(pair.moving)), pair.forward) < 0.1


def test_explicit_type_restricts_the_map_in_world_coordinates(make_moved_pair):
    pair = make_moved_pair((56, 64), (2, 1), 3, 1.05)
    translation, rigid, affine = (
        align_images(pair.fixed, pair.moving, (1.0, 1.5), alignment=name).affine[:3, :3]
        for name in ("translation", "rigid", "affine")
    )
    np.testing.assert_allclose(translation, np.eye(3), atol=1e-9)
    np.testing.assert_allclose(rigid @ rigid.T, np.eye(3), atol=1e-9)
    assert np.linalg.det(affine) == pytest.approx(1.05, abs=0.005)


def test_aligned_heartbeat_gets_no_global_map(make_heart_pair):
    pair = make_heart_pair()
    result, expected = (mmreg.register(pair.fixed, pair.moving, 3, alignment=x) for x in ("auto", "none"))
    assert result.alignment == "none"
    np.testing.assert_array_equal(result.affine, np.eye(4))
    assert torch.equal(result.forward, expected.forward)


def test_moved_heartbeat_gets_a_map_and_a_deformation(make_heart_pair):
    pair = make_heart_pair((64, 64), (3.0, 3.0))
    moving, labels = (np.roll(x, (7, -9), (0, 1)) for x in (pair.moving, pair.moving_labels))
    result = mmreg.register(pair.fixed, moving, pair.spacing)
    assert result.affine[:2, 3] == pytest.approx([-27, 21], abs=2)
    assert mmreg.metrics.dice(result.warp_labels(labels) == 3, pair.fixed_labels == 3) > 0.93
    assert not mmkernels.count_folds(result.forward[None]).any()
    assert result.summary()["inverse_consistency_mean_mm"] < 0.3


def test_rigid_rescan_keeps_no_deformation(make_moved_pair):
    pair = make_moved_pair()
    noise = 0.005 * np.random.default_rng(1).normal(size=pair.fixed.shape)
    result = mmreg.register(pair.fixed + noise, pair.moving, 2)
    assert result.schedules == ("none",)
    assert measure_error(result, pair.forward) < 0.05


@pytest.mark.parametrize("amplitude", [0, 2])
def test_rescan_of_a_stack_keeps_a_deformation_only_for_a_local_motion(amplitude):
    shape = 5, 96, 96
    generator = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(generator.normal(size=shape), 2.5, axes=(1, 2))
    texture /= texture.std()
    nodes = np.indices(shape, float)
    bump = np.exp(-np.square(nodes[1:] - 48).sum(0) / (2 * 6**2))
    expected = 6 + amplitude * bump
    nodes[2] += expected
    fixed = ndimage.map_coordinates(texture, nodes, mode="nearest")
    fixed, moving = (x + 0.2 * generator.normal(size=shape) for x in (fixed, texture))
    result = mmreg.register(fixed, moving, (10, 1.5, 1.5))
    assert result.alignment == "rigid"
    assert (result.schedules == ("none",)) == (amplitude == 0)
    assert np.abs(result.forward[2].numpy() - expected)[bump > 0.75].mean() < 0.5


@pytest.mark.parametrize("amplitude", [0, 1.3])
def test_stack_moved_between_its_slices_keeps_only_a_local_motion(amplitude):
    shape = 7, 80, 80
    generator = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(generator.normal(size=shape), (0.7, 2.5, 2.5))
    texture /= texture.std()
    nodes = np.indices(shape, float)
    bump = np.exp(-np.square(nodes[1:] - 28).sum(0) / (2 * 7**2))
    nodes[2] += amplitude * bump
    fixed = ndimage.map_coordinates(texture, nodes, mode="nearest")
    moving = ndimage.shift(texture, (0.5, 0, 5), order=1, mode="nearest") + 0.05 * generator.normal(
        size=shape
    )
    result = mmreg.register(fixed, moving, (10, 1.5, 1.5))
    assert (result.schedules == ("none",)) == (amplitude == 0)
    errors = np.abs(result.forward[2].numpy() - 5 - amplitude * bump)[1:-1]
    assert errors[bump[1:-1] > 0.75].mean() < 0.5
    assert errors[:, 60:].mean() < 0.05
    assert not mmkernels.count_folds(result.forward[None]).any()


@pytest.mark.parametrize(("ejection_fraction", "frame"), [(0.6, 3), (0.3, 7)], ids=["scaling", "shift"])
def test_contraction_in_a_tight_crop_gets_no_global_map(ejection_fraction, frame):
    phantom = Phantom((24, 24), (3, 3), noise=0.02, heart=Heart(ejection_fraction=ejection_fraction))
    images = phantom.image(0), phantom.image(frame)
    result, expected = (mmreg.register(*images, 3, alignment=x) for x in ("auto", "none"))
    assert result.alignment == "none"
    assert torch.equal(result.forward, expected.forward)


def test_unet_registers_a_moved_heartbeat_of_inverted_contrast(make_heart_pair):
    pair = make_heart_pair((64, 64), (3.0, 3.0))
    moving, labels = (np.roll(x, (7, -9), (0, 1)) for x in (1 - pair.moving, pair.moving_labels))
    result = mmreg.register(pair.fixed, moving, pair.spacing, method="unet")
    assert (result.settings.loss, result.flags) == ("mi+mind", ())
    assert mmreg.metrics.dice(result.warp_labels(labels) == 3, pair.fixed_labels == 3) > 0.9


def test_failed_fit_after_a_global_map_is_flagged(make_moved_pair):
    pair = make_moved_pair()
    assert "poor_match" in mmreg.register(pair.fixed, -pair.moving, 2, loss="mse").flags


@pytest.mark.parametrize("amplitude", [0, 2])
def test_rescan_keeps_a_deformation_only_for_a_motion_in_some_channel(amplitude):
    noise = np.random.default_rng(0).normal(size=(2, 96, 96))
    static, moved = ndimage.gaussian_filter(noise, 2.5, axes=(1, 2))
    nodes = np.indices(static.shape, float)
    bump = np.exp(-np.square(nodes - 48).sum(0) / (2 * 8**2))
    static *= bump < 0.05  # so only the last channel shows the motion
    nodes[1] += 6 + amplitude * bump
    fixed = [0 * static] + [ndimage.shift(static, (0, -6), mode="nearest")] * 3
    fixed.append(ndimage.map_coordinates(moved, nodes, mode="nearest"))
    moving = np.stack([0 * static] + [static] * 3 + [moved])
    result = mmreg.register(np.stack(fixed), moving, 1.5, channel_axis=0)
    assert result.alignment == "rigid"
    assert (result.schedules == ("none",)) == (amplitude == 0)
    assert np.abs(result.forward[1].numpy() - 6 - amplitude * bump)[bump > 0.75].mean() < 0.5


@pytest.mark.parametrize("guide", ["labels", "channels"])
def test_guides_follow_the_map_between_disjoint_images(make_heart_pair, guide):
    pair = make_heart_pair((64, 64), (3.0, 3.0))

    def measure_dice(offset_mm):
        header = 3 * np.eye(4) + offset_mm * np.eye(4, k=3)
        fixed, fixed_labels = (place_image(x, 3 * np.eye(4)) for x in (pair.fixed, pair.fixed_labels))
        moving, moving_labels = (place_image(x, header) for x in (pair.moving, pair.moving_labels))
        options = {"fixed_labels": fixed_labels, "moving_labels": moving_labels}
        if guide == "channels":
            fixed, moving = (Cine(np.stack([x.data, x.data**2]), x.grid) for x in (fixed, moving))
            options = {"channel_axis": 0}
        actual = mmreg.register(fixed, moving, **options).warp_labels(moving_labels)
        return mmreg.metrics.dice(actual == 2, pair.fixed_labels == 2)

    assert measure_dice(900) == pytest.approx(measure_dice(0), abs=0.03)


@pytest.mark.parametrize("slice_count", [16, 1])
def test_disjoint_images_are_aligned_and_warped_both_ways(make_moved_pair, make_oblique_affine, slice_count):
    data = make_moved_pair(*VOLUME).fixed[:slice_count]
    header = make_oblique_affine((3.0, 2.0, 2.0))
    expected = np.eye(4)
    expected[:3, 3] = 300, -200, 500
    fixed, moving = place_image(data, header), place_image(data, expected @ header)
    result = mmreg.register(fixed, moving)
    np.testing.assert_allclose(result.affine, expected, atol=0.05)
    np.testing.assert_allclose(result.warp(moving), data, atol=2e-3)
    np.testing.assert_allclose(result.warp(fixed, inverse=True), data, atol=2e-3)
    points = [[0, 5, 6], [40, -30, 90]]
    for inverse in False, True:
        np.testing.assert_allclose(result.warp_points(points, inverse=inverse), points, atol=0.05)
    assert result.similarity_before == 0
    assert not result.flags


def test_overview_of_disjoint_images_shows_the_aligned_one(make_moved_pair, tmp_path):
    pytest.importorskip("imagecodecs")
    data = make_moved_pair().fixed
    result = align_images(
        place_image(data, 2 * np.eye(4)), place_image(data, 2 * np.eye(4) + 900 * np.eye(4, k=3))
    )
    result.save(tmp_path, outputs=["picture"])
    pixels = np.asarray(PIL.Image.open(tmp_path / "overview.png").convert("RGB"))
    assert (pixels == (255, 255, 0)).all(-1).mean() < 0.01  # yellow marks missing data


def test_mask_and_non_finite_voxels_select_what_is_aligned(make_moved_pair):
    pair = make_moved_pair()
    mask = np.zeros(pair.fixed.shape, bool)
    mask[:, :26] = True
    fixed = np.where(mask, pair.fixed, pair.moving)
    assert measure_error(align_images(fixed, pair.moving), 0) < 0.1
    assert measure_error(align_images(fixed, pair.moving, mask=mask), pair.forward) < 0.2
    assert measure_error(align_images(np.where(mask, fixed, np.nan), pair.moving), pair.forward) < 0.2


def test_slices_share_one_map_in_their_plane(make_moved_pair):
    pair = make_moved_pair((4, 40, 44), (0, 3, -4), 8)
    result = align_images(pair.fixed, pair.moving, (8, 1, 1), slices=True)
    assert result.forward[0].abs().max() < 1e-5
    assert measure_error(result, pair.forward) < 0.05


def test_alignment_of_a_pair_does_not_depend_on_its_batch_or_its_scale(make_moved_pair, device):
    pairs = [
        make_moved_pair(),
        make_moved_pair((56, 64), (0, 0), 0),
        make_moved_pair((56, 64), (-9, 12), 130),
    ]
    results = mmreg.register_batch(
        [x.fixed for x in pairs],
        [x.moving for x in pairs],
        [(0.1, 0.1), (1.0, 1.0), (3.0, 3.0)],
        deformable=False,
        device=device,
    )
    assert [result.alignment for result in results] == ["rigid", "none", "rigid"]
    for pair, result in zip(pairs, results, strict=True):
        assert (
            measure_error(result, align_images(pair.fixed, pair.moving, device="cpu").forward.numpy()) < 1e-3
        )


@pytest.mark.parametrize("shape", [(3, 3), (12, 12), (64, 64), (3, 9, 9)])
def test_unrelated_noise_and_constant_images_get_no_map(shape):
    noise = np.random.default_rng(0).normal(size=(2, *shape))
    assert align_images(*noise).alignment == "none"
    assert align_images(noise[0], 0 * noise[1], alignment="affine").forward.abs().max() < 1e-5


@pytest.fixture(scope="module", params=[(), VOLUME], ids=["2D", "3D"])
def moved_scan(request, make_moved_pair, make_oblique_affine):
    """A pair with world coordinates and a bend besides its rigid motion, and its result."""
    pair = make_moved_pair(*request.param)
    points = np.indices(pair.fixed.shape).astype(float)
    points[-1] += 1.5 * np.sin(points[-2] / 6) * np.sin(np.pi * points[-1] / (points.shape[-1] - 1))
    header = make_oblique_affine((3.0, 3.0, 3.0)) if request.param else np.diag([-3.0, -3, 1, 1])
    fixed = place_image(ndimage.map_coordinates(pair.fixed, points, order=1, mode="nearest"), header)
    moving = place_image(pair.moving, header)
    return fixed, moving, mmreg.register(fixed, moving, refit="never")


def test_saved_result_restores_both_parts(moved_scan, tmp_path):
    pytest.importorskip("nibabel")
    fixed, moving, result = moved_scan
    assert result.alignment != "none"
    assert result.schedules == ("cardiac",)
    result.save(tmp_path, picture=False)
    loaded = mmreg.load(tmp_path)
    assert (loaded.alignment, loaded.schedules) == (result.alignment, result.schedules)
    np.testing.assert_allclose(loaded.affine, result.affine, atol=1e-9)
    np.testing.assert_allclose(loaded.warp(moving), result.warp(moving), atol=1e-4)
    np.testing.assert_allclose(loaded.warp(fixed, inverse=True), result.warp(fixed, inverse=True), atol=1e-4)
    np.testing.assert_allclose(loaded.jacobian_determinant(), result.jacobian_determinant(), atol=1e-4)


def test_itk_reproduces_the_points_from_the_saved_files(moved_scan, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    pytest.importorskip("nibabel")
    fixed, _, result = moved_scan
    result.save(tmp_path, outputs=["fields"])

    def read_field(name):
        return sitk.DisplacementFieldTransform(
            sitk.ReadImage(tmp_path / f"{name}.nii.gz", sitk.sitkVectorFloat64)
        )

    affine = sitk.ReadTransform(tmp_path / "affine.mat")
    voxels = np.random.default_rng(0).uniform(0.35, 0.65, (9, fixed.data.ndim)) * fixed.data.shape
    for transform, inverse in [
        (read_field("forward"), True),
        (sitk.CompositeTransform([affine, read_field("forward_deformation")]), True),
        (sitk.CompositeTransform([read_field("inverse_deformation"), affine.GetInverse()]), False),
    ]:
        actual = [transform.TransformPoint(point) for point in fixed.grid.to_world(voxels).tolist()]
        expected = fixed.grid.to_world(result.warp_points(voxels, inverse=inverse))
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_initial_transform_continues_a_result_with_its_deformation(moved_scan):
    fixed, moving, result = moved_scan
    repeated = align_images(fixed, moving, initial_transform=result, alignment="none")
    assert measure_error(repeated, result.forward.numpy()) < 1e-4
    assert repeated.similarity_after == pytest.approx(result.similarity_after, abs=0.01)
    continued = mmreg.register(fixed, moving, initial_transform=result, refit="never")
    assert continued.similarity_after > result.similarity_after - 0.005
    assert measure_error(continued, result.forward.numpy()) < 1
    assert not mmkernels.count_folds(continued.forward[None]).any()


def test_initial_transform_applies_to_a_crop_of_its_fixed_image(moved_scan):
    fixed, moving, result = moved_scan
    affine = np.array(fixed.grid.affine)
    affine[:, 3] += 5 * affine[:, 0]
    data = fixed.data[..., 5:]
    crop = Image(data, replace(fixed.grid, shape=data.shape, affine=affine))
    repeated = align_images(crop, moving, initial_transform=result, alignment="none")
    assert measure_error(repeated, result.forward[..., 5:].numpy()) < 1e-4


def test_composite_that_folds_is_repaired(make_shift_result):
    image = np.random.default_rng(0).normal(size=(20, 24))
    initial = make_shift_result((0, 0), image.shape)
    initial.forward[1, 8:12, 10] = 1.2
    result = align_images(image, image, initial_transform=initial, alignment="none")
    assert not mmkernels.count_folds(result.forward[None]).any()
    assert result.repair.scale == 1
    assert result.forward.max() > 0.5


@pytest.mark.parametrize("suffix", [".tfm", ".mat", ".h5"])
def test_initial_transform_reads_an_itk_file(make_moved_pair, tmp_path, suffix):
    sitk = pytest.importorskip("SimpleITK")
    pair = make_moved_pair()
    transform = sitk.Euler2DTransform((63, 55), -np.radians(12), (-10, 8))
    sitk.WriteTransform(transform, tmp_path / f"start{suffix}")
    result = align_images(pair.fixed, pair.moving, 2, initial_transform=tmp_path / f"start{suffix}")
    assert result.alignment == "none"
    assert measure_error(result, pair.forward) < 1e-4


@pytest.mark.parametrize(
    ("make_source", "message"),
    [
        (lambda sitk: np.eye(4), "must be a Result, or the path"),
        (lambda sitk: sitk.ScaleTransform(2, (-1, 1)), "neither mirror nor flatten"),
        (lambda sitk: sitk.BSplineTransform(2), "is not linear"),
        (lambda sitk: b"no transform", "not an ITK transform file"),
    ],
)
def test_invalid_initial_transform_is_rejected(tmp_path, make_source, message):
    sitk = pytest.importorskip("SimpleITK")
    source = make_source(sitk)
    path = tmp_path / "start.tfm"
    if isinstance(source, bytes):
        path.write_bytes(source)
    elif isinstance(source, sitk.Transform):
        sitk.WriteTransform(source, path)
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.register(np.eye(9), np.eye(9), initial_transform=path if path.exists() else source)


@pytest.mark.parametrize("arguments", [((56, 64), (-9, 12), 130), VOLUME], ids=["2D", "3D"])
def test_formulas_give_the_same_result_in_torch_as_in_numpy(
    make_moved_pair, disable_numpy_formulas, arguments
):
    pair = make_moved_pair(*arguments)
    expected = align_images(pair.fixed, pair.moving, device="cpu")
    disable_numpy_formulas()
    actual = align_images(pair.fixed, pair.moving, device="cpu")
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-3)
    assert actual.contrast_evidence == pytest.approx(expected.contrast_evidence, abs=1e-4)


def test_default_device_does_not_change_the_alignment(make_moved_pair):
    pair = make_moved_pair((40, 44))
    inputs = read_pair(pair.fixed, pair.moving, None, None)
    with torch.device("meta"):
        (alignment,) = align_pairs([inputs], "auto", False, torch.device("cpu")).values()
    np.testing.assert_allclose(alignment.affine.matrices[0], pair.matrix, atol=0.05)


def test_tracking_rejects_a_global_stage():
    with pytest.raises(mmreg.InputError, match="not to tracking a cine"):
        mmreg.track(np.zeros((3, 1, 9, 9)), alignment="rigid")
