import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Client

import mmreg
from mmreg.cohort import cluster
from mmreg.cohort.job import Job
from mmreg.cohort.output_directory import lock_output_directory
from mmreg.cohort.progress import CohortProgress
from mmreg.io.manifest import PAIR, read_manifest

FIELDS_ONLY = "--outputs", "fields"


@pytest.mark.parametrize("worker_count", ["1", "2"])
def test_case_that_kills_its_worker_is_the_only_failure(
    run_batch, write_cohort, assert_fields_match_register, fault_injection_script, worker_count
):
    write_cohort(8)
    Path("crash.nii").write_bytes(Path("fixed0.nii").read_bytes())
    manifest = Path("cases.csv")
    manifest.write_text(manifest.read_text().replace("c1,", "bad,crash.nii,moving0.nii\nc1,"))
    original_environment = dict(os.environ)
    with dask.config.set({"distributed.worker.preload": [fault_injection_script]}):
        rows = run_batch(*FIELDS_ONLY, "--workers", worker_count, local=True, expected_status=1).rows
    errors = {case_id: row["error"] for case_id, row in rows.items() if row["error"]}
    assert errors == {"bad": cluster.WORKER_DEATH_ERROR}
    assert_fields_match_register(8)
    assert os.environ == original_environment


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_signal_leaves_complete_cases_and_no_process(
    run_batch, write_cohort, assert_fields_match_register, wait_until, stop_signal
):
    write_cohort(40)
    with psutil.Popen(
        [sys.executable, "-m", "mmreg", "batch", "cases.csv", "--out", "out", *FIELDS_ONLY, "--workers", "1"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        wait_until(lambda: any(Path("out").glob("c*")))
        listening_hosts = {
            connection.laddr.ip
            for process in [command, *command.children(recursive=True)]
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        if stop_signal == signal.SIGINT:
            os.killpg(command.pid, stop_signal)  # Ctrl-C reaches the workers too.
        else:
            os.kill(command.pid, stop_signal)
        stderr = command.stderr.read()  # This blocks until the last process has ended.
    assert listening_hosts == {"127.0.0.1"}
    assert "Traceback" not in stderr
    case_directories = list(Path("out").glob("c*"))
    for directory in case_directories:
        mmreg.load(directory)
    assert f"40 ok ({len(case_directories)} skipped)" in run_batch(*FIELDS_ONLY, local=True).stdout
    assert_fields_match_register(40)


@pytest.mark.parametrize("address", ["", "127.0.0.1", "http://127.0.0.1:1"])
def test_malformed_scheduler_address_is_rejected(run_batch, write_cohort, address):
    write_cohort(1)
    stderr = run_batch("--scheduler", address, local=True, expected_status=1).stderr
    assert "--scheduler must look like" in stderr


@pytest.mark.filterwarnings("always:a batched fit failed")
def test_batch_only_exception_is_reported_once_and_cases_finish(
    run_batch, write_cohort, assert_fields_match_register, fault_injection_script
):
    write_cohort(6)  # The first two tasks have several cases.
    Path("fail-batches").touch()
    with dask.config.set({"distributed.worker.preload": [fault_injection_script]}):
        stderr = run_batch(*FIELDS_ONLY, "--workers", "1", local=True).stderr
    assert stderr.count("mmreg: warning: a batched fit failed (IndexError: injected)") == 1
    assert_fields_match_register(6)


def test_shared_workers_keep_no_process_wide_patch(
    run_batch, write_cohort, scheduler_address, get_process_patches
):
    write_cohort(4)
    run_batch(*FIELDS_ONLY)
    with Client(scheduler_address, set_as_default=False) as client:
        patches_by_worker = client.run(get_process_patches)
    expected = {"malloc": False, "ssl": False, "warning_hook": False, "warning_filter": False}
    assert list(patches_by_worker.values()) == [expected] * 2


@pytest.mark.parametrize("verbose", [False, True])
def test_debug_level_enables_dask_logs_and_worker_tracebacks(
    write_cohort, scheduler_address, tmp_path, caplog, verbose
):
    write_cohort(0, "bad,bug.nii,bug.nii")
    Path("bug.nii").touch()
    loggers = [logging.getLogger(name) for name in ("distributed.client", "tornado.application", "other")]
    progress = CohortProgress(1)
    enabled = []

    def report_outcome(outcome):
        enabled.extend(logger.isEnabledFor(logging.ERROR) for logger in loggers)
        progress.report_outcome(outcome)

    caplog.set_level(logging.DEBUG if verbose else logging.WARNING, "mmreg")
    with lock_output_directory(tmp_path / "out", PAIR.layout) as output_directory:
        cluster.run_cases(
            read_manifest("cases.csv").cases,
            Job(case_type=PAIR, options={}, outputs=[], compress=False),
            output_directory,
            scheduler_address=scheduler_address,
            worker_count=None,
            report_outcome=report_outcome,
        )
    assert enabled == [verbose, verbose, True]
    assert all(logger.isEnabledFor(logging.ERROR) for logger in loggers)
    assert ('raise KeyError("injected")' in caplog.text) == verbose


def test_client_imports_no_torch_and_patches_nothing_on_import():
    script = (
        "import sys, mmreg.cli, mmreg.cohort.run, mmreg.cohort.cluster, tornado.iostream as iostream\n"
        "print('torch' in sys.modules, iostream.SSLIOStream.read_from_fd.__module__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False tornado.iostream\n"
