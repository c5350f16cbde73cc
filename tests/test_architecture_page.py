"""The files and registry entries that docs/architecture.md tells a contributor to add."""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

import mmreg
from mmreg.config import registry
from mmreg.metrics import dice
from mmreg.phantom import Phantom

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


@pytest.mark.parametrize(
    ("setting", "table", "name"), [("loss", "LOSSES", "charbonnier"), ("method", "METHODS", "nodal")]
)
@pytest.mark.parametrize("grid", [((64, 64), (2.0, 2.0)), ((6, 40, 44), (12.0, 3.0, 3.5))], ids=["2d", "3d"])
def test_documented_extension_registers_the_phantom(monkeypatch, setting, table, name, grid):
    text = PAGE.read_text(encoding="utf-8")
    import_path = re.search(rf'"{name}": "(.+)",', text)[1]
    module = ModuleType(import_path.partition(":")[0])
    source = re.search(rf'title="python/{module.__name__.replace(".", "/")}.py"\n(.*?)```', text, re.DOTALL)[
        1
    ]
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(getattr(registry, table), name, import_path)
    exec(textwrap.dedent(source), vars(module))

    phantom = Phantom(*grid, noise=0.02)
    result = mmreg.register(
        phantom.image(0), phantom.image(phantom.es_frame), phantom.spacing, rate=4, **{setting: name}
    )
    fixed_mask, moving_mask = (phantom.labels(frame) == 3 for frame in (0, phantom.es_frame))
    assert 1 - dice(fixed_mask, result.warp_labels(moving_mask)) < (1 - dice(fixed_mask, moving_mask)) / 2
