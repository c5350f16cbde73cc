import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, DicomInstance
from mmreg.io.contours import rasterize_polygon, read_contours

FILE_NAME = "IM-0001-0007-ocontour-manual.txt"
RECTANGLE = "1 2\n3.5 2\n3.5 3\n1 3\n"  # x and y from the corner of the first pixel


def make_cine(instances):
    return Cine(np.zeros((3, 2, 4, 5)), Grid((2, 4, 5), (8, 1, 1)), instances=instances)


def test_contour_is_rasterized_in_frame_and_slice_of_its_instance(tmp_path):
    (tmp_path / FILE_NAME).write_text(RECTANGLE)
    masks = read_contours(tmp_path, make_cine({7: [DicomInstance(2, 1, np.eye(3))]}))
    expected = np.zeros((2, 2, 4, 5))
    expected[1, 1, 2] = [0, 1, 1, 0.5, 0]
    assert list(masks) == [2]
    np.testing.assert_array_equal(masks[2], expected)


def test_duplicate_contour_is_rejected(tmp_path):
    (tmp_path / "copy").mkdir()
    for directory in tmp_path, tmp_path / "copy":
        (directory / FILE_NAME).write_text(RECTANGLE)
    with pytest.raises(InputError, match="are the same contour"):
        read_contours(tmp_path, make_cine({7: [DicomInstance(2, 1, np.eye(3))]}))


def test_cine_without_instance_numbers_is_rejected(tmp_path):
    (tmp_path / FILE_NAME).write_text(RECTANGLE)
    with pytest.raises(InputError, match="must be DICOM"):
        read_contours(tmp_path, make_cine({}))


def test_rasterized_polygon_has_subpixel_area_and_centroid():
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    unit_circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    mask = rasterize_polygon(unit_circle * [5.3, 7.1] + [10.2, 11.7], (24, 24))
    assert mask.sum() == pytest.approx(np.pi * 5.3 * 7.1, rel=0.002)
    assert (np.indices(mask.shape) * mask).sum((1, 2)) / mask.sum() == pytest.approx([10.2, 11.7], abs=0.01)
