"""The shipped segmentation network on validation patients: its Dice, and the ejection fraction of a cine."""

import time

import numpy as np
import pytest

import mmreg
from mmreg.core.labels import LV, MYOCARDIUM
from mmreg.io.datasets import find_patients
from mmreg.metrics import dice

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]

MAX_UNFLAGGED_ERROR = 15  # points of ejection fraction


@pytest.mark.parametrize("phase", ["end diastole", "end systole"])
@pytest.mark.parametrize("dataset", ["acdc/validation", "acdc_uncropped", "sunnybrook_uncropped/validation"])
def test_segmentation_dice(harness, data_directory, dataset, phase):
    scores = {LV: [], MYOCARDIUM: []}
    durations = []
    for patient in find_patients(data_directory / dataset):
        image, expected = map(mmreg.read_image, patient.files[phase == "end systole" :: 2])
        start_time = time.perf_counter()
        labels = mmreg.segment(image, device=harness.device)
        durations.append(time.perf_counter() - start_time)
        for label in scores.keys() & set(np.unique(expected.data)):
            scores[label].append(dice(labels == label, expected.data == label))
    note = "; ".join(f"Dice of label {label} {np.mean(x):.3f}" for label, x in scores.items() if x)
    harness.record_row(f"segment, {dataset}, {phase}", "ms", 1e3 * np.median(durations), note=note)


def test_ejection_fraction_without_labels(harness, data_directory):
    errors = []
    is_flagged = []
    durations = []
    for directory in sorted((data_directory / "sunnybrook_cine" / "validation").iterdir()):
        counts = [np.sum(mmreg.read_image(path).data == LV) for path in directory.glob("*_gt.nii.gz")]
        start_time = time.perf_counter()
        summary = mmreg.track(next(directory.glob("*_4d.nii.gz")), device=harness.device).summary()
        durations.append(time.perf_counter() - start_time)
        errors.append(summary["ef_percent"] - 100 * (1 - min(counts) / max(counts)))
        is_flagged.append(bool(summary["flags"]))
    unflagged_error = np.abs(errors)[np.logical_not(is_flagged)].max(initial=0)
    note = (
        f"error {np.abs(errors).mean():.1f}, bias {np.mean(errors):+.1f}, "
        f"at most {np.abs(errors).max():.1f}; {sum(is_flagged)} of {len(errors)} flagged, "
        f"the others at most {unflagged_error:.1f}"
    )
    harness.record_row("track without labels, sunnybrook", "ms", 1e3 * np.median(durations), note=note)
    assert unflagged_error < MAX_UNFLAGGED_ERROR
