"""The global stage beside its baselines, and the default settings on pairs that are not one heartbeat."""

import os
import tempfile
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import mmreg
from mmreg.core.affine import convert_affine_to_voxels
from mmreg.diagnostics.timing import measure_seconds
from mmreg.metrics import dice

from .test_registration import load_scan_pairs

os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"  # ANTs and elastix read it when they are imported
pytestmark = [pytest.mark.long, pytest.mark.usefixtures("register_with_demons")]  # which sets one thread

RESCAN_COUNT = 8
SHIFT_MM = 15
TILT_DEGREES = 10
STRETCH = 0.06  # the standard deviation of each entry of an affine map's linear part
NOISE = 0.02  # of the 99th percentile
PATIENT_PAIR_COUNT = 10


def make_rescan(image, spacing, transform_type, generator):
    """Return a moved, noisy copy of `image`, and the homogeneous map from voxels of `image` to its own."""
    dimension = image.ndim
    axis = generator.normal(size=3) * [dimension == 3, dimension == 3, 1]
    linear = Rotation.from_rotvec(TILT_DEGREES * axis / np.linalg.norm(axis), degrees=True).as_matrix()
    linear = linear[:dimension, :dimension]
    if transform_type == "affine":
        linear = linear + STRETCH * generator.normal(size=linear.shape)
    shift = generator.normal(size=dimension)
    center = np.subtract(image.shape, 1) / 2
    matrix = np.eye(dimension + 1)
    matrix[:-1, :-1] = linear * spacing / np.c_[list(spacing)]
    matrix[:-1, -1] = center - matrix[:-1, :-1] @ center + SHIFT_MM * shift / np.linalg.norm(shift) / spacing
    moved = ndimage.affine_transform(np.float32(image), np.linalg.inv(matrix), order=1, mode="nearest")
    return moved + NOISE * np.percentile(image, 99) * generator.normal(size=image.shape), matrix


def measure_map_error(actual, expected, shape, spacing):
    """Return the mean distance in millimetres between two voxel maps, over the central half of each axis."""
    fractions = 0.25 + np.indices([5] * len(shape)).reshape(len(shape), -1).T / 8
    points = np.column_stack([fractions * np.subtract(shape, 1), np.ones(len(fractions))])
    return np.linalg.norm(points @ (actual - expected)[:-1].T * spacing, axis=1).mean()


def align_with_mmreg(fixed, moving, spacing, transform_type, device):
    result = mmreg.register(fixed, moving, spacing, alignment=transform_type, deformable=False, device=device)
    return convert_affine_to_voxels(result.affine, result.fixed_grid.get_world_axes())


@pytest.mark.parametrize("transform_type", ["rigid", "affine"])
@pytest.mark.parametrize("dimension", [2, 3])
def test_global_stage(harness, data_directory, pytestconfig, dimension, transform_type):
    from . import alignment_baselines as baselines

    title, pairs = load_scan_pairs(data_directory, pytestconfig, "acdc", dimension)
    pairs = pairs[:: max(len(pairs) // RESCAN_COUNT, 1)][:RESCAN_COUNT]
    generator = np.random.default_rng(0)
    rescans = [make_rescan(pair.fixed, pair.spacing, transform_type, generator) for pair in pairs]
    methods = {
        "mmreg": partial(align_with_mmreg, device=harness.device),
        "SimpleITK": baselines.align_with_simpleitk,
    }
    if find_spec("ants") and find_spec("itk"):  # `make bench-all` installs them
        methods |= {"ANTs": baselines.align_with_ants, "elastix": baselines.align_with_elastix}
    errors = {name: [] for name in methods}
    seconds = {name: [] for name in methods}

    def align_pair(name, pair, moving, expected):
        actual = methods[name](pair.fixed, moving, pair.spacing, transform_type)
        errors[name].append(measure_map_error(actual, expected, moving.shape, pair.spacing))

    def run_methods():
        for align in methods.values():  # warm-up
            align(pairs[0].fixed, rescans[0][0], pairs[0].spacing, transform_type)
        for pair, rescan in zip(pairs, rescans, strict=True):
            for name in methods:
                seconds[name].append(
                    measure_seconds(partial(align_pair, name, pair, *rescan), harness.device)
                )

    harness.benchmark.pedantic(run_methods)
    our_ms = 1e3 * np.mean(seconds.pop("mmreg"))
    for name, values in seconds.items():
        baseline_ms = 1e3 * np.mean(values)
        note = f"median error {np.median(errors['mmreg']):.2f} against {np.median(errors[name]):.2f} mm"
        row_name = f"{transform_type} alignment against {name}, {title}"
        harness.record_row(row_name, "ms", our_ms, baseline_ms, baseline_ms / our_ms, note)


def test_liver_landmarks(harness, data_directory):
    def measure_landmark_error(moving_path):
        paths = moving_path.with_name("exhale.nii.gz"), moving_path
        result = mmreg.register(*paths, device=harness.device)
        fixed_points, moving_points = (
            np.loadtxt(path.with_suffix("").with_suffix(".csv"), delimiter=",", skiprows=1) for path in paths
        )
        mapped = result.warp_points(result.fixed_grid.to_voxels(fixed_points), inverse=True)
        before, after = (
            np.linalg.norm(x - moving_points, axis=1).mean()
            for x in (fixed_points, result.moving_grid.to_world(mapped))
        )
        harness.record_row(
            f"liver landmarks, {moving_path.name}", "mm", after, note=f"{before:.1f} mm before"
        )

    paths = sorted(data_directory.glob("liver/*/inhale*.nii.gz"))
    harness.benchmark.pedantic(lambda: list(map(measure_landmark_error, paths)))


def test_between_patients(harness, data_directory, pytestconfig):
    ants = pytest.importorskip("ants", reason="`make bench-all` installs the baselines")
    split = pytestconfig.getoption("--split", "validation")
    label_paths = [min(x.glob("*_gt.nii.gz")) for x in sorted((data_directory / "acdc" / split).iterdir())]

    def warp_with_mmreg(fixed, moving, labels):
        return mmreg.register(fixed, moving, device=harness.device).warp_labels(labels)

    def warp_with_ants(*paths):
        fixed, moving, labels = (ants.image_read(str(path)) for path in paths)
        with tempfile.TemporaryDirectory() as output_directory:
            transforms = ants.registration(fixed, moving, "SyN", outprefix=f"{output_directory}/")
            return ants.apply_transforms(fixed, labels, transforms["fwdtransforms"], "genericLabel").numpy().T

    scores = {warp_with_mmreg: [], warp_with_ants: []}

    def score_pair(warp_labels, fixed_labels, moving_labels):
        images = (path.with_name(path.name.replace("_gt", "")) for path in (fixed_labels, moving_labels))
        actual = warp_labels(*images, moving_labels)
        expected = mmreg.read_image(fixed_labels, labels=True).data
        scores[warp_labels].append(np.mean([dice(actual == label, expected == label) for label in (1, 2, 3)]))

    pairs = list(zip(label_paths[0::2], label_paths[1::2], strict=False))[:PATIENT_PAIR_COUNT]
    row = harness.time_each(
        f"between patients against ANTs' affine and SyN, acdc {split}",
        *([partial(score_pair, method, *pair) for pair in pairs] for method in scores),
    )
    row.note = "Dice {:.3f} against {:.3f}".format(*map(np.mean, scores.values()))
