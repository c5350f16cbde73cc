import re
from pathlib import Path

import numpy as np
import pytest

import mmreg


def test_demo_measures_the_cine_and_replaces_an_earlier_result(run_command, monkeypatch):
    monkeypatch.setattr("mmreg.diagnostics.demo.CINE_FRAME_COUNT", 2)
    mmreg.track(np.zeros((2, 9, 9)), "none", spacing=1.5).save("demo/cine", outputs=[])
    output = run_command("demo").out
    measured, exact = map(float, re.search(r"end-diastolic volume, mL +(\S+) +(\S+)", output).groups())
    assert measured == pytest.approx(exact, rel=0.1)
    assert Path("demo/demo.png").is_file()
    assert Path("demo/cine/report.html").is_file()
