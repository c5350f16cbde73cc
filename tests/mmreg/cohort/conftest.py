"""A small cohort, and a real scheduler with two worker processes, all on loopback."""

import csv
import json
import os
import platform
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mmreg
from mmreg import cli

distributed = pytest.importorskip("distributed")
LOOPBACK_OPTIONS = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


@pytest.fixture(scope="session")
def fault_injection_script():
    return str(Path(__file__).with_name("fault_injection.py"))


@pytest.fixture(scope="session")
def wait_until():
    def poll_condition(condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out after {timeout} s"
            time.sleep(0.01)

    return poll_condition


@pytest.fixture(scope="module")
def scheduler_address(tmp_path_factory, fault_injection_script, wait_until):
    """The address of a cluster that `mmreg batch` did not start, like a user's shared one."""
    directory = tmp_path_factory.mktemp("dask")
    scheduler_file = directory / "scheduler.json"
    with ExitStack() as stack:

        def start_dask(*arguments):
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "dask",
                    *arguments,
                    *LOOPBACK_OPTIONS,
                    "--scheduler-file",
                    scheduler_file,
                ],
                cwd=directory,
                env=os.environ | {"DASK_TEMPORARY_DIRECTORY": str(directory)},
                stderr=subprocess.DEVNULL,
            )
            stack.enter_context(process)
            stack.callback(process.terminate)

        start_dask("scheduler", "--port", "0")
        start_dask("worker", "--nworkers", "2", "--nthreads", "2", "--preload", fault_injection_script)
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=180)
        yield address


@pytest.fixture
def write_cohort(make_heart_pair, write_nifti, make_oblique_affine, tmp_path, monkeypatch):
    """A function that writes distinct pairs c0, c1, ... and cases.csv to a new working directory."""
    monkeypatch.chdir(tmp_path)

    def write_files(case_count, *extra_rows):
        pair = make_heart_pair()
        rows = ["id,fixed,moving,labels"]
        for index in range(case_count):
            for name in "fixed", "moving", "moving_labels":
                data = np.roll(getattr(pair, name), (index % 5, index // 5), (0, 1))
                write_nifti(f"{name}{index}.nii", data, make_oblique_affine(pair.spacing))
            rows.append(f"c{index},fixed{index}.nii,moving{index}.nii,moving_labels{index}.nii")
        Path("cases.csv").write_text("\n".join([*rows, *extra_rows]) + "\n")

    return write_files


@pytest.fixture
def run_batch(request, capsys):
    """A function that runs `mmreg batch` on the shared cluster, or with `local` on its own workers."""

    def run_command(*options, local=False, expected_status=0):
        cluster_options = [] if local else ["--scheduler", request.getfixturevalue("scheduler_address")]
        with pytest.raises(SystemExit) as exit_info:
            cli.main(["batch", "cases.csv", "--out", "out", *cluster_options, *options])
        output = capsys.readouterr()
        assert exit_info.value.code == expected_status, output.err
        summary_path = Path("out/summary.csv")
        lines = summary_path.read_text().splitlines() if summary_path.exists() else []
        rows = {row["id"]: row for row in csv.DictReader(lines)}
        return SimpleNamespace(stdout=output.out, stderr=output.err, rows=rows)

    return run_command


@pytest.fixture
def assert_fields_match_register():
    """Assert that `out` has the fields of `register` for the cases of `write_cohort`, and no other file."""

    def compare_fields(case_count, **settings):
        case_ids = [f"c{index}" for index in range(case_count)]
        file_names = "batch.json", "forward.nii.gz", "inverse.nii.gz", "result.json"
        case_files = [f"{case_id}/{name}" for case_id in case_ids for name in file_names]
        actual_paths = {str(path.relative_to("out")) for path in Path("out").rglob("*")}
        assert actual_paths == {"summary.csv", *case_ids, *case_files}
        for index in range(case_count):
            expected = mmreg.register(f"fixed{index}.nii", f"moving{index}.nii", **settings)
            actual = mmreg.load(f"out/c{index}")
            assert expected.forward.abs().max() > 0.5
            error = torch.cat([actual.forward - expected.forward, actual.inverse - expected.inverse])
            assert error.square().mean().sqrt() < 0.01

    return compare_fields


@pytest.fixture
def get_process_patches():
    """A function for `Client.run` that reports which of mmreg's process-wide changes are in effect."""

    def inspect_process():
        import ctypes
        import warnings

        from tornado.iostream import SSLIOStream

        class MallocInfo(ctypes.Structure):
            _fields_ = [("counters", ctypes.c_int * 10)]

        libc = ctypes.CDLL(None)
        libc.mallinfo.restype = MallocInfo
        mmap_count = libc.mallinfo().counters[3]  # hblks
        # Together these exceed the free heap, so malloc maps new memory unless its threshold was raised.
        blocks = [bytearray(2**24) for _ in range(8)]
        uses_heap = libc.mallinfo().counters[3] == mmap_count
        del blocks
        return {
            "malloc": uses_heap,
            "ssl": SSLIOStream.read_from_fd.__module__.startswith("mmreg"),
            "warning_hook": warnings.showwarning.__module__.startswith("mmreg"),
            "warning_filter": "mmreg" in repr(warnings.filters),
        }

    if platform.libc_ver()[0] != "glibc":
        pytest.skip("mallinfo needs glibc")
    return inspect_process
