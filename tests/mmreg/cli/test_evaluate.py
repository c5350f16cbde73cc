import json
from pathlib import Path

import numpy as np


def test_evaluate_prints_tables_or_json(run_command, make_heart_pair, write_nifti):
    pair = make_heart_pair((6, 40, 44), (12.0, 3.0, 3.5))
    Path("data/p1").mkdir(parents=True)
    Path("data/p1/Info.cfg").write_text("ED: 1\nES: 2\n")
    arrays = {"01": pair.fixed, "02": pair.moving, "01_gt": pair.fixed_labels, "02_gt": pair.moving_labels}
    for name, array in arrays.items():
        write_nifti(f"data/p1/p1_frame{name}.nii.gz", array, np.diag([*pair.spacing[::-1], 1]))
    assert "Dice" in run_command("evaluate data").out
    record = json.loads(run_command("evaluate data --json --dimension 3 --steps 5").out)
    assert record["dimension"] == 3
    assert record["settings"]["steps"] == 5


def test_evaluate_rejects_missing_directory(assert_rejected):
    assert_rejected("evaluate absent", "absent")
