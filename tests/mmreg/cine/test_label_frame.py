import numpy as np
import pytest

import mmreg
from mmreg.cine.label_frame import measure_frame_fit
from mmreg.core.labels import LV


def select_frame(labels, frames):
    return measure_frame_fit(np.asarray(labels)[None] == LV, frames[:, None]).select_frame()


@pytest.mark.parametrize("shift", [0, 3, 9])
@pytest.mark.parametrize("labeled_frame", [0, 4], ids=["end_diastole", "end_systole"])
def test_frame_is_found_wherever_the_beat_starts(make_phantom_cine, labeled_frame, shift):
    phantom, frames = make_phantom_cine()
    expected = (labeled_frame + shift) % len(frames)
    assert select_frame(phantom.labels(labeled_frame), np.roll(frames, shift, 0)) == expected


@pytest.mark.parametrize("order", [[0, 4], [4, 0]])
def test_frame_is_found_in_study_of_two_frames(make_phantom_cine, order):
    phantom, frames = make_phantom_cine()
    assert [select_frame(phantom.labels(frame), frames[order]) for frame in order] == [0, 1]


def test_first_frame_is_selected_among_indistinguishable_frames(make_phantom_cine):
    phantom, frames = make_phantom_cine(frames=30)
    assert measure_frame_fit(phantom.labels(0)[None] == LV, frames[:, None]).scores.argmax() == 29
    assert select_frame(phantom.labels(0), frames) == 0


@pytest.mark.parametrize("polarity", [1, -1])
def test_frame_is_found_despite_gain_and_blank_frames(make_phantom_cine, polarity):
    phantom, frames = make_phantom_cine()
    frames = polarity * np.linspace(3, 1, 10)[:, None, None] * np.roll(frames, 6, 0) - 100
    frames[2] = 0
    frames[3] = np.nan
    assert select_frame(phantom.labels(0), frames) == 6


@pytest.mark.parametrize("labeled_frame", [2, 3, 5, 6, 7, 8])
def test_labels_between_the_extreme_phases_are_rejected(make_phantom_cine, labeled_frame):
    phantom, frames = make_phantom_cine()
    with pytest.raises(mmreg.InputError, match=r"ambiguous.*--frame.*smallest on frame 4"):
        select_frame(phantom.labels(labeled_frame), frames)


def test_labels_that_fit_two_separate_frames_are_rejected(make_phantom_cine):
    phantom, frames = make_phantom_cine()
    with pytest.raises(mmreg.InputError, match="fit frame 1 best, but also frame 4"):
        select_frame(phantom.labels(0), frames[[4, 0, 2, 4, 0, 2]])


@pytest.mark.parametrize("noise", [0, 1])
def test_labels_that_fit_no_frame_are_rejected(make_phantom_cine, noise):
    phantom, frames = make_phantom_cine()
    with pytest.raises(mmreg.InputError, match="edges of no frame"):
        select_frame(phantom.labels(0), noise * np.random.default_rng(0).random(frames.shape))
