"""Long-axis views of the Siemens study: tracked alone from their labels, and contoured from the stack's."""

import csv
import tarfile

import numpy as np
import pytest

import mmreg
from mmreg.core.labels import LV
from mmreg.metrics import dice

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]
ES_FRAME = 9


@pytest.fixture(scope="module")
def label_directory(data_directory):
    return data_directory / "siemens"


@pytest.fixture(scope="module")
def study_directory(label_directory, tmp_path_factory):
    pytest.importorskip("pydicom", reason="reading the study needs pydicom")
    directory = tmp_path_factory.mktemp("siemens")
    with tarfile.open(label_directory / "study.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def read_annulus(label_directory, series):
    """Return the mitral annulus, (frames, 2, 3) in LPS millimetres."""
    with open(label_directory / "landmarks.csv", newline="") as stream:
        rows = [x for x in csv.DictReader(stream) if (x["series"], x["name"]) == (series, "mitral_valve")]
    return np.array([[float(row[f"{axis}_mm"]) for axis in "xyz"] for row in rows]).reshape(-1, 2, 3)


def describe_view(view, label_directory):
    """Return the view's errors against the reference landmarks and labels, and its strain."""
    series = view.study.cine.series
    expected = read_annulus(label_directory, series)
    actual = view.motion.grid.to_world(np.insert(view.annulus_points, 0, 0, axis=-1))
    is_swapped = np.linalg.norm(expected - actual[:, ::-1], axis=-1).sum(1) < np.linalg.norm(
        expected - actual, axis=-1
    ).sum(1)
    errors = actual - np.where(is_swapped[:, None, None], expected[:, ::-1], expected)
    distances = np.linalg.norm(errors, axis=-1).mean(1)
    motion_error = np.linalg.norm(errors[ES_FRAME] - errors[0], axis=-1).mean()
    text = (
        f"{view.name}: annulus error at ED {distances[0]:.1f}, ES {distances[ES_FRAME]:.1f}, "
        f"mean {distances.mean():.1f}, of its motion {motion_error:.1f} mm; "
        f"endocardial strain {view.strain.curves['longitudinal_endocardial'].min():.1f}%"
    )
    labels = view.masks.make_label_map(view.study, view.motion.crop)
    for frame in 0, ES_FRAME:
        if (path := label_directory / f"{series}_frame{frame}.nii.gz").exists():
            expected_labels = mmreg.read_image(path, labels=True).data.reshape(labels[frame].shape)
            text += f"; Dice in frame {frame} {dice(labels[frame] == LV, expected_labels == LV):.3f}"
    return text


@pytest.mark.parametrize("series", ["14001", "16001", None])
def test_siemens_study(harness, study_directory, label_directory, series):
    """With `series` the view is tracked alone from its own labels, and otherwise with the stack."""
    labels = label_directory / f"{series or 'short_axis'}_frame0.nii.gz"
    results = []

    def run_tracking():
        results.append(mmreg.track(study_directory, labels, frame=0, series=series, device=harness.device))

    row = harness.time_each(f"Siemens, {series or 'stack and views'}", [run_tracking], [lambda: None])
    row.baseline = None
    row.ratio = None
    measures = results[0].measurements.long_axis
    row.note = (
        f"EF {results[0].summary()['ef_percent']:.0f}%; longitudinal strain "
        f"{measures.strain.curves['longitudinal'].min():.1f}%; mitral excursion "
        f"{measures.mitral_excursion_mm.max():.1f} mm"
    )
    if measures.tricuspid_excursion_mm is not None:
        row.note += f"; tricuspid excursion {measures.tricuspid_excursion_mm.max():.1f} mm"
    if (volumes := measures.biplane_volumes_ml) is not None:
        row.note += (
            f"; biplane EDV {volumes.max():.0f} mL, EF {100 - 100 * volumes.min() / volumes.max():.0f}%"
        )
    print("", row.note, *(describe_view(view, label_directory) for view in measures.views), sep="\n")
