import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mmreg
from mmreg.cine.loading import load_tracking
from mmreg.core.image import Cine

pytest.importorskip("nibabel")


def assert_curves_equal(actual, expected):
    assert list(actual) == list(expected)
    assert_allclose(list(actual.values()), list(expected.values()), rtol=0, atol=5e-4)


@pytest.mark.parametrize(("fixture_name", "compress"), [("tracked_slice", True), ("tracked_stack", False)])
def test_loaded_tracking_equals_saved_one(request, tmp_path, fixture_name, compress):
    expected = request.getfixturevalue(fixture_name).tracking
    expected.save(tmp_path, outputs=["cine", "labels", "fields", "tables"], compress=compress)

    actual = load_tracking(tmp_path)

    assert isinstance(actual, mmreg.Tracking)
    assert list(actual.summary().items()) == list(expected.summary().items())
    for name in "grid", "frame_count", "reference_frame", "times", "checks", "notes":
        assert getattr(actual, name) == getattr(expected, name)
    assert_array_equal(actual.labels, expected.labels, strict=True)
    assert_array_equal(actual.get_reference_image(), expected.get_reference_image(), strict=True)
    assert_curves_equal(actual.volumes, expected.volumes)
    assert_curves_equal(actual.strain.curves, expected.strain.curves)
    assert list(actual.strain.segments) == list(expected.strain.segments)
    assert_allclose(actual.strain.segments[9]["radial"], expected.strain.segments[9]["radial"], atol=5e-4)
    assert actual.motion.crop == expected.motion.crop
    assert actual.motion.settings == expected.motion.settings
    assert_allclose(actual.motion.inverse, expected.motion.inverse, atol=1e-5)
    assert_allclose(actual.get_displacements(3), expected.get_displacements(3), atol=1e-5)
    assert_allclose(actual.jacobian_determinant(3), expected.jacobian_determinant(3), atol=1e-4)
    points = np.argwhere(expected.labels[0])[::50]
    assert_allclose(actual.warp_points(points, 3), expected.warp_points(points, 3), atol=1e-4)


def test_outputs_that_were_not_stored_are_named(tracked_slice, tmp_path):
    tracked_slice.tracking.save(tmp_path, outputs=[])
    tracking = load_tracking(tmp_path)
    assert tracking.summary() == tracked_slice.tracking.summary()
    assert tracking.get_reference_image() is None
    outputs = {
        "study": "cine",
        "labels": "labels",
        "motion": "fields",
        "volumes": "tables",
        "strain": "tables",
    }
    for attribute, output in outputs.items():
        with pytest.raises(mmreg.InputError, match=f"saved without its {output}"):
            getattr(tracking, attribute)
    for output in "report", "surfaces":
        with pytest.raises(mmreg.InputError, match=f"saved without its {output}"):
            tracking.save(tmp_path / "copy", outputs=[output])
    assert not (tmp_path / "copy").exists()


def test_unlabeled_tracking_has_times_and_no_measurements(tracked_slice, tmp_path):
    cine = Cine(tracked_slice.frames[:3], tracked_slice.tracking.grid, times=(5.0, 40.0, 90.0))
    mmreg.track(cine, "none", frame=1).save(tmp_path, outputs=[])
    tracking = load_tracking(tmp_path)
    assert (tracking.times, tracking.reference_frame) == (cine.times, 1)
    assert (tracking.labels, tracking.volumes, tracking.strain) == (None, {}, None)


def test_get_displacements_reads_only_its_frame(tracked_slice, tmp_path):
    tracked_slice.tracking.save(tmp_path, outputs=["fields"])
    (tmp_path / "forward_002.nii.gz").write_bytes(b"")
    tracking = load_tracking(tmp_path)
    assert_allclose(tracking.get_displacements(1), tracked_slice.tracking.get_displacements(1), atol=1e-5)
    with pytest.raises(mmreg.InputError, match=r"forward_002\.nii\.gz: it is empty"):
        tracking.get_displacements(2)


def test_loaded_tracking_saves_stored_outputs(tracked_slice, tmp_path):
    tracked_slice.tracking.save(tmp_path / "first", outputs=["labels", "tables", "surfaces", "report"])
    load_tracking(tmp_path / "first").save(tmp_path / "second")
    first, second = ({x.name: x.read_bytes() for x in (tmp_path / n).iterdir()} for n in ("first", "second"))
    assert second == first


def test_files_of_later_result_are_not_mixed_in(tracked_slice, tracked_stack, tmp_path):
    tracked_slice.tracking.save(tmp_path, outputs=["tables"])
    tracking = load_tracking(tmp_path)
    tracked_stack.tracking.save(tmp_path, outputs=["tables"], overwrite=True)
    with pytest.raises(mmreg.InputError, match="overwritten after it was loaded"):
        np.asarray(tracking.volumes["lv"])


def test_incomplete_record_is_rejected(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"format": 1, "edv_ml": 100}))
    with pytest.raises(mmreg.InputError, match=r"summary\.json: it is not the record of a tracked cine"):
        load_tracking(tmp_path)


def test_record_selects_between_a_pair_and_a_cine_in_one_directory(tracked_slice, tmp_path):
    tracked_slice.tracking.save(tmp_path, outputs=[])
    (tmp_path / "result.json").write_text('{"reader": "A"}')
    assert isinstance(mmreg.load(tmp_path), mmreg.Tracking)
    (tmp_path / "result.json").unlink()
    mmreg.register(np.eye(8), np.eye(8)).save(tmp_path, outputs=["fields"])
    with pytest.warns(UserWarning, match="both a pair and a cine"):
        assert isinstance(mmreg.load(tmp_path), mmreg.Result)
    assert isinstance(mmreg.load(tmp_path / "result.json"), mmreg.Result)
    assert isinstance(mmreg.load(tmp_path / "summary.json"), mmreg.Tracking)
