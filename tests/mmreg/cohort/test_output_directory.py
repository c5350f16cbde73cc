import json
import os
import shutil
from unittest.mock import Mock

import pytest

from mmreg.cohort.output_directory import METADATA_FILE, lock_output_directory
from mmreg.core.errors import InputError
from mmreg.io import ownership
from mmreg.io.layouts import CINE_LAYOUT, PAIR_LAYOUT

FILE_NAMES = "forward.nii", "result.json"


def publish_text_case(output_directory, text, file_names=FILE_NAMES):
    """Publish the case "case", with `text` as its configuration hash and as the content of each file."""
    with output_directory.make_staging_directory("case") as staging_directory:
        for name in file_names:
            (staging_directory / name).write_text(text)
        output_directory.publish_case(staging_directory, "case", {"recipe": text})


def read_case_files(case_directory):
    return {path.name: path.read_text() for path in case_directory.glob("*") if path.name != METADATA_FILE}


def test_kill_at_any_step_leaves_a_complete_case_and_user_files(tmp_path, monkeypatch):
    output_path = tmp_path / "out"
    expected_files = {version: dict.fromkeys(FILE_NAMES, version) for version in ("old", "new")}
    with lock_output_directory(output_path, PAIR_LAYOUT) as output_directory:
        publish_text_case(output_directory, "old")
    (output_path / "case" / "notes.txt").write_text("user")
    snapshots = []

    def wrap_with_snapshot(operation):
        def snapshot_and_call(*arguments, **options):
            snapshots.append(shutil.copytree(output_path, tmp_path / str(len(snapshots))))
            return operation(*arguments, **options)

        return snapshot_and_call

    with monkeypatch.context() as patch:
        for name in "rename", "unlink", "rmdir":
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        with lock_output_directory(output_path, PAIR_LAYOUT) as output_directory:
            publish_text_case(output_directory, "new")

    recovered_versions = set()
    for snapshot in snapshots:
        generated_files = read_case_files(snapshot / "case")
        generated_files.pop("notes.txt", None)
        assert generated_files in (*expected_files.values(), {})
        with lock_output_directory(snapshot, PAIR_LAYOUT) as output_directory:
            version = output_directory.read_case_metadata("case")["recipe"]
        recovered_versions.add(version)
        assert read_case_files(snapshot / "case") == expected_files[version] | {"notes.txt": "user"}
        assert os.listdir(snapshot) == ["case"]
    assert recovered_versions == {"old", "new"}


def test_user_files_are_never_replaced(tmp_path):
    with lock_output_directory(tmp_path, PAIR_LAYOUT) as output_directory:
        (tmp_path / "scans").mkdir()
        assert output_directory.read_case_metadata("scans") == {}
        (tmp_path / "scans" / METADATA_FILE).write_text('{"batch": 3}')
        with pytest.raises(InputError, match="scans exists and was not written by mmreg batch"):
            output_directory.read_case_metadata("scans")

        publish_text_case(output_directory, "old")
        (tmp_path / "case" / "labels.nii").write_text("user")
        with pytest.raises(FileExistsError, match=r"is kept.*labels\.nii"):
            publish_text_case(output_directory, "new", ["labels.nii", "result.json"])
        (tmp_path / "case" / "forward.nii").write_text("own")
        with pytest.raises(FileExistsError, match=r"was modified.*forward\.nii"):
            output_directory.read_case_metadata("case")
    assert read_case_files(tmp_path / "case") == {
        "forward.nii": "own",
        "result.json": "old",
        "labels.nii": "user",
    }


def test_case_emptied_by_a_power_failure_is_replaced(tmp_path):
    with lock_output_directory(tmp_path, PAIR_LAYOUT) as output_directory:
        publish_text_case(output_directory, "old")
        for path in (tmp_path / "case").iterdir():
            path.write_bytes(b"")
        assert output_directory.read_case_metadata("case") == {}
        publish_text_case(output_directory, "new")
    assert read_case_files(tmp_path / "case") == {"forward.nii": "new", "result.json": "new"}


def test_second_lock_on_one_directory_is_rejected(tmp_path):
    with lock_output_directory(tmp_path, PAIR_LAYOUT) as output_directory:
        with (
            pytest.raises(InputError, match="another mmreg command"),
            lock_output_directory(tmp_path, PAIR_LAYOUT),
        ):
            pass
        assert output_directory.is_running


def test_edit_that_keeps_size_and_time_is_found_on_reading_and_on_publishing(tmp_path, edit_in_place):
    with lock_output_directory(tmp_path, PAIR_LAYOUT) as output_directory:
        publish_text_case(output_directory, "old")
        edit_in_place(tmp_path / "case" / "forward.nii", b"old", b"own")
        with pytest.raises(FileExistsError, match=r"was modified.*forward\.nii"):
            output_directory.read_case_metadata("case")
        with pytest.raises(FileExistsError, match=r"was modified.*forward\.nii"):
            publish_text_case(output_directory, "new")
    assert read_case_files(tmp_path / "case") == {"forward.nii": "own", "result.json": "old"}


def test_finished_case_is_hashed_only_once_after_a_copy(tmp_path, monkeypatch):
    with lock_output_directory(tmp_path / "out", PAIR_LAYOUT) as output_directory:
        publish_text_case(output_directory, "old")
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    hash_spy = Mock(wraps=ownership.compute_file_digest)
    monkeypatch.setattr(ownership, "compute_file_digest", hash_spy)
    for name, expected_count in ("out", 0), ("copy", 2), ("copy", 0):
        hash_spy.reset_mock()
        with lock_output_directory(tmp_path / name, PAIR_LAYOUT) as output_directory:
            assert output_directory.read_case_metadata("case")["recipe"] == "old"
        assert hash_spy.call_count == expected_count


@pytest.mark.parametrize(("text", "delay"), [("old", 0), ("own", 3600), ("longer", 0)])
def test_case_without_digests_is_checked_by_size_and_time(tmp_path, text, delay):
    case_directory = tmp_path / "case"
    case_directory.mkdir()
    metadata = {"format": 1, "recipe": "old", "sizes": {"forward.nii": 3, "result.json": None}}
    (case_directory / METADATA_FILE).write_text(json.dumps(metadata))
    for name, mtime in {"forward.nii": 1000 + delay, "result.json": 1000}.items():
        (case_directory / name).write_text(text)
        os.utime(case_directory / name, (mtime, mtime))
    with lock_output_directory(tmp_path, PAIR_LAYOUT) as output_directory:
        if text == "old":
            assert output_directory.read_case_metadata("case")["digests"].keys() == set(FILE_NAMES)
        else:
            with pytest.raises(FileExistsError, match=r"was modified.*forward\.nii"):
                output_directory.read_case_metadata("case")


def test_cine_does_not_replace_a_pair(tmp_path):
    with lock_output_directory(tmp_path, PAIR_LAYOUT) as output_directory:
        publish_text_case(output_directory, "old", ["labels.nii", "result.json"])
    with (
        lock_output_directory(tmp_path, CINE_LAYOUT) as output_directory,
        pytest.raises(InputError, match="another type of result"),
    ):
        publish_text_case(output_directory, "new", ["labels.nii", "summary.json"])
    assert read_case_files(tmp_path / "case") == {"labels.nii": "old", "result.json": "old"}
