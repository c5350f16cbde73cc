import subprocess
import sys

import pytest
import torch

import mmkernels
import mmreg
from mmkernels import reference
from mmkernels.testing import CASES, format_size, make_arguments
from mmreg import cli
from mmreg.diagnostics import self_check
from mmreg.diagnostics.self_check import CHECKED_SIZES, TIMED_OPERATORS, TIMED_SIZES


@pytest.fixture
def run_failing_check(monkeypatch, capsys):
    """A function that runs `mmreg check` on a few operators, asserts that it fails and returns its report."""
    monkeypatch.setattr(self_check, "TIMED_OPERATORS", ["warp"])
    monkeypatch.setitem(self_check.PHANTOM_BATCH_SIZES, "cpu", (1, 64, 64))

    def run_failing_check(*operators):
        monkeypatch.setattr(self_check, "CASES", [(operator, {}) for operator in operators])
        with pytest.raises(SystemExit) as exit_info:
            cli.main(["check", "--device", "cpu"])
        assert exit_info.value.code == 1
        report = capsys.readouterr().out
        assert report.endswith("FAILED. Please paste all of this into a bug report.\n")
        return report

    return run_failing_check


def test_self_check_passes_without_file_readers(device):
    script = f"""
import sys
sys.modules["nibabel"] = sys.modules["pydicom"] = None
from mmreg.cli import main
main(["check", "--device", {device!r}])"""
    process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    lines = process.stdout.splitlines()
    assert f"torch {torch.__version__.partition('+')[0]}" in lines[1]
    assert sum(line.endswith(" ok") for line in lines) == len(CASES) * len(CHECKED_SIZES)
    assert sum(line.endswith("×") for line in lines) == len(TIMED_OPERATORS) * len(TIMED_SIZES[device])
    assert "pairs a second, 0 folded cells" in process.stdout
    assert lines[-1] == "All checks passed."


@pytest.mark.parametrize("size", CHECKED_SIZES, ids=format_size)
def test_self_check_counts_folds_on_folded_fields(size):
    (displacement,), _ = make_arguments("count_folds", size, "cpu")
    assert reference.count_folds(displacement).min() > 0


@pytest.mark.parametrize(
    "perturb",
    [lambda x: x + 1e-3 * x.detach(), lambda x: x + 0.02 * (x - x.detach()), lambda x: x * torch.nan],
    ids=["values", "gradients", "nan"],
)
def test_self_check_fails_on_mismatch(run_failing_check, monkeypatch, perturb):
    monkeypatch.setattr(mmkernels, "warp", lambda *tensors: perturb(reference.warp(*tensors)))
    assert run_failing_check("warp").count("FAILED\n") == len(CHECKED_SIZES)


def test_self_check_reports_kernel_exception_and_continues(run_failing_check, monkeypatch):
    def raise_driver_error(*tensors):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(mmkernels, "warp", raise_driver_error)
    report = run_failing_check("warp", "blur")
    assert "RuntimeError: no kernel image" in report
    assert report.count(" ok\n") == len(CHECKED_SIZES)


def test_self_check_fails_on_inaccurate_registration(run_failing_check, monkeypatch):
    def register_fixed_to_itself(fixed, moving, spacing, **options):
        return mmreg.register_batch(fixed, fixed, spacing, **options)

    monkeypatch.setattr(self_check, "register_batch", register_fixed_to_itself)
    assert "pairs a second" in run_failing_check("warp")
