import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mmreg import cli
from mmreg.core.errors import USER_ERRORS, InputError
from mmreg.io.output_lock import lock_output

TRACEBACK_HEADER = "Traceback (most recent call last):"
VERBOSE_COMMAND_LINES = ["--verbose demo", "demo --verbose", "--verbose demo --verbose"]


@pytest.fixture
def mock_demo(monkeypatch):
    """A function that makes `mmreg demo` log a debug record in mmreg and in a library, then raise `error`."""

    def mock_demo(error=None):
        def run_demo(*arguments, **keywords):
            logging.getLogger("mmreg.diagnostics.demo").debug("record of mmreg")
            logging.getLogger("library").debug("record of a library")
            if error is not None:
                raise error
            return "report"

        monkeypatch.setattr("mmreg.diagnostics.demo.run_demo", run_demo)

    return mock_demo


def get_logging_state():
    loggers = logging.getLogger("mmreg"), logging.getLogger()
    return [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers]


@pytest.mark.parametrize("error_type", USER_ERRORS)
def test_user_error_is_one_line_with_status_1(run_command, mock_demo, error_type):
    mock_demo(error_type("first line\nsecond line"))
    assert run_command("demo", expected_status=1).err == "mmreg: error: first line second line\n"


def test_user_error_prints_each_note(run_command, mock_demo):
    error = InputError("cause")
    error.add_note("note")
    mock_demo(error)
    assert run_command("demo", expected_status=1).err == "mmreg: error: cause\nmmreg: error: note\n"


@pytest.mark.parametrize("error_type", [ValueError, RuntimeError, KeyError])
def test_other_exception_propagates(run_command, mock_demo, error_type):
    mock_demo(error_type("bug"))
    with pytest.raises(error_type, match="bug"):
        run_command("demo")


def test_plain_value_error_prints_traceback():
    script = """
import sys, types
def run_demo(*arguments, **keywords):
    raise ValueError("bug")
sys.modules["mmreg.diagnostics.demo"] = types.SimpleNamespace(run_demo=run_demo)
from mmreg.cli import main
main(["demo"])"""
    process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert process.returncode == 1
    assert TRACEBACK_HEADER in process.stderr
    assert "run_demo" in process.stderr
    assert "mmreg: error:" not in process.stderr


@pytest.mark.filterwarnings("always")
def test_warning_is_one_line(run_command, make_heart_pair, write_nifti, make_oblique_affine):
    pair = make_heart_pair()
    sform = make_oblique_affine(pair.spacing)
    write_nifti("inconsistent.nii", pair.fixed, sform, qform=make_oblique_affine(pair.spacing, (0, 0, 0)))
    write_nifti("moving.nii", pair.moving, sform)
    (line,) = run_command("register inconsistent.nii moving.nii --out out --no-picture").err.splitlines()
    assert line.startswith("mmreg: warning: inconsistent.nii: its sform and qform disagree")


def test_debug_records_are_hidden_by_default(run_command, mock_demo):
    mock_demo()
    assert run_command("demo").err == ""


@pytest.mark.parametrize("command_line", VERBOSE_COMMAND_LINES)
def test_verbose_prints_each_debug_record_of_mmreg_once(run_command, mock_demo, command_line):
    mock_demo()
    output = run_command(command_line)
    (line,) = output.err.splitlines()
    assert line.endswith("DEBUG mmreg.diagnostics.demo: record of mmreg")
    assert output.out == "report\n"


@pytest.mark.parametrize("command_line", VERBOSE_COMMAND_LINES)
def test_verbose_prints_traceback_before_one_line_error(run_command, mock_demo, command_line):
    mock_demo(InputError("cause"))
    stderr = run_command(command_line, expected_status=1).err
    assert stderr.count(TRACEBACK_HEADER) == 1
    assert "in run_demo" in stderr
    assert stderr.endswith("\nmmreg: error: cause\n")


def test_verbose_prints_traceback_of_error_in_earlier_option(run_command):
    stderr = run_command("evaluate absent --levels fast --verbose", expected_status=1).err
    assert TRACEBACK_HEADER in stderr


@pytest.mark.parametrize("name", [function.__name__.replace("_", "-") for function in cli.COMMANDS])
def test_verbose_is_option_of_every_command(run_command, name):
    assert "--verbose" in run_command(f"{name} --verbose --help").out


def test_verbose_logs_registration_without_patient_name(run_command, volume_pair):
    stderr = run_command("register fixed.nii.gz moving.nii.gz --no-picture --out out --verbose").err
    assert "DEBUG mmreg.registration" in stderr
    assert "Doe" not in stderr


@pytest.mark.parametrize("error", [None, InputError("cause"), ValueError("bug")], ids=repr)
def test_verbose_restores_logging_configuration(mock_demo, caplog, monkeypatch, error):
    caplog.set_level(logging.ERROR, logger="mmreg")
    monkeypatch.setattr(logging.getLogger("mmreg"), "handlers", [logging.NullHandler()])
    expected = get_logging_state()
    mock_demo(error)
    with pytest.raises(ValueError if type(error) is ValueError else SystemExit):
        cli.main(["--verbose", "demo", "--verbose"])
    assert get_logging_state() == expected


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-c", "from mmreg.cli import main; main()"]
    process = subprocess.run([*command, "register", "--help"], capture_output=True, text=True, check=True)
    assert "--smoothness" in process.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not {"torch", "numpy"} & imported_modules


def test_gpu_out_of_memory_is_one_line_with_the_remedy(run_command, mock_demo):
    mock_demo(torch.OutOfMemoryError("CUDA out of memory"))
    (line,) = run_command("demo", expected_status=1).err.splitlines()
    assert line.endswith("or use --device cpu")


@pytest.mark.parametrize(
    "command_line",
    ["register a.nii b.nii --out out", "cine a.nii --out out", "apply result a.nii --out out.nii"],
)
def test_locked_output_is_rejected_before_any_input_is_read(run_command, command_line):
    with ThreadPoolExecutor(1) as other_thread:
        lock = lock_output(command_line.split()[-1])
        other_thread.submit(lock.__enter__).result()
        stderr = run_command(command_line, expected_status=1).err
        other_thread.submit(lock.__exit__, None, None, None).result()
    assert "another mmreg command is writing" in stderr
