import numpy as np
import pytest
from scipy.spatial.transform import Rotation


@pytest.mark.parametrize(
    ("attributes", "frame_count", "expected_labels", "expected_note"),
    [
        (
            {"SliceThickness": 6},
            4,
            [1, 1, 1, 2],
            "Slice 3, in series 13, is used, but has a thickness of 6 mm",
        ),
        ({"SequenceName": "*fl2d1"}, 4, [1, 1, 1], "is not used: it has another pulse sequence"),
        ({"ImageType": ["DERIVED", "PRIMARY"]}, 4, [1, 1, 1], "Series 13 (1 slices of 4 frames) is near"),
        ({}, 1, [1, 1, 1], "Series 13 (1 slices of 1 frames) is near"),
        ({"PixelData": bytes(32)}, 4, [1, 1, 1, 0], "Slice 3 is empty in 4 of 4 frames"),
    ],
)
def test_irregular_end_slice_is_used_or_named(
    scanner, make_stack, read_labels, attributes, frame_count, expected_labels, expected_note
):
    end_slice = make_stack(2, [3], 13, **attributes)[:frame_count]
    labels, notes = read_labels(scanner.save(make_stack(1, range(3), 10) + end_slice))
    assert labels == expected_labels
    assert expected_note in notes


@pytest.mark.parametrize("position", [-1, 3])
@pytest.mark.parametrize(
    ("degrees", "is_used", "expected_note"),
    [(0.6, True, ""), (2, True, "tilt of 2.0"), (8, False, "tilt of 8.0")],
)
def test_end_slice_tilted_about_its_center_is_used_or_named(
    scanner, make_stack, read_labels, position, degrees, is_used, expected_note
):
    axes = np.reshape(scanner.SHORT_AXIS, (2, 3))
    tilted_axes = Rotation.from_rotvec(degrees * axes[0], degrees=True).apply(axes)
    pixel_size = 50  # for a field of view of 200 mm
    end_slice = make_stack(1, [position], 10 + position, PixelSpacing=[pixel_size] * 2)
    for dataset in end_slice:
        origin = dataset.ImagePositionPatient + 2 * pixel_size * (axes - tilted_axes).sum(0)
        dataset.ImagePositionPatient = list(origin.round(4))
        dataset.ImageOrientationPatient = list(tilted_axes.round(6).flat)
    stack = make_stack(1, range(3), 10, PixelSpacing=[pixel_size] * 2)
    labels, notes = read_labels(scanner.save(stack + end_slice))
    assert labels == [1] * (3 + is_used)
    assert expected_note in notes
