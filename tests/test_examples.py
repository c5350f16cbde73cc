import runpy
from pathlib import Path

import torch

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def test_own_network_example_lowers_loss_without_folds():
    with torch.random.fork_rng(devices=[]):
        variables = runpy.run_path(str(EXAMPLES_DIRECTORY / "own_network.py"))
    assert variables["losses"][-1] < 0.3 * variables["losses"][0]
    assert variables["fold_count"] == 0
