from dataclasses import replace

import numpy as np
import torch

import mmreg
from mmreg.core.grid import Grid
from mmreg.solver.fold_repair import Repair

IMAGE = np.random.default_rng(0).normal(size=(10, 12)).astype(np.float32)


def test_jacobian_and_inverse_consistency_match_closed_forms(make_shift_result):
    result = make_shift_result((0, 0), Grid((10, 12), (1, 2)))
    result.forward[1] = -0.25 * torch.arange(12)
    np.testing.assert_allclose(result.jacobian_determinant()[1:-1, 1:-1], 0.75)
    np.testing.assert_allclose(result.jacobian_determinant(inverse=True), 1)
    summary = result.summary()
    assert summary["inverse_consistency_max_mm"] == 0.25 * 11 * 2
    assert summary["inverse_consistency_mean_mm"] == 0.25 * 11


def test_repair_of_a_stack_is_the_strongest_and_repairs_are_reloaded(make_shift_result, tmp_path):
    repairs = (Repair(blur_mm=4.0, scale=1.0), None, Repair(blur_mm=2.0, scale=1.0, local=True))
    result = replace(
        make_shift_result((0, 0, 0), (3, 8, 8)), repairs=repairs, settings=mmreg.Settings(slices=True)
    )
    assert result.repair == repairs[0]
    result.save(tmp_path)
    assert mmreg.load(tmp_path).repairs == repairs
