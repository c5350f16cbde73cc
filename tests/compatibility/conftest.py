"""Fixtures of the compatibility tests, which use only names that the documentation of release 0.1.0 shows.

A failure here means that users' code, scripts or files would break. Fix the package, not the test.
"""

import io
import runpy
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest


@pytest.fixture(scope="session")
def golden_directory() -> Path:
    """The files that `write_golden_files.py` wrote with the release. Tests must not modify them."""
    return Path(__file__).resolve().with_name("golden")


@pytest.fixture
def golden_copy(golden_directory, tmp_path, monkeypatch) -> Path:
    """A writable copy of the golden files, which is also the working directory."""
    directory = shutil.copytree(golden_directory, tmp_path / "golden")
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture(scope="session")
def run_mmreg():
    """A function that runs `python -m mmreg` in this process, which avoids importing torch per command."""

    def run_command(*arguments, expected_status=0) -> CompletedProcess:
        argv = ["mmreg", *map(str, arguments)]
        stdout = io.StringIO()
        stderr = io.StringIO()
        status = 0
        with patch.object(sys, "argv", argv), redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                runpy.run_module("mmreg", run_name="__main__")
            except SystemExit as error:
                status = error.code or 0
        assert status == expected_status, stderr.getvalue()
        return CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())

    return run_command
