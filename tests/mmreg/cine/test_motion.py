import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.core.labels import MYOCARDIUM


@pytest.mark.parametrize(("fixture_name", "by_slice"), [("tracked_stack", False), ("tracked_slice", True)])
def test_motion_has_no_folds_and_is_zero_at_reference_frame(request, fixture_name, by_slice):
    motion = request.getfixturevalue(fixture_name).tracking.motion
    displacements = torch.cat([motion.forward, motion.inverse])
    assert not mmkernels.count_folds(displacements[:, 1:, 0] if by_slice else displacements).any()
    assert not motion.forward[0].any()
    assert motion.settings.slices == by_slice


def measure_jitter(errors):
    """Return the mean distance of `errors` (frames, D, voxels) from the mean of the neighbouring frames."""
    neighbor_means = (np.roll(errors, 1, 0) + np.roll(errors, -1, 0)) / 2
    return np.linalg.norm(errors - neighbor_means, axis=1).mean()


def test_motion_has_less_jitter_than_independent_pairs_and_no_drift(tracked_slice):
    phantom, frames, tracking = tracked_slice
    myocardium = phantom.labels(0) == MYOCARDIUM
    expected = np.stack([phantom.displacement(0, frame) for frame in range(len(frames))])[..., myocardium]
    results = mmreg.register_batch(frames[[0] * len(frames)], frames, phantom.spacing)
    motion = tracking.motion
    tracking_errors = motion.forward[:, 1:, 0].numpy()[..., myocardium[motion.crop]] - expected
    pair_errors = np.stack([result.forward for result in results])[..., myocardium] - expected
    assert measure_jitter(tracking_errors) < measure_jitter(pair_errors)
    assert np.linalg.norm(tracking_errors[-1], axis=0).mean() < 0.25  # pixels, just before the reference
