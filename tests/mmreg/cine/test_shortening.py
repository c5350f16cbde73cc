import numpy as np
import pytest
import torch

from mmreg.cine.shortening import find_long_axis
from mmreg.core.labels import STRUCTURES
from mmreg.phantom import Phantom

PHANTOM = Phantom((12, 48, 48), (10.0, 5.0, 5.0))
MASKS = {name: PHANTOM.labels(0) == value for name, value in STRUCTURES.items()}
STRETCHES = np.array([0.85, 0.75])


def test_shortening_moves_base_toward_apex_and_fades_outside_heart():
    long_axis = find_long_axis(MASKS, PHANTOM.spacing)
    shifts = long_axis.shorten_after(torch.zeros(1, 3, *PHANTOM.shape), STRETCHES)[0, 0].numpy()
    indices = np.nonzero(MASKS["myocardium"])
    assert shifts[indices] == pytest.approx(0.15 * (long_axis.apex - indices[0]), abs=1e-5)
    assert long_axis.base < long_axis.apex
    assert not shifts[:, 0, 0].any()


def test_inverse_undoes_shortening():
    long_axis = find_long_axis(MASKS, PHANTOM.spacing)
    forward = long_axis.shorten_after(torch.zeros(1, 3, *PHANTOM.shape), STRETCHES)
    assert long_axis.shorten_after(forward, STRETCHES, inverse=True).abs().max() < 1e-5


def test_three_slices_have_no_long_axis():
    assert find_long_axis({name: mask[3:6] for name, mask in MASKS.items()}, PHANTOM.spacing) is None
