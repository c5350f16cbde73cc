import json
import os
import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def gpu_check(tmp_path):
    spec = spec_from_file_location("gpu_check", ROOT / "bench" / "gpu_check.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.BUILD_DIRECTORY = tmp_path / "build"
    return module


def test_check_continues_after_a_crash_and_a_timeout(gpu_check, tmp_path):
    def make_step(name, code, deadline=120, skip_reason=""):
        return gpu_check.Step(name, [sys.executable, "-c", code], deadline, skip_reason)

    stages = [
        [make_step("hang", "import time; time.sleep(600)", 1), make_step("crash", "import os; os.abort()")],
        [make_step("optional", "", skip_reason="needs a package"), make_step("last", "print('finished')")],
    ]
    assert not gpu_check.run_stages(stages, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["gpu-check.json", "gpu-check.log"]
    report = json.loads((tmp_path / "out" / "gpu-check.json").read_text())
    assert not report["passed"]
    assert [step["status"] for step in report["steps"].values()] == [
        "timed out",
        "failed",
        "skipped",
        "passed",
    ]
    assert "\nfinished\n" in (tmp_path / "out" / "gpu-check.log").read_text()


def test_report_names_failures_skips_and_measurements(gpu_check, tmp_path):
    (tmp_path / "test_sample.py").write_text(
        "import pytest\n"
        "def test_measured(record_property): record_property('dice', 0.9)\n"
        "def test_optional(): pytest.importorskip('absent_package')\n"
        "def test_wrong(): raise ValueError('mismatch')\n"
    )
    options = [f"--junitxml={tmp_path}/build/tests.xml", "--override-ini=junit_family=legacy"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        str(tmp_path / "test_sample.py"),
        f"--rootdir={tmp_path}",
        *options,
    ]
    gpu_check.run_stages([[gpu_check.Step("tests", command, 120)]], tmp_path)
    step = json.loads((tmp_path / "gpu-check.json").read_text())["steps"]["tests"]
    assert step["passed"] == 1
    assert step["failed"] == {"test_sample.test_wrong": "ValueError: mismatch"}
    assert "absent_package" in step["skipped"]["test_sample.test_optional"]
    assert step["measurements"] == {"test_sample.test_measured": {"dice": "0.9"}}


def test_every_deadline_is_within_eight_minutes(gpu_check):
    deadlines = [step.deadline for stage in gpu_check.make_stages("cuda") for step in stage]
    assert max(deadlines) + gpu_check.INTERRUPT_GRACE_SECONDS < 8 * 60


def test_tests_and_benchmarks_collect_without_optional_packages(gpu_check):
    missing = ["nibabel", "pydicom", "dask", "distributed", "SimpleITK", "isal", "tornado", "cryptography"]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({missing})); sys.exit(pytest.main())"
    options = ["--collect-only", "--quiet", "--device=cuda", "tests", *gpu_check.BENCHMARKS]
    process = subprocess.run(
        [sys.executable, "-P", "-c", script, *options], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-3000:]
    assert "test_registration_matches_cpu[cuda" in process.stdout
