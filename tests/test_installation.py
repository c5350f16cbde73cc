import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("cuda_version", "target", "expected"),
    [
        ("12.8", "demo", ".[cuda12]"),
        ("13.0", "demo", ".[cuda13]"),
        (None, "demo", "."),
        ("12.8", "test", ".[cuda12,dev]"),
        (None, "test", ".[dev]"),
    ],
)
def test_make_installs_the_extra_that_matches_torch(tmp_path, cuda_version, target, expected):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").symlink_to(sys.executable)
    (tmp_path / "torch.py").write_text(f"class version: cuda = {cuda_version!r}")
    command = ["make", "--dry-run", target, f"VENV={tmp_path}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert f"--only-deps '{expected}'" in subprocess.check_output(
        command, cwd=ROOT, env=environment, text=True
    )


@pytest.mark.parametrize(
    ("package", "broken_version"),
    [
        ("typer", "0.17.5"),
        ("pydicom", "3.0.0"),
    ],  # fails with the current click; stalls on import when offline
)
def test_dependency_floors_exclude_broken_versions(package, broken_version):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = [x for x in map(Requirement, dependencies) if x.name == package]
    assert broken_version not in requirement.specifier
