import warnings

import numpy as np
import pytest

import mmreg
from mmreg.cine.segmentation import read_segmentation
from mmreg.cine.study import read_study
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.phantom import Phantom

ANGLES = np.linspace(0, 2 * np.pi, 200, endpoint=False)
UNIT_CIRCLE = np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1)


@pytest.fixture
def read_labels(make_phantom_cine):
    """`read_segmentation` for the frames of the 2D phantom."""
    _, frames = make_phantom_cine()
    study = read_study(frames, None, 2)

    def read_for_study(labels, selected_frames=(), structures=None):
        return read_segmentation(labels, study, list(selected_frames), structures)

    return read_for_study


@pytest.fixture
def ed_labels(make_phantom_cine):
    phantom, _ = make_phantom_cine()
    return phantom.labels(0)


@pytest.mark.parametrize("values", [(1, 2, 3), (3, 2, 1), (600, 200, 500)])
def test_structures_are_identified_by_shape(read_labels, ed_labels, values):
    segmentation = read_labels(np.array([0, *values], float)[ed_labels])
    assert segmentation.structures == dict(zip(["rv", "myocardium", "lv"], values, strict=True))
    assert bool(segmentation.notes) == (values != (1, 2, 3))


def test_label_values_are_preserved_and_only_named_structures_measured(make_phantom_cine, ed_labels):
    _, frames = make_phantom_cine()
    labels = np.array([0, 600, 200, 500])[ed_labels]
    labels[:6, :6] = 7
    tracking = mmreg.track(frames[[0, 4]], labels, structures={"lv": 500, "myocardium": 200}, spacing=2)
    assert np.unique(tracking.labels[1]).tolist() == [0, 7, 200, 500, 600]
    assert list(tracking.volumes) == ["lv", "myocardium"]


def test_single_label_of_a_stack_is_the_left_ventricle_only_if_it_is_round():
    phantom = Phantom((10, 40, 44), (11, 3, 3))
    labels = phantom.labels(0)
    study = read_study(np.zeros((2, *phantom.shape)), None, phantom.spacing)
    assert read_segmentation(labels == LV, study, [0], None).structures == {"lv": 1}
    with pytest.raises(mmreg.InputError, match="cannot identify"):
        read_segmentation(labels == RV, study, [0], None)


def test_read_segmentation_rejects_invalid_or_ambiguous_labels(read_labels, ed_labels, make_phantom_cine):
    phantom, frames = make_phantom_cine()
    for labels, options, message in [
        (ed_labels * (ed_labels != MYOCARDIUM), {}, r"cannot identify .* label values \[1, 3\]"),
        (ed_labels == MYOCARDIUM, {}, "cannot identify"),
        (ed_labels * 0, {}, "empty"),
        (frames[0], {}, "must be integers"),
        (ed_labels[1:], {}, "shape"),
        (ed_labels, {"structures": {"lv": 4}}, r"contain only \[1, 2, 3\]"),
        (ed_labels, {"structures": {"la": 1}}, "one of lv"),
        (ed_labels, {"selected_frames": [0, 1]}, "one for each"),
        (np.stack([ed_labels] * 3), {}, "3 frames, but the study has 10"),
        (phantom.labels(3), {}, "frame of the labels is ambiguous"),
        ({}, {}, "empty mapping"),
        ({0: ed_labels}, {"selected_frames": [0]}, "frame does not apply"),
    ]:
        with pytest.raises(mmreg.InputError, match=message):
            read_labels(labels, **options)


def test_label_series_is_read_on_its_non_empty_frames(read_labels, ed_labels, make_phantom_cine):
    phantom, frames = make_phantom_cine()
    series = np.zeros_like(frames)
    series[4] = phantom.labels(4)
    series[9] = ed_labels
    segmentation = read_labels(series)
    assert list(segmentation.masks) == [4, 9]
    assert segmentation.reference_frame == 9
    assert list(read_labels(series, [4]).masks) == [4]
    with pytest.raises(mmreg.InputError, match=r"frame 1 has no labels; they are on the frames \[4, 9\]"):
        read_labels(series, [1])


@pytest.mark.parametrize(
    "structures", [{"lv": 3, "myocardium": 2, "rv": 1}, {"lv": 3}, {"myocardium": 2}, {"rv": 1}]
)
def test_frame_of_single_label_image_is_found_and_noted(make_phantom_cine, ed_labels, structures):
    _, frames = make_phantom_cine()
    study = read_study(np.roll(frames[::2], -1, 0), None, 2)
    segmentation = read_segmentation(ed_labels, study, [], structures)
    assert list(segmentation.masks) == [4]
    assert segmentation.notes == ("The labels fit frame 4 best, so it is used as their frame.",)


def test_rescaled_label_series_is_rounded(read_labels, ed_labels):
    series = np.full((10, *ed_labels.shape), 2e-5)
    series[9] += 0.99999 * ed_labels
    masks = read_labels(series).masks
    assert list(masks) == [9]
    assert np.array_equal(masks[9][LV][0], ed_labels == LV)


def test_label_file_is_positioned_by_its_affine_unless_that_is_identity(
    make_phantom_cine, ed_labels, write_nifti, make_oblique_affine
):
    _, frames = make_phantom_cine()
    affine = make_oblique_affine((2, 2))
    study = read_study(write_nifti("cine.nii", frames[:, None], affine), None, None)
    flip = np.array([[-1, 0, 0, 63], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    label_files = {
        "flipped": (ed_labels[None, :, ::-1], affine @ flip),
        "identity_3d": (ed_labels[None], np.eye(4)),
        "identity_2d": (ed_labels, np.eye(4)),
    }
    for name, (data, label_affine) in label_files.items():
        segmentation = read_segmentation(write_nifti(f"{name}.nii", data, label_affine), study, [], None)
        assert np.array_equal(segmentation.masks[0][LV][0], ed_labels == LV)
        assert bool(segmentation.notes) == (name != "flipped")
    with pytest.raises(mmreg.InputError, match="header of labels is blank: the shape"):
        read_segmentation(write_nifti("other_shape.nii", ed_labels[None, 1:], np.eye(4)), study, [], None)


@pytest.fixture
def read_circular_contours(scanner, tmp_path):
    """A function that writes circles as contours of a study with 8 frames of 4 slices, and reads them.

    `radii` has the radius by "<instance number>-<contour type>", and `transform_text` edits each file.
    """
    pytest.importorskip("pydicom")
    study = read_study(scanner.save(scanner.make_series(np.ones((8, 4, 24, 32)))), None, None)

    def write_and_read(radii, transform_text=str):
        for name, radius in radii.items():
            text = "".join(f"{x:.3f} {y:.3f}\n" for x, y in UNIT_CIRCLE * radius + [18.5, 10.5])
            (tmp_path / f"IM-0001-{name}contour-manual.txt").write_bytes(transform_text(text).encode())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return read_segmentation(tmp_path, study, [], None)

    return write_and_read


def add_bom_crlf_and_decimal_commas(text):
    return "\ufeff" + text.replace("\n", "\r\n\r\n").replace(".", ",")


@pytest.mark.parametrize("transform_text", [str, add_bom_crlf_and_decimal_commas])
def test_contours_are_matched_by_instance_number(read_circular_contours, transform_text):
    radii = {"0008-i": 4, "0016-i": 5, "0016-o": 7, "0016-p1": 1, "0011-i": 3}
    masks = read_circular_contours(radii, transform_text).masks
    assert {frame: list(masks[frame]) for frame in masks} == {2: [LV], 7: [LV, MYOCARDIUM]}
    assert masks[7][LV].sum((1, 2)) / np.pi == pytest.approx([16, 25, 0, 0], abs=0.1)
    assert masks[7][MYOCARDIUM].sum((1, 2)) / np.pi == pytest.approx([0, 24, 0, 0], abs=0.1)
    assert np.argwhere(masks[2][LV] > 0.5).mean(0).tolist() == [1, 10, 18]


def test_contours_on_adjacent_frames_and_disjoint_slices_are_merged(read_circular_contours):
    segmentation = read_circular_contours({"0008-i": 4, "0016-i": 5, "0017-i": 6})
    assert list(segmentation.masks) == [7]
    assert segmentation.masks[7][LV].any((1, 2)).tolist() == [True, True, True, False]
    assert "frame 0 were merged into those on frame 7" in segmentation.notes[0]


@pytest.mark.parametrize(
    ("radii", "transform_text", "message"),
    [
        ({}, str, "contains no contours"),
        ({"0099-i": 4}, str, "0 images of series 5 have the instance number 99"),
        ({"0001-i": 40}, str, "outside the image"),
        ({"0001-i": 4}, lambda text: "x y\n" + text, "line 1 is 'x y'"),
        ({"0001-o": 4}, str, "no endocardial"),
        (
            {"0001-i": 4, "0009-i": 4, "0017-i": 4, "0005-i": 3},
            str,
            "frame 4 has the left ventricle on 1 slices",
        ),
    ],
)
def test_invalid_contours_raise_error_with_cause(read_circular_contours, radii, transform_text, message):
    with pytest.raises(mmreg.InputError, match=message):
        read_circular_contours(radii, transform_text)
