import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.cine.cycle import compute_blend_weights, plan_cycle
from mmreg.core.labels import LV, MYOCARDIUM
from mmreg.metrics import dice


def measure_rotation(points, moved_points, center):
    before, after = ((x - center) @ [1j, 1] for x in (points, moved_points))
    return np.degrees(np.angle(after / before)).mean()


def test_track_recovers_rotation(make_phantom_cine):
    phantom, frames = make_phantom_cine((80, 80), (1.5, 1.5), frames=16, twist=(10.0, 10.0))
    labels = phantom.labels(0)
    tracking = mmreg.track(frames, labels, frame=0, spacing=phantom.spacing)
    points = np.argwhere(labels == MYOCARDIUM)
    moved_points = np.asarray(tracking.warp_points(points, phantom.es_frame))
    assert measure_rotation(points, moved_points, np.argwhere(labels == LV).mean(0)) == pytest.approx(
        10, abs=1.5
    )


def test_track_gives_identity_for_identical_frames(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    tracking = mmreg.track(frames[[0, 0, 0]], phantom.labels(0), frame=0, spacing=phantom.spacing)
    assert tracking.motion.forward.abs().max() < 1e-3


def test_labels_of_another_frame_guide_motion_of_it_and_its_neighbors(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    cavities = torch.tensor(np.array([phantom.labels(frame) == LV for frame in range(phantom.frames)]))

    def warp_cavity(labels, frame):
        tracking = mmreg.track(frames[:6], labels, spacing=phantom.spacing, structures={"lv": LV})
        _, inverse = tracking.get_displacements(frame)
        return mmkernels.warp(cavities[:1, None].float(), inverse[None])[0, 0] > 0.5

    labels = {0: LV * cavities[0].numpy(), 4: LV * cavities[2].numpy()}  # larger than the cavity of frame 4
    assert dice(warp_cavity(labels, 4), cavities[2]) > 0.97
    assert warp_cavity(labels, 3).sum() > 1.15 * cavities[3].sum()


def test_plan_cycle_meets_at_least_similar_frame(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    assert phantom.es_frame == 4
    assert plan_cycle(torch.tensor(frames), 0).chains == [[0, 1, 2, 3, 4], [0, 9, 8, 7, 6, 5, 4]]
    assert plan_cycle(torch.tensor(frames[:2]), 1).chains == [[1, 0]]


def test_blend_weights_follow_arc_length_around_cycle():
    weights = compute_blend_weights(np.array([0.0, 1, 4, 2, 2]), [0, 2])
    assert weights[2] == pytest.approx([0, 0.25, 1, 0.5, 0.5])
    assert weights[0] + weights[2] == pytest.approx(1)
