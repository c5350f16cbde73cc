"""Tracking of cines: its accuracy against reference labels and the phantom, and the time of a whole study."""

import os
import re
import subprocess
import sys
import tarfile
from functools import partial

import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.diagnostics import timing
from mmreg.metrics import dice
from mmreg.phantom import Heart, Phantom

pytestmark = pytest.mark.long
CONTOUR_FRAMES = {"SCD0000101": (18, 7), "SCD0000201": (19, 6)}  # by study: end diastole, end systole
VENTRICLES = {"lv": LV, "rv": RV}
# A child's peak memory starts at that of its parent, so a small process launches the command.
MEASURE_PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
WRONG_EF_ERROR = 12  # points
ACCURATE_EF_ERROR = 5
NORMAL_PATIENTS = range(61, 81)  # of ACDC


@pytest.fixture(scope="session")
def extract_study(data_directory, tmp_path_factory):
    """A function that extracts a Sunnybrook study, and returns its DICOM and its contour directory."""
    pytest.importorskip("pydicom", reason="reading the studies needs pydicom")

    def extract_archive(name):
        directory = tmp_path_factory.mktemp(name)
        with tarfile.open(data_directory / "sunnybrook_dicom" / f"{name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        return directory / name, next(directory.glob("SC-*"))

    return extract_archive


@pytest.fixture
def acdc_pairs(data_directory, pytestconfig):
    """The end-diastolic and end-systolic volume of each ACDC patient."""
    pytest.importorskip("nibabel", reason="reading the scans needs nibabel")
    from mmreg.io.datasets import find_patients

    split_directory = data_directory / "acdc" / pytestconfig.getoption("--split", "validation")
    return [patient.read_pairs(3)[0] for patient in find_patients(split_directory)]


def track_pair(pair, **options):
    frames = np.stack([pair.fixed, pair.moving])
    return mmreg.track(frames, pair.fixed_labels, frame=0, spacing=pair.spacing, **options)


def time_without_baseline(harness, name, calls):
    """Time each call once, and return the table's row."""
    row = harness.time_each(name, calls, [lambda: None] * len(calls))
    row.baseline = None
    row.ratio = None
    return row


def time_tracking(harness, name, *arguments, **options):
    """Time one call of `track`, and return the table's row and the result."""
    results = []

    def run_tracking():
        results.append(mmreg.track(*arguments, device=harness.device, **options))

    row = time_without_baseline(harness, name, [run_tracking])
    return row, results[0]


def warp_masks(masks, displacement):
    """Warp masks (C, *grid) by a displacement (D, *grid)."""
    return mmkernels.warp(torch.tensor(masks).float()[None], torch.tensor(displacement)[None])[0].numpy()


def compute_ejection_fraction(ed_volume, es_volume):
    return 100 - 100 * es_volume / ed_volume


def compute_labeled_ejection_fraction(pair, value):
    return compute_ejection_fraction((pair.fixed_labels == value).sum(), (pair.moving_labels == value).sum())


def format_errors(errors):
    """Return the mean absolute error, the bias and the 95% limits of agreement."""
    bias = np.mean(errors)
    half_width = 1.96 * np.std(errors, ddof=1)
    limits = f"{bias - half_width:+.0f} to {bias + half_width:+.0f}"
    return f"mean absolute error {np.abs(errors).mean():.1f}, bias {bias:+.1f} ({limits})"


def format_flags(errors, trackings):
    """Return how many of the wrong and of the accurate ejection fractions have a flag."""
    is_flagged = np.array([bool(tracking.summary()["flags"]) for tracking in trackings])
    wrong = is_flagged[np.abs(errors) > WRONG_EF_ERROR]
    accurate = is_flagged[np.abs(errors) <= ACCURATE_EF_ERROR]
    return (
        f"flags on {wrong.sum()} of {len(wrong)} over {WRONG_EF_ERROR} points off, "
        f"and on {accurate.sum()} of {len(accurate)} within {ACCURATE_EF_ERROR}"
    )


def format_jacobian_spread(trackings):
    """Return the mean over the patients of the determinant's standard deviation in the myocardium."""
    deviations = [
        np.asarray(x.jacobian_determinant(x.summary()["es_frame"]))[
            x.labels[x.reference_frame] == MYOCARDIUM
        ].std()
        for x in trackings
    ]
    return f"standard deviation of the Jacobian {np.mean(deviations):.3f}"


def test_ejection_fraction_against_demons(harness, register_with_demons, acdc_pairs):
    """From the end-diastolic labels alone. Demons runs in 3D, and its volumes include partial voxels too."""
    trackings = {}  # by the index of the patient
    demons_fractions = {}

    def run_tracking(index):
        trackings[index] = track_pair(acdc_pairs[index], device=harness.device)

    def run_demons(index):
        pair = acdc_pairs[index]
        displacement = register_with_demons(pair.moving, pair.fixed, pair.spacing)
        masks = np.stack([pair.fixed_labels == value for value in VENTRICLES.values()])
        padding = [(0, 0), (1, 1), (0, 0), (0, 0)]  # an empty slice at each end, as in `track`
        warped_masks = warp_masks(np.pad(masks, padding), np.pad(displacement, padding))[:, 1:-1]
        demons_fractions[index] = compute_ejection_fraction(masks.sum((1, 2, 3)), warped_masks.sum((1, 2, 3)))

    indices = range(len(acdc_pairs))
    row = harness.time_each(
        f"track against demons, acdc, {len(acdc_pairs)} pairs",
        [partial(run_tracking, index) for index in indices],
        [partial(run_demons, index) for index in indices],
    )
    row.note = format_jacobian_spread(trackings.values())
    for column, (ventricle, value) in enumerate(VENTRICLES.items()):
        expected = np.array(
            [compute_labeled_ejection_fraction(acdc_pairs[index], value) for index in trackings]
        )
        key = "ef_percent" if ventricle == "lv" else "rv_ef_percent"
        errors = [x.summary()[key] for x in trackings.values()] - expected
        note = f"{format_errors(errors)}; {format_flags(errors, trackings.values())}"
        harness.record_row(f"  ejection fraction, {ventricle}, mmreg", "", 0, note=note)
        errors = [demons_fractions[index][column] for index in trackings] - expected
        harness.record_row(f"  ejection fraction, {ventricle}, demons", "", 0, note=format_errors(errors))


def test_ejection_fraction_of_whole_beats(harness, data_directory, pytestconfig):
    trackings = []
    errors = []
    split_directory = data_directory / "sunnybrook_cine" / pytestconfig.getoption("--split", "validation")
    for directory in sorted(split_directory.iterdir()):
        labels = {  # by frame index; the file names count from 1
            int(re.search(r"frame(\d+)", path.name)[1]) - 1: mmreg.read_image(path).data
            for path in directory.glob("*_gt.nii.gz")
        }
        counts = {frame: np.sum(x == LV) for frame, x in labels.items()}
        ed_frame = max(counts, key=counts.get)
        cine_path = next(directory.glob("*_4d.nii.gz"))
        trackings.append(mmreg.track(cine_path, labels[ed_frame], frame=ed_frame, device=harness.device))
        expected = compute_ejection_fraction(max(counts.values()), min(counts.values()))
        errors.append(trackings[-1].summary()["ef_percent"] - expected)
    note = f"{format_errors(errors)}; {format_flags(errors, trackings)}; {format_jacobian_spread(trackings)}"
    harness.record_row(f"track, sunnybrook, {len(errors)} beats", "", 0, note=note)


def test_strain_of_normal_hearts(harness, data_directory):
    """The circumferential strain at end systole of ACDC's normal group, in both splits."""
    from mmreg.io.datasets import find_patients

    patients = [
        x for split in ("train", "validation") for x in find_patients(data_directory / "acdc" / split)
    ]
    pairs = [x.read_pairs(3)[0] for x in patients if int(x.name.removeprefix("patient")) in NORMAL_PATIENTS]
    strains = [track_pair(pair, device=harness.device).strain for pair in pairs]
    values = [strain.curves["circumferential"][1] for strain in strains]
    segments = [[curves["circumferential"][1] for curves in strain.segments.values()] for strain in strains]
    low, high = np.percentile(np.concatenate(segments), [2.5, 97.5])
    spread = np.mean([np.std(x, ddof=1) for x in segments])
    note = (
        f"global {np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}%; segments: standard deviation "
        f"within a heart {spread:.1f}, 95% from {low:.0f} to {high:.0f}, "
        f"all from {min(map(min, segments)):.0f} to {max(map(max, segments)):.0f}"
    )
    harness.record_row(f"circumferential strain, {len(pairs)} normal hearts", "", 0, note=note)


@pytest.mark.parametrize("smoothness", [8, 12, 16])
def test_strain_by_smoothness(harness, acdc_pairs, smoothness):
    """The mean peak strains of every second patient. Scans have no ground truth for strain."""
    summaries = []

    def run_tracking(pair):
        summaries.append(track_pair(pair, smoothness=smoothness, device=harness.device).summary())

    calls = [partial(run_tracking, pair) for pair in acdc_pairs[::2]]
    row = time_without_baseline(harness, f"track, smoothness {smoothness} mm", calls)
    keys = "circumferential_strain_percent", "radial_strain_percent", "ef_percent"
    row.note = ", ".join(f"{key} {np.mean([summary[key] for summary in summaries]):.1f}" for key in keys)


@pytest.mark.parametrize("name", CONTOUR_FRAMES)
def test_contour_dice_against_demons(harness, register_with_demons, extract_study, name):
    """From the end-diastolic contours alone. Dice is the mean over the slices with an end-systolic one."""
    from mmreg.io.contours import read_contours

    dicom_directory, contour_directory = extract_study(name)
    ed_frame, es_frame = CONTOUR_FRAMES[name]
    cine = mmreg.read_cine(dicom_directory)
    row, tracking = time_tracking(harness, f"track, {name}", cine, contour_directory, frame=ed_frame)
    contours = read_contours(contour_directory, cine)
    ed_cavity = contours[ed_frame][0]
    es_cavity = contours[es_frame][0]
    tracking_scores = []
    demons_scores = []
    for z in np.flatnonzero(es_cavity.any((1, 2))):
        expected = es_cavity[z] > 0.5
        tracking_scores.append(dice(tracking.labels[es_frame, z] == LV, expected))
        displacement = register_with_demons(
            cine.data[es_frame, z], cine.data[ed_frame, z], cine.grid.spacing[1:]
        )
        demons_scores.append(dice(warp_masks(ed_cavity[[z]], displacement)[0] > 0.5, expected))
    is_kept = (tracking.labels[es_frame] == LV).any((1, 2))[es_cavity.any((1, 2))]
    summary = tracking.summary()
    row.note = (
        f"Dice {np.mean(tracking_scores):.3f} / {np.mean(demons_scores):.3f}, "
        f"in the {is_kept.sum()} of {len(is_kept)} slices that the base does not leave "
        f"{np.mean(tracking_scores, where=is_kept):.3f} / {np.mean(demons_scores, where=is_kept):.3f}; "
        f"ejection fraction {summary['ef_percent']:.1f} at frames {summary['ed_frame']} and "
        f"{summary['es_frame']}, from contours {100 - 100 * es_cavity.sum() / ed_cavity.sum():.1f}"
    )


def measure_shares(phantom, tracking):
    """Return the tracked share of the myocardium's end-systolic rotation, and of its base's descent."""
    labels = phantom.labels(0)
    points = np.argwhere(labels == MYOCARDIUM)
    center = np.argwhere(labels == LV).mean(0)
    moved = (
        np.asarray(tracking.warp_points(points, phantom.es_frame)),
        phantom.map_points(points, 0, phantom.es_frame),
    )
    positions = [(x - center)[:, -2:] @ [1j, 1] for x in (points, *moved)]
    actual, expected = np.angle(positions[1:] / positions[0])
    shares = {"rotation": actual @ expected / (expected @ expected)}
    if len(phantom.shape) == 3:
        actual, expected = ((x - points)[points[:, 0] == points[:, 0].min(), 0].mean() for x in moved)
        shares["descent"] = actual / expected
    return shares


@pytest.mark.parametrize("ejection_fraction", [0.35, 0.6, 0.7])
@pytest.mark.parametrize("shape", [(128, 128), (12, 128, 128)])
def test_phantom_errors(harness, shape, ejection_fraction):
    phantom = Phantom(shape, noise=0.03, heart=Heart(ejection_fraction=ejection_fraction))
    frames = np.stack([phantom.image(frame) for frame in range(phantom.frames)])
    name = f"track, phantom {len(shape)}D, ejection fraction {ejection_fraction:.0%}"
    row, tracking = time_tracking(harness, name, frames, phantom.labels(0), spacing=phantom.spacing)
    summary = tracking.summary()
    expected_strains = phantom.strains(phantom.es_frame)
    errors = {"ejection fraction": summary["ef_percent"] - 100 * ejection_fraction}
    for component in "circumferential", "radial":
        errors[component] = summary[f"{component}_strain_percent"] - expected_strains[component]
    row.note = "errors: " + ", ".join(f"{measure} {error:+.1f}" for measure, error in errors.items())
    row.note += "; recovered: " + ", ".join(
        f"{x} {share:.2f}" for x, share in measure_shares(phantom, tracking).items()
    )


def test_cine_command_against_demons(harness, register_with_demons, extract_study, tmp_path, pytestconfig):
    """The command in a new process, from DICOM to report, against demons on each slice's pairs in memory."""
    name = "SCD0000101"
    dicom_directory, contour_directory = extract_study(name)
    ed_frame, _ = CONTOUR_FRAMES[name]
    cine = mmreg.read_cine(dicom_directory)
    moving_indices = [(frame, z) for frame, z in np.ndindex(cine.data.shape[:2]) if frame != ed_frame]
    pair_count = len(moving_indices)
    sample_count = min(pytestconfig.getoption("--pairs", None) or pair_count, pair_count)
    sampled_indices = [
        moving_indices[int((k + 0.5) * pair_count / sample_count)] for k in range(sample_count)
    ]
    peak_memory_gb = []

    def run_command(*options):
        command = [sys.executable, "-m", "mmreg", "cine", dicom_directory, "--out", tmp_path, "--overwrite"]
        command += [*options, "--device", harness.device]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        launcher = [sys.executable, "-S", "-c", MEASURE_PEAK_MEMORY]
        peak_memory_gb.append(int(subprocess.check_output(launcher + command, env=environment)) / 2**20)

    def run_demons():
        for frame, z in sampled_indices:
            register_with_demons(cine.data[ed_frame, z], cine.data[frame, z], cine.grid.spacing[1:])

    row = harness.time_each(
        "mmreg cine against demons, with contours",
        [partial(run_command, "--labels", contour_directory, "--frame", str(ed_frame))],
        [run_demons],
    )
    row.baseline *= pair_count / sample_count
    row.ratio = row.baseline / row.ours
    row.note = f"{peak_memory_gb[0]:.2f} GB; demons timed on {sample_count} of {pair_count} pairs"
    unlabeled_ms = 1e3 * timing.measure_seconds(run_command, harness.device)
    harness.record_row(
        "mmreg cine against demons, no labels",
        "ms",
        unlabeled_ms,
        row.baseline,
        row.baseline / unlabeled_ms,
        f"{peak_memory_gb[-1]:.2f} GB",
    )
