from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mmreg.cine.long_axis.selection import select_views
from mmreg.cine.long_axis.view_labels import label_view
from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.labels import LV
from mmreg.io.base import DeferredCine
from mmreg.metrics import dice


def defer(cine, name="view"):
    return DeferredCine(name, cine.grid, lambda: cine)


def move_across_plane(cine, slice_count):
    affine = cine.grid.get_world_affine()
    affine[:, 3] += slice_count * affine[:, 2]
    return replace(cine, grid=replace(cine.grid, affine=tuple(affine)))


@pytest.mark.parametrize(
    ("labeled_slices", "label_values"),
    [(range(10), [1, 2, 3]), (range(4, 7), [1, 2, 3]), (range(10), [3])],
    ids=["complete", "without base and apex", "cavity only"],
)
def test_contours_follow_from_the_labels_of_the_stack(stack, make_view, labeled_slices, label_values):
    view, cine = make_view("four_chamber", 8, (-5, 2, 3))
    is_kept = np.isin(stack.labels, label_values) & np.isin(range(10), labeled_slices)[:, None, None]
    views = select_views(stack.measure_anatomy(stack.labels * is_kept), [defer(cine)], [])
    segmentation, landmarks = label_view("four_chamber", views["four_chamber"])
    assert dice(segmentation.masks[0][LV][0] > 0.5, view.labels(0) == LV) > 0.95
    assert_allclose(landmarks.mitral_annulus, view.compute_annulus_points(0), atol=1)
    assert (landmarks.tricuspid_annulus is None) == (label_values == [3])


@pytest.mark.parametrize(
    ("modify", "cause"),
    [
        (lambda cine: move_across_plane(cine, 6), "does not contain the left ventricle's long axis"),
        (lambda cine: replace(cine, grid=Grid(cine.grid.shape, cine.grid.spacing)), "no position"),
        (lambda cine: replace(cine, data=cine.data.swapaxes(2, 3)), "correlation with the stack"),
        (lambda cine: replace(cine, data=cine.data * np.nan), "correlation with the stack"),
        (lambda cine: replace(cine, data=cine.data[:2]), "2 frames cannot be matched"),
    ],
)
def test_unusable_view_gives_a_note(stack, make_view, modify, cause):
    notes = []
    assert select_views(stack.measure_anatomy(), [defer(modify(make_view("two_chamber")[1]))], notes) == {}
    assert len(notes) == 1
    assert cause in notes[0]


def test_last_readable_repeat_of_a_view_is_selected(stack, make_view):
    def read_damaged_cine():
        raise InputError("Doe/file.dcm is truncated")

    _, cine = make_view("two_chamber")
    candidates = [
        defer(cine, "first"),
        defer(cine, "second"),
        DeferredCine("third", cine.grid, read_damaged_cine),
    ]
    notes = []
    assert select_views(stack.measure_anatomy(), candidates, notes)["two_chamber"].source_name == "second"
    assert notes == [
        "As a long-axis view, third was not used: its frames are incomplete or cannot be decoded.",
        "As a long-axis view, first was not used: second shows the same view.",
    ]
