"""Motion correction against elastix, and templates against ANTs, timed alternately on one thread."""

import itertools
import os
import tempfile
from functools import partial

import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.core.interpolation import interpolate_labels, make_grid_points
from mmreg.core.labels import STRUCTURES
from mmreg.diagnostics.timing import measure_seconds
from mmreg.series.simulation import simulate_series

from .demons import convert_itk_field

os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"  # ANTs and elastix read it when they are imported
pytestmark = pytest.mark.long

SERIES_COUNT = 5
ELASTIX_SERIES_COUNT = 1  # it takes minutes for each
TEMPLATE_IMAGE_COUNT = 10
SKIP_REASON = "`make bench-all` installs the baselines"
ELASTIX_GRID_MM = 40.0  # more accurate than 24 or 64 on a training patient


@pytest.fixture(autouse=True)
def use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def load_slices(data_directory, pytestconfig, count):
    """Return (image, labels, spacing) of a mid-ventricular slice at end diastole of `count` ACDC patients."""
    directories = sorted((data_directory / "acdc" / pytestconfig.getoption("--split")).iterdir())
    count = min(count, pytestconfig.getoption("--pairs") or count)
    slices = []
    for directory in directories[:: len(directories) // count][:count]:
        label_path = min(directory.glob("*_gt.nii.gz"))
        image = mmreg.read_image(str(label_path).replace("_gt.nii", ".nii"))
        index = len(image.data) // 2 - 1
        labels = mmreg.read_image(label_path, labels=True).data[index]
        slices.append((image.data[index].astype(np.float32), labels, image.grid.spacing[1:]))
    return slices


def correct_with_mmreg(frames, spacing, device):
    results = mmreg.correct_motion(frames, spacing=spacing, device=device).results
    return np.array([result.forward.numpy() for result in results])


def run_elastix(fixed, moving, spacing, parameter_maps):
    """Return the displacement `(D, *grid)` in voxels."""
    import itk

    images = [itk.image_from_array(np.ascontiguousarray(array)) for array in (fixed, moving)]
    for image in images:
        image.SetSpacing(spacing[::-1])
    parameters = itk.ParameterObject.New()
    for parameter_map in parameter_maps:
        parameter_map["WriteResultImage"] = ["false"]
        parameters.AddParameterMap(parameter_map)
    _, transform = itk.elastix_registration_method(*images, parameter_object=parameters, log_to_console=False)
    with tempfile.TemporaryDirectory() as output_directory:
        field = itk.transformix_deformation_field(images[1], transform, output_directory=output_directory)
    return convert_itk_field(itk.array_from_image(field), spacing)


def correct_with_groupwise_elastix(frames, spacing, grid_mm=ELASTIX_GRID_MM):
    """Run the B-spline stack transform under the metric PCAMetric2 of Huizinga et al. (2016)."""
    import itk

    parameter_map = itk.ParameterObject.GetDefaultParameterMap("groupwise", 3, grid_mm)
    parameter_map["Metric"] = ["PCAMetric2"]
    parameter_map["SubtractMean"] = ["true"]
    parameter_map["ImagePyramidSchedule"] = list(map(str, [4, 4, 0, 2, 2, 0, 1, 1, 0]))
    parameter_map["GridSpacingSchedule"] = ["4", "2", "1"]
    return run_elastix(frames, frames, (1.0, *spacing), [parameter_map])[1:].swapaxes(0, 1)


def correct_with_pairwise_elastix(frames, spacing, grid_mm=ELASTIX_GRID_MM):
    """Register each frame to the last by mutual information: a translation, and then a B-spline."""
    import itk

    get_map = itk.ParameterObject.GetDefaultParameterMap
    fields = [
        run_elastix(frames[-1], frame, spacing, [get_map("translation", 3), get_map("bspline", 3, grid_mm)])
        for frame in frames[:-1]
    ]
    return np.array([*fields, np.zeros_like(fields[0])])


def build_with_mmreg(images, spacing, device):
    results = mmreg.build_template(images, spacing, device=device).results
    return np.array([result.forward.numpy() for result in results])


def build_with_ants(images, spacing):
    """Run `build_template`, and then register each image, since it returns no transforms.

    On these crops it is more accurate from the identity than from its default, the centres of mass.
    """
    import ants

    members = [ants.from_numpy(image.T / image.mean(), spacing=spacing[::-1]) for image in images]
    options = {"initial_transform": "Identity"}
    fields = []
    with tempfile.TemporaryDirectory() as directory:
        template = ants.build_template(image_list=members, output_dir=directory, **options)
        for index, member in enumerate(members):
            prefix = f"{directory}/final{index}_"
            transforms = ants.registration(template, member, "SyN", outprefix=prefix, **options)[
                "fwdtransforms"
            ]
            path = ants.apply_transforms(template, member, transforms, compose=prefix)
            fields.append(convert_itk_field(ants.image_read(path).numpy().swapaxes(0, 1), spacing))
    return np.array(fields)


def time_methods(methods, cases, device):
    """Return by name the seconds of a case, and the output for each case, after a warm-up on two images."""
    outputs = {name: [] for name in methods}
    seconds = dict.fromkeys(methods, 0.0)

    def run_method(name, case):
        outputs[name].append(methods[name](*case))

    images, spacing = cases[0]
    for method in methods.values():
        method(images[-2:, :48, :48], spacing)
    for case, name in itertools.product(cases, methods):
        seconds[name] += measure_seconds(partial(run_method, name, case), device) / len(cases)
    return seconds, outputs


def record_rows(harness, title, seconds, notes):
    for name in list(seconds)[1:]:
        ours, baseline = seconds["mmreg"], seconds[name]
        note = f"{notes['mmreg']} against {notes[name]}"
        harness.record_row(f"{title}, against {name}", "s", ours, baseline, baseline / ours, note)


def count_folded(fields):
    return int((mmkernels.count_folds(torch.as_tensor(np.concatenate(fields)).float()) > 0).sum())


def describe_errors(all_series, fields):
    errors = np.array([x.measure_errors(field) for x, field in zip(all_series, fields, strict=True)])
    return f"{errors.mean():.2f} mm (worst frame {errors.max():.1f}, {count_folded(fields)} folded)"


def simulate_patients(data_directory, pytestconfig, count, contrast, motion):
    slices = load_slices(data_directory, pytestconfig, count)
    return [simulate_series(*x, contrast, motion, seed=seed) for seed, x in enumerate(slices)]


@pytest.mark.parametrize("motion", ["none", "shift", "breathing"])
@pytest.mark.parametrize("contrast", ["native", "post-contrast", "perfusion"])
def test_correction_accuracy(harness, data_directory, pytestconfig, contrast, motion):
    all_series = simulate_patients(data_directory, pytestconfig, SERIES_COUNT, contrast, motion)
    cases = [(series.frames, series.spacing) for series in all_series]
    methods = {"mmreg": partial(correct_with_mmreg, device=harness.device)}
    seconds, outputs = harness.benchmark.pedantic(time_methods, (methods, cases, harness.device))
    note = describe_errors(all_series, outputs["mmreg"])
    harness.record_row(f"{len(cases)} {contrast} series, motion: {motion}", "s", seconds["mmreg"], note=note)


@pytest.mark.parametrize(
    ("contrast", "motion"), [("native", "breathing"), ("post-contrast", "shift"), ("perfusion", "breathing")]
)
def test_correction_against_elastix(harness, data_directory, pytestconfig, contrast, motion):
    pytest.importorskip("itk", reason=SKIP_REASON)
    methods = {
        "mmreg": partial(correct_with_mmreg, device=harness.device),
        "elastix groupwise": correct_with_groupwise_elastix,
        "elastix pairwise": correct_with_pairwise_elastix,
    }
    all_series = simulate_patients(data_directory, pytestconfig, ELASTIX_SERIES_COUNT, contrast, motion)
    cases = [(series.frames, series.spacing) for series in all_series]
    seconds, outputs = harness.benchmark.pedantic(time_methods, (methods, cases, harness.device))
    notes = {name: describe_errors(all_series, fields) for name, fields in outputs.items()}
    record_rows(harness, f"{len(cases)} {contrast} series, motion: {motion}", seconds, notes)


def compute_pairwise_dice(labels, fields):
    """Return the mean Dice over the structures and over all pairs of images, in the template."""
    nodes = make_grid_points(labels.shape[1:], torch.device("cpu"))
    warped = [
        interpolate_labels(torch.as_tensor(x).long(), nodes + torch.as_tensor(field).float())
        for x, field in zip(labels, fields, strict=True)
    ]
    return np.mean(
        [
            2 * ((a == value) & (b == value)).sum() / ((a == value).sum() + (b == value).sum())
            for a, b in itertools.combinations(warped, 2)
            for value in STRUCTURES.values()
        ]
    )


def test_build_template(harness, data_directory, pytestconfig):
    pytest.importorskip("ants", reason=SKIP_REASON)
    methods = {"mmreg": partial(build_with_mmreg, device=harness.device), "ANTs": build_with_ants}
    images, labels, spacings = map(
        np.array, zip(*load_slices(data_directory, pytestconfig, TEMPLATE_IMAGE_COUNT), strict=True)
    )
    spacing = tuple(spacings.mean(0).tolist())
    seconds, outputs = harness.benchmark.pedantic(
        time_methods, (methods, [(images, spacing)], harness.device)
    )
    notes = {}
    for name, (fields,) in outputs.items():
        dice = compute_pairwise_dice(labels, fields)
        notes[name] = f"Dice {dice:.3f} ({count_folded([fields])} folded)"
    record_rows(harness, f"template of {len(images)} slices", seconds, notes)
