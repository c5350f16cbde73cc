import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
from matplotlib.image import imsave

from mmreg.core.errors import InputError, format_error
from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.io import result_store
from mmreg.io.layouts import CINE_LAYOUT, PAIR_LAYOUT, PAIR_RECORD


def write_result(directory, file_names, text="new", *, overwrite=False, error=None, layout=PAIR_LAYOUT):
    with result_store.write_result_directory(directory, layout, overwrite=overwrite) as staged:
        for name in file_names:
            staged.get_path(name).write_text(text)
        if error:
            raise error
        staged.add_record({"text": text})


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_files_except_record(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.name != PAIR_RECORD}


def test_new_directory_has_its_files_and_default_permissions(tmp_path):
    directory = tmp_path / "parent" / "out"
    write_result(directory, ["forward.nii.gz"])
    assert result_store.read_record(directory)["files"] == ["forward.nii.gz"]
    assert list(directory.parent.iterdir()) == [directory]
    assert directory.stat().st_mode == directory.parent.stat().st_mode


def test_directory_with_result_is_rejected_without_overwrite(tmp_path):
    write_result(tmp_path, ["labels.nii.gz"], "old")
    with pytest.raises(FileExistsError, match="--overwrite"):
        write_result(tmp_path, ["labels.nii.gz"])
    assert read_files_except_record(tmp_path) == {"labels.nii.gz": "old"}


def test_result_that_appears_during_write_is_not_overwritten(tmp_path):
    with (
        pytest.raises(FileExistsError),
        result_store.write_result_directory(tmp_path / "out", overwrite=False),
    ):
        write_result(tmp_path / "out", ["forward.nii.gz"], "concurrent")
    assert result_store.read_record(tmp_path / "out")["text"] == "concurrent"


def test_overwrite_deletes_only_recorded_files(tmp_path):
    (tmp_path / "notes.txt").write_text("user")
    write_result(tmp_path, ["forward.nii.gz", "overview.png"], "old")
    (tmp_path / "labels.nii.gz").write_text("user")
    write_result(tmp_path, ["forward.nii.gz"], overwrite=True)
    expected = {"forward.nii.gz": "new", "labels.nii.gz": "user", "notes.txt": "user"}
    assert read_files_except_record(tmp_path) == expected


def test_overwrite_keeps_recorded_files_that_are_not_in_layout(tmp_path):
    (tmp_path / "notes.txt").write_text("user")
    (tmp_path / "result.json").write_text(json.dumps({"format": 1, "files": ["notes.txt"]}))
    write_result(tmp_path, [], overwrite=True)
    assert read_files_except_record(tmp_path) == {"notes.txt": "user"}


def test_interrupted_write_leaves_no_files_and_keeps_existing_result(tmp_path):
    write_result(tmp_path / "old", ["forward.nii.gz"], "old")
    for name in ("old", "new"):
        with pytest.raises(KeyboardInterrupt):
            write_result(tmp_path / name, ["forward.nii.gz"], overwrite=True, error=KeyboardInterrupt)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert read_files_except_record(tmp_path / "old") == {"forward.nii.gz": "old"}
    assert result_store.read_record(tmp_path / "old")["text"] == "old"


def test_killed_process_leaves_only_staging_directory(tmp_path):
    script = (
        "import os, signal\n"
        "from mmreg.io import result_store\n"
        "with result_store.write_result_directory('out', overwrite=False) as staged:\n"
        "    staged.get_path('forward.nii.gz').touch()\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert all(path.name.startswith(".mmreg-partial-") for path in tmp_path.iterdir())


@pytest.mark.parametrize("directory", ["file", "file/out"])
def test_file_is_rejected_as_output_directory_or_its_parent(tmp_path, directory):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is not a directory"):
        result_store.check_output_directory(tmp_path / directory, overwrite=True)


def test_read_record_rejects_newer_format_version(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="not a result of format 1"):
        result_store.read_record(tmp_path)


def test_read_field_reads_one_frame_of_a_cine(tmp_path):
    pytest.importorskip("nibabel")
    grid = Grid((4, 5), (1.5, 2.0))
    with result_store.write_result_directory(tmp_path, CINE_LAYOUT, overwrite=False) as staged:
        for frame in 2, 3:
            staged.add_field(f"forward_{frame:03d}", np.full((2, 4, 5), frame, np.float32), grid)
        staged.add_record({})
    np.testing.assert_allclose(result_store.read_field(tmp_path, "forward_003", grid, CINE_LAYOUT), 3)
    required_names = [path.name for path in result_store.list_required_files(tmp_path, CINE_LAYOUT)]
    assert required_names == ["summary.json", "forward_002.nii.gz", "forward_003.nii.gz"]


@pytest.mark.parametrize("new_names", [["labels.nii"], []], ids=["replaced", "deleted"])
@pytest.mark.parametrize("edited_name", ["labels.nii.gz", PAIR_RECORD])
def test_overwrite_keeps_file_edited_without_changing_size_or_time(
    tmp_path, edit_in_place, edited_name, new_names
):
    write_result(tmp_path, ["forward.nii", "labels.nii"], "old")
    edit_in_place(tmp_path / edited_name, b"old", b"own")
    expected = read_files(tmp_path)
    with pytest.raises(FileExistsError, match=f"was modified.*{edited_name}"):
        write_result(tmp_path, new_names, overwrite=True)
    assert read_files(tmp_path) == expected


def test_overwrite_succeeds_once_edited_file_is_moved(tmp_path):
    write_result(tmp_path, ["labels.nii"], "old")
    (tmp_path / "labels.nii.gz").write_text("own")
    (tmp_path / "labels.nii.gz").rename(tmp_path / "corrected.nii.gz")
    write_result(tmp_path, ["labels.nii"], overwrite=True)
    assert read_files_except_record(tmp_path) == {"labels.nii.gz": "new", "corrected.nii.gz": "own"}


@pytest.mark.parametrize("name", ["labels.nii.gz", PAIR_RECORD])
def test_overwrite_keeps_unlisted_file(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=f"is kept.*{name}"):
        result_store.check_output_directory(tmp_path, overwrite=True, outputs=["labels"])
    with pytest.raises(FileExistsError, match=f"is kept.*{name}"):
        write_result(tmp_path, ["labels.nii"], overwrite=True)
    assert read_files(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize(("old_layout", "new_layout"), list(permutations([PAIR_LAYOUT, CINE_LAYOUT])))
def test_overwrite_keeps_labels_of_other_result_type(tmp_path, old_layout, new_layout):
    write_result(tmp_path, ["labels.nii"], "old", layout=old_layout)
    expected = read_files(tmp_path)
    with pytest.raises(FileExistsError, match=r"labels\.nii\.gz"):
        write_result(tmp_path, ["labels.nii"], overwrite=True, layout=new_layout)
    assert read_files(tmp_path) == expected


def test_record_without_digests_protects_files_that_are_newer(tmp_path):
    (tmp_path / "labels.nii.gz").write_text("old")
    (tmp_path / PAIR_RECORD).write_text(json.dumps({"format": 1, "files": ["labels.nii.gz"]}))
    os.utime(tmp_path / PAIR_RECORD, (1000, 1000))
    with pytest.raises(FileExistsError, match="was modified"):
        write_result(tmp_path, ["labels.nii"], overwrite=True)
    os.utime(tmp_path / "labels.nii.gz", (1001, 1001))
    write_result(tmp_path, ["labels.nii"], overwrite=True)
    assert read_files_except_record(tmp_path) == {"labels.nii.gz": "new"}


def test_kill_at_any_step_of_an_overwrite_leaves_no_false_record_and_is_replaceable(tmp_path, monkeypatch):
    directory = tmp_path / "out"
    write_result(directory, ["forward.nii", "warped.nii"], "old")
    snapshots = []

    def wrap_with_snapshot(operation):
        def snapshot_and_call(*arguments, **options):
            ignore = shutil.ignore_patterns(".mmreg-partial-*")
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots)), ignore=ignore))
            return operation(*arguments, **options)

        return snapshot_and_call

    with monkeypatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        write_result(directory, ["forward.nii", "labels.nii"], overwrite=True)

    assert not all((snapshot / PAIR_RECORD).exists() for snapshot in snapshots)
    for snapshot in snapshots:
        if (snapshot / PAIR_RECORD).exists():
            record = result_store.read_record(snapshot)
            assert [(snapshot / name).read_text() for name in record["files"]] == [record["text"]] * 2
        write_result(snapshot, ["inverse.nii"], "last", overwrite=True)
        assert read_files_except_record(snapshot) == {"inverse.nii.gz": "last"}


def write_noise(staged, name):
    """Write about 16 kB with the writer that `name` selects."""
    noise = np.random.default_rng(0).random((64, 64), np.float32)
    if name == "image":
        staged.add_image("warped", Image(noise, Grid(noise.shape, (1.0, 1.0))))
    elif name == "figure":
        imsave(staged.get_path("overview.png"), noise)
    staged.add_record({"values": noise.tolist()} if name == "record" else {})


@pytest.mark.parametrize("size_limit", [0, 2000])
@pytest.mark.parametrize(
    ("name", "compress"), [("image", True), ("image", False), ("figure", True), ("record", True)]
)
def test_full_disk_names_output_and_keeps_earlier_result(
    tmp_path, limit_file_size, name, compress, size_limit
):
    pytest.importorskip("nibabel")
    write_result(tmp_path / "old", ["warped.nii"], "old")
    expected = read_files(tmp_path / "old")
    for directory in tmp_path / "old", tmp_path / "parent" / "new":
        with (
            pytest.raises(OSError, match="File too large") as error_info,
            limit_file_size(size_limit),
            result_store.write_result_directory(directory, overwrite=True, compress=compress) as staged,
        ):
            write_noise(staged, name)
        assert format_error(error_info.value) == f"{directory}: File too large"
    assert os.listdir(tmp_path) == ["old"]
    assert read_files(tmp_path / "old") == expected
