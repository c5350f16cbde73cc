"""`segment` with the shipped weights."""

import numpy as np
import pytest

import mmreg
from mmreg.metrics import dice
from mmreg.models.weights import SHIPPED_SEGMENTATION_WEIGHTS, SHIPPED_WEIGHTS
from mmreg.phantom import Phantom

pytestmark = pytest.mark.filterwarnings("error")

SPACING = 10.0, 2.0, 1.7


@pytest.fixture(scope="module")
def stack():
    phantom = Phantom((12, 72, 84), SPACING, noise=0.03, seed=1234)
    return phantom.image(0), phantom.labels(0)


def test_heart_in_a_corner_is_found_in_any_axis_order_and_units(stack):
    image, expected = (np.pad(x, [(0, 0), (90, 0), (0, 80)]).transpose(1, 2, 0) for x in stack)
    image = 700 * image - 300
    image[0, 0] = np.nan
    labels = mmreg.segment(image, (*SPACING[1:], SPACING[0]))
    assert labels.dtype == np.uint8
    assert np.unique(labels).tolist() == [0, 2, 3]
    assert dice(labels == 3, expected == 3) > 0.95
    assert dice(labels == 2, expected == 2) > 0.85


def test_single_slice_is_segmented(stack):
    image, expected = (x[4] for x in stack)
    assert dice(mmreg.segment(image, SPACING[1:]) == 3, expected == 3) > 0.95


@pytest.mark.parametrize(
    "image", [np.zeros((90, 90)), np.full((90, 90), np.nan), np.random.default_rng(0).random((90, 90))]
)
def test_image_without_a_heart_gets_no_labels(image):
    with pytest.warns(UserWarning, match="No left ventricle"):
        assert not mmreg.segment(image, 1.5).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "spacing, the voxel size in millimetres, is required"),
        ({"spacing": 0.0015}, "must be in millimetres"),
        ({"spacing": 1500}, "check its spacing"),
        ({"spacing": 1.5, "weights": SHIPPED_WEIGHTS}, "train with --task segmentation"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.segment(np.zeros((90, 90)), **arguments)


def test_shipped_weights_are_under_5_megabytes():
    assert SHIPPED_SEGMENTATION_WEIGHTS.stat().st_size < 5e6


def test_whole_field_of_view_of_another_vendor_is_segmented(data_directory):
    stem = data_directory / "acdc_uncropped" / "patient001" / "patient001_frame01"
    labels = mmreg.segment(f"{stem}.nii.gz")
    expected = mmreg.read_image(f"{stem}_gt.nii.gz").data
    assert dice(labels == 3, expected == 3) > 0.935
    assert dice(labels == 2, expected == 2) > 0.81


def test_liver_gets_no_labels(data_directory):
    with pytest.warns(UserWarning, match="No left ventricle"):
        assert not mmreg.segment(data_directory / "liver" / "dataset18" / "exhale.nii.gz").any()
