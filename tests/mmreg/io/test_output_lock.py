import errno
import fcntl
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmreg.core.errors import InputError
from mmreg.io.atomic import write_file_atomically
from mmreg.io.output_lock import lock_output

HOLDER_SCRIPT = """
import sys
from mmreg.io.output_lock import lock_output
with lock_output(sys.argv[1]):
    print("locked", flush=True)
    sys.stdin.read()
"""


def acquire_lock(path, **options):
    with lock_output(path, **options):
        pass


def assert_locked(path):
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match=f"is writing to {path};"):
        pool.submit(acquire_lock, path).result()


@pytest.mark.parametrize("exists", [False, True])
def test_lock_refuses_other_process_until_holder_is_killed(tmp_path, exists):
    path = tmp_path / "out"
    if exists:
        path.mkdir()
    command = [sys.executable, "-P", "-c", HOLDER_SCRIPT, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        assert_locked(path)
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
    acquire_lock(path)
    assert list(tmp_path.rglob("*")) == [path] * exists


def test_lock_covers_other_spellings_and_a_directory_created_later(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with lock_output(tmp_path / "out"):
        assert_locked(tmp_path / "link" / "out")
        (tmp_path / "out").mkdir()
        assert_locked(tmp_path / "out")
        assert_locked(tmp_path / "out" / ".." / "out")


def test_locks_on_different_outputs_are_independent(tmp_path):
    with lock_output(tmp_path / "first"), ThreadPoolExecutor(1) as pool:
        pool.submit(acquire_lock, tmp_path / "second").result()
        assert_locked(tmp_path / "first")


def test_holder_can_write_and_keeps_the_lock(tmp_path):
    path = tmp_path / "parent" / "out.csv"
    with lock_output(path):
        with write_file_atomically(path, overwrite=False) as staged_path:
            staged_path.write_text("new")
        assert_locked(path)
    assert list(path.parent.iterdir()) == [path]


def test_run_is_accepted_inside_a_lock_but_not_inside_a_run(tmp_path):
    with lock_output(tmp_path), lock_output(tmp_path, is_run=True):
        acquire_lock(tmp_path)
        with pytest.raises(InputError, match="another mmreg command"):
            acquire_lock(tmp_path, is_run=True)


def test_failed_block_removes_only_the_directories_that_it_created(tmp_path):
    (tmp_path / "existing").mkdir()
    with pytest.raises(KeyError), lock_output(tmp_path / "existing" / "a" / "b" / "out"):
        raise KeyError
    assert list(tmp_path.rglob("*")) == [tmp_path / "existing"]


def test_lock_is_retaken_if_previous_holder_deleted_its_file(tmp_path, monkeypatch):
    original_flock = fcntl.flock

    def delete_file_and_lock(*arguments):
        monkeypatch.undo()
        next(tmp_path.iterdir()).unlink()
        original_flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", delete_file_and_lock)
    with lock_output(tmp_path / "out"):
        assert_locked(tmp_path / "out")


def test_file_system_without_locks_is_written_with_a_warning(tmp_path, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with pytest.warns(match="no locks"), write_file_atomically(tmp_path / "out", overwrite=False) as path:
        path.write_text("new")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
