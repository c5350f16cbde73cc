"""The commands, flags, exit statuses, extras and make targets of the release."""

import re
import subprocess
import sys
import tomllib
from pkgutil import resolve_name

import pytest

COMMAND_NAMES = ["demo", "register", "apply", "cine", "batch", "evaluate", "train", "check"]


def parse_flags(help_text: str) -> set[str]:
    """Return the flags that `help_text` lists, without those that a description merely mentions."""
    declarations = re.findall(r"^[ │*]{2,6}(-[\w-]+(?:(?:, | / )-[\w-]+)*)", help_text, re.MULTILINE)
    return {flag for declaration in declarations for flag in re.findall(r"--[\w-]+", declaration)}


@pytest.fixture(scope="module")
def project_metadata(pytestconfig) -> dict:
    return tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_python_module_lists_released_commands_and_flags(golden_directory):
    command = [sys.executable, "-P", "-m", "mmreg", "--help"]
    help_text = subprocess.run(command, check=True, capture_output=True, encoding="utf-8", timeout=120).stdout
    assert set(re.findall(r"^[ │]{2}(\w+) ", help_text, re.MULTILINE)) >= set(COMMAND_NAMES)
    assert parse_flags(help_text) >= parse_flags((golden_directory / "help/mmreg.txt").read_text("utf-8"))


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_command_has_released_flags(golden_directory, run_mmreg, name):
    released_flags = parse_flags((golden_directory / f"help/{name}.txt").read_text("utf-8"))
    assert released_flags > {"--help"}
    assert released_flags - parse_flags(run_mmreg(name, "--help").stdout) == set()


def test_console_script_prints_version(project_metadata, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mmreg", "--version"])
    with pytest.raises(SystemExit) as exit_info:
        sys.exit(resolve_name(project_metadata["scripts"]["mmreg"])())
    assert not exit_info.value.code
    assert re.match(r"mmreg \d+\.\d+", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("register absent.png absent.png --out output --device cpu", "absent.png"),
        ("register absent.png absent.png --out output --device cpu --smoothness -1", "smoothness"),
        ("apply absent points.csv --out output.csv", "absent"),
        ("cine absent --out output --device cpu", "absent"),
        ("batch absent.csv --out output --device cpu", "absent.csv"),
        ("evaluate absent --device cpu", "absent"),
        ("train absent --out output.safetensors --device cpu", "absent"),
    ],
)
def test_invalid_input_exits_with_status_1(run_mmreg, tmp_path, monkeypatch, command, cause):
    if command.startswith("batch"):
        pytest.importorskip("distributed")
    monkeypatch.chdir(tmp_path)
    (message,) = run_mmreg(*command.split(), expected_status=1).stderr.splitlines()
    assert cause in message
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_unknown_flag_exits_with_status_2(run_mmreg, name):
    assert "Usage" in run_mmreg(name, "--misspelt", expected_status=2).stderr


def test_project_has_released_extras(project_metadata):
    assert project_metadata["optional-dependencies"].keys() >= {"cuda12", "cuda13", "gdcm", "itk", "dev"}


def test_makefile_has_released_targets(pytestconfig):
    makefile = (pytestconfig.rootpath / "Makefile").read_text(encoding="utf-8")
    targets = set(" ".join(re.findall(r"^(\w[\w -]*):(?!=)", makefile, re.MULTILINE)).split())
    assert targets >= {"demo", "test", "lint", "bench", "bench-all", "weights", "gpu-check"}
