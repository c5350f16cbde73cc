"""Build the package offline, check it on a GPU against the CPU, benchmark it, and write a report and a log.

This script needs only the standard library. Every step is a process of its own, so that one that crashes or
hangs does not stop the others.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
BUILD_DIRECTORY = ROOT / "build" / "gpu-check"
OFFLINE_DIRECTORY = ROOT / "offline"  # optional: wheels/ to install, and data/ in place of MMREG_DATA
INTERRUPT_GRACE_SECONDS = 5  # for pytest to write its reports after a timeout
MAX_TEST_PROCESSES = 8
BENCHMARKS = [
    "bench/test_operators.py",
    "bench/test_registration.py::test_register_batch",
    "bench/test_registration.py::test_register_batch_scans",
    "bench/test_registration.py::test_register_latency",
    "bench/test_fft_threshold.py",
    "bench/test_profile.py",  # last, because launches stay slower once the profiler has attached
]
# The part of `mmreg check` that captures no CUDA graph, and so runs without the caching allocator.
CHECK_OPERATORS = """
import sys, torch
from mmreg.diagnostics.self_check import check_operators
sys.exit(not check_operators(torch.device("cuda")))
"""


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    deadline: float  # seconds after the first step started
    skip_reason: str = ""
    environment: tuple[tuple[str, str], ...] = ()


def make_stages(device):
    """Return the steps in order. Those of a stage run concurrently. The last deadline is under 8 minutes."""
    python = [sys.executable, "-P"]
    wheels = map(str, sorted(OFFLINE_DIRECTORY.glob("wheels/*.whl")))
    install = [*python, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--no-deps"]
    install += ["--target", str(BUILD_DIRECTORY / "site"), str(ROOT), *wheels]
    describe = [
        *python,
        "-c",
        "from mmreg.diagnostics.timing import describe_environment as f; print(*f(), sep='\\n')",
    ]
    self_check = [*python, "-m", "mmreg", "check", "--device", device]

    def make_pytest_step(name, arguments, deadline, *packages, **options):
        command = [*python, "-m", "pytest", "--device", device, "--quiet", "--tb=short", *arguments]
        command += [f"--junitxml={BUILD_DIRECTORY / name}.xml", "--override-ini=junit_family=legacy"]
        missing = [package for package in ("pytest", *packages) if not find_spec(package)]
        return Step(name, command, deadline, f"needs {' and '.join(missing)}" if missing else "", **options)

    parallel = ["--numprocesses=auto", f"--maxprocesses={MAX_TEST_PROCESSES}"] if find_spec("xdist") else []
    tests = make_pytest_step("tests", ["tests", *parallel], 320, environment=(("OMP_NUM_THREADS", "1"),))
    sanitizer = Step(
        "sanitizer",
        ["compute-sanitizer", "--error-exitcode=1", *python, "-c", CHECK_OPERATORS],
        320,
        "" if device == "cuda" and shutil.which("compute-sanitizer") else "needs compute-sanitizer and a GPU",
        # The caching allocator would hide an out-of-bounds access inside one of its segments.
        (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),),
    )
    output = ["--benchmark-quiet", f"--benchmark-json={BUILD_DIRECTORY / 'benchmarks.json'}"]
    subset = ["--pairs=4"] if device == "cpu" else []
    benchmarks = make_pytest_step("benchmarks", [*BENCHMARKS, *output, *subset], 470, "pytest_benchmark")
    return [
        [Step("install", install, 180)],
        [Step("environment", describe, 320), tests, sanitizer],
        [Step("self-check", self_check, 350)],
        [benchmarks],
    ]


def make_environment():
    """Return the variables under which every process, and its children, imports the built package."""
    paths = filter(None, [str(BUILD_DIRECTORY / "site"), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    data = {"MMREG_DATA": str(OFFLINE_DIRECTORY / "data")} if (OFFLINE_DIRECTORY / "data").is_dir() else {}
    return data | os.environ | environment


def run_step(step, check_start):
    """Return the step's entry of the report, and its output."""
    if step.skip_reason:
        return {"status": "skipped", "reason": step.skip_reason, "seconds": 0}, ""
    start = time.monotonic()
    output_path = BUILD_DIRECTORY / f"{step.name}.log"
    with output_path.open("wb") as output:
        environment = make_environment() | dict(step.environment)
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
        )
        try:
            status = "failed" if process.wait(check_start + step.deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            stop_process_group(process)
    entry = {"status": status, "seconds": round(time.monotonic() - start, 1)}
    return entry | read_test_results(step.name), output_path.read_text(errors="replace")


def stop_process_group(process):
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(INTERRUPT_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_test_results(step_name):
    """Return what pytest reported for this step: counts, failures, skips by name, and measurements."""
    junit_path = BUILD_DIRECTORY / f"{step_name}.xml"
    if not junit_path.exists():
        return {}
    results = {"passed": 0, "failed": {}, "skipped": {}, "measurements": {}}
    for case in ElementTree.parse(junit_path).iter("testcase"):
        name = ".".join(filter(None, [case.get("classname"), case.get("name")]))
        if problems := case.findall("failure") + case.findall("error"):
            results["failed"][name] = problems[0].get("message")
        elif (skipped := case.find("skipped")) is not None:
            results["skipped"][name] = skipped.get("message") if case.get("classname") else skipped.text
        elif name:
            results["passed"] += 1
        if properties := {item.get("name"): item.get("value") for item in case.iter("property")}:
            results["measurements"][name] = properties
    benchmark_path = BUILD_DIRECTORY / f"{step_name}.json"
    if benchmark_path.exists() and benchmark_path.stat().st_size:
        results["rows"] = [row["extra_info"] for row in json.loads(benchmark_path.read_text())["benchmarks"]]
    return results


def run_stages(stages, output_directory):
    """Run every step, and return whether none failed. The report and the log are updated after each."""
    shutil.rmtree(BUILD_DIRECTORY, ignore_errors=True)
    BUILD_DIRECTORY.mkdir(parents=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    run_timed_step = partial(run_step, check_start=time.monotonic())
    report = {"passed": False, "steps": {}}
    with (
        (output_directory / "gpu-check.log").open("w", encoding="utf-8") as log,
        ThreadPoolExecutor() as pool,
    ):
        for stage in stages:
            for step, (entry, output) in zip(stage, pool.map(run_timed_step, stage), strict=True):
                summary = f"{step.name}: {entry['status']} ({entry.get('reason', f'{entry["seconds"]} s')})"
                print(summary, flush=True)
                print(f"==== {summary}\n$ {shlex.join(step.command)}\n{output}", file=log, flush=True)
                report["steps"][step.name] = (
                    entry if "passed" in entry else entry | {"output": output.splitlines()}
                )
                statuses = [entry["status"] for entry in report["steps"].values()]
                is_complete = len(statuses) == sum(map(len, stages))
                report["passed"] = is_complete and set(statuses) <= {"passed", "skipped"}
                (output_directory / "gpu-check.json").write_text(json.dumps(report, indent=1))
    return report["passed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the steps")
    parser.add_argument("--out", type=Path, default=ROOT / "out", help="the output directory")
    options = parser.parse_args()
    passed = run_stages(make_stages(options.device), options.out)
    print(f"{'Passed' if passed else 'FAILED'}. See gpu-check.json and gpu-check.log in {options.out}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
