"""The measures are tested on the phantom's exact motion, and so independently of the tracker."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import mmreg
from mmreg.cine.long_axis import tracking as view_tracking
from mmreg.cine.long_axis.single_view import measure_single_view
from mmreg.cine.long_axis.sources import read_study_and_views
from mmreg.cine.long_axis.view_measures import combine_views
from mmreg.cine.motion import Motion
from mmreg.cine.propagation import propagate_labels
from mmreg.cine.segmentation import read_segmentation
from mmreg.cine.strain import measure_strain
from mmreg.cine.study import Study
from mmreg.core.labels import LV, MYOCARDIUM


def make_exact_motion(view, study, crop):
    forward, inverse = (
        torch.tensor(np.pad(fields, [(0, 0), (1, 0), (0, 0), (0, 0)]))[:, :, None, *crop]
        for fields in zip(
            *((view.displacement(0, x), view.displacement(x, 0)) for x in range(view.frames)), strict=True
        )
    )
    return Motion(
        forward=forward,
        inverse=inverse,
        crop=crop,
        grid=study.crop_grid(crop),
        reference_frame=0,
        settings=mmreg.Settings(),
        seconds=0,
        device="cpu",
    )


def track_exactly(stack, views, monkeypatch):
    """Return `track_views` of (phantom, cine) pairs, with the exact motion in place of the fitted one."""
    phantoms = {cine.grid: view for view, cine in views}
    monkeypatch.setattr(
        view_tracking,
        "fit_motion",
        lambda study, crop, *_, **__: make_exact_motion(phantoms[study.cine.grid], study, crop),
    )
    study, candidates = read_study_and_views(stack.cine, None, None, [cine for _, cine in views])
    segmentation = read_segmentation(stack.labels, study, [0], None)
    return view_tracking.track_views(candidates, study, segmentation, mmreg.Settings(), "cpu", lambda _: None)


def test_measures_over_three_views_match_analytic_values(stack, make_view, monkeypatch):
    views = [make_view("four_chamber", 8, (-5, 2, 3)), make_view("two_chamber"), make_view("three_chamber")]
    tracked_views = track_exactly(stack, views, monkeypatch)
    measures = combine_views(tracked_views.views, 0, tracked_views.notes)
    assert [x.name for x in measures.views] == ["two_chamber", "three_chamber", "four_chamber"]
    assert_allclose([x.shift_mm for x in measures.views], [0, 0, 6.2], atol=1.5)
    view, _ = views[1]
    expected_excursions = [view.compute_excursion(frame) for frame in range(view.frames)]
    assert_allclose(measures.mitral_excursion_mm, expected_excursions, atol=0.5)
    assert_allclose(tracked_views.descent.lv, expected_excursions, atol=0.5)
    # The tricuspid annulus is matched in the images, whose pixels are 2 mm.
    assert_allclose(measures.tricuspid_excursion_mm, expected_excursions, atol=2)
    assert_allclose(tracked_views.descent.rv, expected_excursions, atol=2)
    expected_volumes = [view.compute_biplane_volume(frame) for frame in range(view.frames)]
    assert measures.biplane_volumes_ml[0] == pytest.approx(expected_volumes[0], rel=0.02)
    assert_allclose(
        measures.biplane_volumes_ml, expected_volumes, atol=7
    )  # a third of a label's voxel in radius
    for component, expected in view.strains(view.es_frame).items():
        assert measures.strain.curves[component][view.es_frame] == pytest.approx(expected, abs=1)
    assert list(measures.strain.segments) == list(range(1, 17))


@pytest.mark.parametrize(
    ("name", "segments"),
    [
        ("two_chamber", [1, 7, 13, 15, 10, 4]),
        ("three_chamber", [2, 8, 14, 16, 11, 5]),
        ("four_chamber", [3, 9, 14, 16, 12, 6]),
    ],
)
def test_single_labeled_view_is_named_and_measured(make_view, name, segments):
    view, cine = make_view(name)
    labels = view.labels(0)
    rows, columns = np.nonzero(labels == LV)
    labels[rows.min() - 1, columns.min() : columns.max() + 1] = MYOCARDIUM  # as from a closed contour
    study = Study(cine)
    segmentation = read_segmentation(labels, study, [0], None)
    motion = make_exact_motion(view, study, segmentation.compute_crop(study.grid.spacing))
    masks = propagate_labels(segmentation, motion, is_long_axis=True)

    def measure_view():
        return measure_single_view(study, motion, masks, measure_strain(masks, motion, study))

    measures = measure_view()
    assert measures.views[0].name == name
    for component, expected in view.strains(view.es_frame).items():
        assert measures.strain.curves[component][view.es_frame] == pytest.approx(expected, abs=1)
    assert measures.mitral_excursion_mm.max() == pytest.approx(view.compute_excursion(view.es_frame), abs=0.5)
    assert (measures.tricuspid_excursion_mm is not None) == (name == "four_chamber")
    offset = [bounds.start for bounds in motion.crop]
    assert_allclose(measures.views[0].annulus_points[0] + offset, view.compute_annulus_points(0), atol=1.5)

    motion.forward[..., (columns.min() + columns.max()) // 2 - offset[1] :] = (
        0  # the opposite wall is akinetic
    )
    strains = {
        number: x["longitudinal"][view.es_frame] for number, x in measure_view().strain.segments.items()
    }
    assert sorted(strains) == sorted(segments)
    assert max(strains[number] for number in segments[:2]) < -12
    assert_allclose([strains[number] for number in segments[4:]], 0, atol=0.1)


def test_view_with_a_blank_frame_gives_a_note(stack, make_view, monkeypatch):
    view, _ = make_view("two_chamber")
    cine = view.make_cine()
    cine.data[5] = 0
    tracked_views = track_exactly(stack, [(view, cine)], monkeypatch)
    assert tracked_views.views == []
    assert tracked_views.descent is None
    assert "long_axis[0] was not used: its tracked frame 5" in tracked_views.notes[0]


def test_track_reports_a_view_beside_the_stack(stack, make_view, tmp_path):
    fractions = []
    _, cine = make_view("four_chamber")
    with pytest.warns(UserWarning, match="shows the same view"):
        tracking = mmreg.track(
            stack.cine, stack.labels, frame=0, long_axis=[cine, cine], progress=fractions.append
        )
    assert tracking.summary()["long_axis_views"] == "four_chamber"
    assert any("long_axis[0] was not used" in note for note in tracking.notes)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
