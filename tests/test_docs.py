"""The tutorial runs as written, and the API reference shows every public name."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import mmreg
from mmreg.training.config import TrainingConfig

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
REFERENCE_PAGES = {
    "mmreg": "mmreg",
    "mmreg.evaluation": "evaluation",
    "mmreg.metrics": "evaluation",
    "mmreg.phantom": "phantom",
    "mmkernels": "mmkernels",
    "mmkernels.reference": "mmkernels",
    "mmkernels.lowlevel": "lowlevel",
}


def run_code_blocks(page: Path) -> dict:
    """Run each block of `page` in the working directory, and return the globals of the Python ones."""
    text = page.read_text(encoding="utf-8")
    environment = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    namespace = {}
    for block in CODE_BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback has the page's lines
            exec(compile(padding + code, page, "exec"), namespace)
        else:
            assert language == "sh"
            subprocess.run(["bash", "-euc", code], env=environment, check=True)
    return namespace


def test_tutorial_runs_and_its_claims_hold(tmp_path, monkeypatch):
    pytest.importorskip("nibabel", reason="NIfTI files need nibabel")
    monkeypatch.chdir(tmp_path)
    namespace = run_code_blocks(ROOT / "docs" / "tutorial.md")

    result = namespace["result"]
    assert namespace["lv_volume_ratio"] == pytest.approx(0.4, abs=0.02)
    assert result.similarity_after > result.similarity_before
    assert result.flags == ()
    assert result.inverse_consistency().nanmean() < 0.15  # a tenth of a voxel

    scores = {name: namespace["score_result"](namespace[name]) for name in ("result", "rotating", "robust")}
    assert all(score["dice"] > 0.97 for score in scores.values())
    assert scores["result"]["error_mm"] > 1.5
    assert scores["rotating"]["error_mm"] < 0.7 * scores["result"]["error_mm"]

    myocardium = namespace["ed_labels"] == 2
    penalized_std = namespace["penalized"].jacobian_determinant()[myocardium].std()
    assert penalized_std < 0.9 * result.jacobian_determinant()[myocardium].std()

    assert sorted(os.listdir("out")) == sorted(os.listdir("out_cli"))
    assert "overview.png" in json.loads(Path("out/result.json").read_text())["files"]
    assert Path("labels_at_es.nii.gz").is_file()


def test_readme_links_point_to_files():
    """README.md is not part of the site, whose build checks the other links."""
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert targets
    assert [target for target in targets if not (ROOT / target).is_file()] == []


@pytest.fixture(scope="module")
def reference_html(tmp_path_factory):
    """The built pages of the API reference, by name."""
    pytest.importorskip("mkdocstrings", reason="the API reference needs mkdocstrings")
    site_directory = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-P", "-m", "mkdocs", "build", "--quiet", "--site-dir", site_directory]
    subprocess.run(command, cwd=ROOT, check=True)
    return {path.stem: path.read_text(encoding="utf-8") for path in site_directory.glob("reference/*.html")}


def list_public_names(module_name: str) -> list[str]:
    """Return the functions and classes in the module's `__all__`, or else those that it defines."""
    module = importlib.import_module(module_name)
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if callable(getattr(module, name))]
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and inspect.getmodule(value) is module
    ]


def test_reference_has_every_public_name(reference_html):
    missing = [
        f"{module_name}.{name}"
        for module_name, page in REFERENCE_PAGES.items()
        for name in list_public_names(module_name)
        if f'<h2 id="{module_name}.{name}"' not in reference_html[page]
        and f'<h3 id="{module_name}.{name}"' not in reference_html[page]
    ]
    assert missing == []


def test_reference_describes_option_fields_and_keywords(reference_html):
    html = reference_html["mmreg"]
    for path, option_class in {
        "mmreg.Settings": mmreg.Settings,
        "mmreg.training.config.TrainingConfig": TrainingConfig,
    }.items():
        for field in dataclasses.fields(option_class):
            assert f'id="{path}.{field.name}"' in html
    assert "make_option" not in html

    register_html = html[html.index('id="mmreg.register"') : html.index('id="mmreg.register_batch"')]
    for field in dataclasses.fields(mmreg.Settings):
        assert f"<code>{field.name}</code>" in register_html
