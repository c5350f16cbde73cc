import numpy as np

import mmreg
from mmreg.core.labels import LV, MYOCARDIUM
from mmreg.metrics import dice


def test_propagation_in_3d_removes_cavity_from_basal_slice_in_systole(tracked_stack):
    phantom, _, tracking = tracked_stack
    assert LV in tracking.labels[0, 2]
    assert LV not in tracking.labels[phantom.es_frame, 2]


def test_propagation_preserves_and_blends_several_labeled_frames(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    es_labels = LV * (phantom.labels(3) == LV)  # slightly larger than in frame 4, and without a myocardium
    tracking = mmreg.track(frames[[0, 2, 4, 7]], {0: phantom.labels(0), 2: es_labels}, spacing=2)
    assert np.array_equal(tracking.labels[2] == LV, es_labels == LV)
    assert dice(tracking.labels[2] == MYOCARDIUM, phantom.labels(4) == MYOCARDIUM) > 0.85
    assert (np.diff(tracking.volumes["lv"]) < 0).tolist() == [True, True, False]
    assert tracking.summary()["ef_caveat"] is None
