import pytest

from mmreg.core.errors import InputError
from mmreg.io.atomic import check_inputs_not_overwritten, write_file_atomically


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def write_file(path, *, overwrite, error=None):
    with write_file_atomically(path, overwrite=overwrite) as staged_path:
        staged_path.write_text("new")
        if error:
            raise error


@pytest.mark.parametrize("durable", [False, True])
def test_file_appears_only_after_block(tmp_path, durable):
    path = tmp_path / "parent" / "out.nii.gz"
    with write_file_atomically(path, overwrite=False, durable=durable) as staged_path:
        staged_path.write_text("new")
        assert staged_path.name == path.name
        assert not path.exists()
    assert read_files(path.parent) == {"out.nii.gz": "new"}


def test_existing_file_is_replaced_only_with_overwrite(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(FileExistsError, match="--overwrite"):
        write_file(tmp_path / "out", overwrite=False)
    assert read_files(tmp_path) == {"out": "old"}
    write_file(tmp_path / "out", overwrite=True)
    assert read_files(tmp_path) == {"out": "new"}


def test_interrupted_write_keeps_existing_file(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_file(tmp_path / "out", overwrite=True, error=KeyboardInterrupt)
    assert read_files(tmp_path) == {"out": "old"}


def test_directory_is_rejected_as_output_file(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a directory"):
        write_file(tmp_path, overwrite=True)


def test_output_that_resolves_to_input_is_rejected(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "input")
    check_inputs_not_overwritten([None, tmp_path / "input"], [tmp_path / "output"])
    with pytest.raises(InputError, match="input is an input"):
        check_inputs_not_overwritten([None, tmp_path / "input"], [tmp_path / "link"])


def test_full_disk_names_output_and_keeps_existing_file(tmp_path, limit_file_size):
    (tmp_path / "out").write_text("old")
    with pytest.raises(OSError, match="File too large") as error_info, limit_file_size(1):
        write_file(tmp_path / "out", overwrite=True)
    assert error_info.value.filename == str(tmp_path / "out")
    assert read_files(tmp_path) == {"out": "old"}
