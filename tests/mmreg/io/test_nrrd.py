import gzip

import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.io.readers import count_frames, read_cine, read_image

pytest.importorskip("nrrd")

FRAMES = np.random.default_rng(0).integers(0, 256, (5, 4, 6, 7), dtype=np.uint8)
VOLUME = FRAMES[0]
DIRECTIONS = "(1.2,1.6,0) (-2.4,1.8,0) (0,0,8)"
LPS_AFFINE = np.array([[1.2, -2.4, 0, 10], [1.6, 1.8, 0, 20], [0, 0, 8, 30]])
SPACE = {"space": "left-posterior-superior", "space_directions": DIRECTIONS, "space_origin": "(10,20,30)"}
FIRST_AXIS_SPACE = SPACE | {"space_directions": f"none {DIRECTIONS}"}
LAST_AXIS_SPACE = SPACE | {"space_directions": f"{DIRECTIONS} none"}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def write_nrrd(tmp_path):
    """A function that saves an array under a header with these fields, and returns the path."""

    def write_file(data, metadata=(), content=None, **fields):
        defaults = {"type": data.dtype.name, "dimension": data.ndim, "encoding": "raw", "endian": "little"}
        fields = defaults | {"sizes": " ".join(map(str, data.shape[::-1]))} | fields
        lines = [
            "NRRD0005",
            *metadata,
            *(f"{key.replace('_', ' ')}: {value}" for key, value in fields.items()),
        ]
        content = data.tobytes() if content is None else content
        (tmp_path / "in.nrrd").write_bytes("\n".join(lines).encode() + b"\n\n" + content)
        return tmp_path / "in.nrrd"

    return write_file


@pytest.mark.parametrize(
    ("data", "fields"),
    [
        (VOLUME, SPACE),
        (VOLUME, SPACE | {"space": "RAS"}),
        (VOLUME[:1], SPACE | {"space": "left-anterior-superior"}),
        (VOLUME.astype(">i2"), SPACE | {"endian": "big"}),
        (VOLUME, {}),
        (VOLUME, {"spacings": "2 -3 8"}),
        (VOLUME, {"spacings": "2 3 8", "axis_mins": "5 6 7"}),
        (VOLUME, {"spacings": "2 3 8", "axis_mins": "5 6 7", "centerings": "node node node"}),
        (VOLUME[0], {"space_dimension": 2, "space_directions": "(0,2) (3,0)", "space_origin": "(4,5)"}),
    ],
)
def test_geometry_matches_itk(write_nrrd, data, fields):
    sitk = pytest.importorskip("SimpleITK")
    path = write_nrrd(data, **fields)
    image, expected = read_image(path), sitk.ReadImage(path)
    np.testing.assert_array_equal(image.data, sitk.GetArrayFromImage(expected), strict=True)
    voxels = np.vstack([np.zeros(data.ndim), np.eye(data.ndim)])
    positions = [expected.TransformContinuousIndexToPhysicalPoint(voxel[::-1].tolist()) for voxel in voxels]
    np.testing.assert_allclose(image.grid.to_world(voxels), positions, atol=1e-9)


@pytest.mark.parametrize(
    ("unit", "unit_mm"),
    [("mm", 1), ("", 1), ("um", 1e-3), ("µm", 1e-3), ("microns", 1e-3), ("cm", 10), ("m", 1e3)],
)
def test_units_are_converted_to_millimeters(write_nrrd, unit, unit_mm):
    units = f'"{unit}" ' * 3
    grid = read_image(write_nrrd(VOLUME, **SPACE, space_units=units)).grid
    np.testing.assert_allclose(grid.affine, unit_mm * LPS_AFFINE, atol=1e-9)
    grid = read_image(write_nrrd(VOLUME, spacings="2 3 8", units=units)).grid
    np.testing.assert_allclose(grid.spacing, np.multiply([8, 3, 2], unit_mm))


@pytest.mark.parametrize(
    ("axis", "fields", "expected_times"),
    [
        (0, LAST_AXIS_SPACE | {"kinds": "space space space time"}, None),
        (0, LAST_AXIS_SPACE, None),
        (3, FIRST_AXIS_SPACE | {"kinds": "list domain domain domain"}, None),
        (
            3,
            FIRST_AXIS_SPACE
            | {"kinds": "time space space space", "spacings": "30 nan nan nan", "units": '"ms" "" "" ""'},
            (0, 30, 60, 90, 120),
        ),
        (
            0,
            {
                "space": "right-anterior-superior-time",
                "space_directions": "(-1.2,-1.6,0,0) (2.4,-1.8,0,0) (0,0,8,0) (0,0,0,0.03)",
                "space_origin": "(-10,-20,30,0.01)",
                "space_units": '"mm" "mm" "mm" "s"',
            },
            (10, 40, 70, 100, 130),
        ),
    ],
)
def test_frames_are_read_from_any_axis(write_nrrd, axis, fields, expected_times):
    path = write_nrrd(np.moveaxis(FRAMES, 0, axis), **fields)
    cine = read_cine(path)
    np.testing.assert_array_equal(cine.data, FRAMES)
    np.testing.assert_allclose(cine.grid.affine, LPS_AFFINE, atol=1e-9)
    assert (count_frames(path), cine.times) == (5, expected_times)


def test_slice_in_a_3d_space_keeps_its_position(write_nrrd):
    fields = SPACE | {"space_directions": "(2,0,0) (0,0,3) none", "kinds": "space space time"}
    cine = read_cine(write_nrrd(FRAMES[:, 0], **fields))
    image = read_image(write_nrrd(VOLUME[0], **SPACE | {"space_directions": "(2,0,0) (0,0,3)"}))
    np.testing.assert_array_equal(cine.data, FRAMES[:, 0])
    assert cine.grid == image.grid
    np.testing.assert_allclose(image.grid.to_world(np.ones((1, 2))), [[12, 20, 33]])


@pytest.mark.parametrize(
    ("kind", "count", "dtype"), [("RGB-color", 3, "u2"), ("RGBA-color", 4, "i4"), ("vector", 3, "u1")]
)
def test_color_is_read_as_luma_and_rejected_as_labels(write_nrrd, kind, count, dtype):
    colors = np.moveaxis(FRAMES[:count], 0, -1).astype(dtype)
    path = write_nrrd(colors, **FIRST_AXIS_SPACE, kinds=f"{kind} domain domain domain")
    np.testing.assert_allclose(read_image(path).data, colors[..., :3] @ [0.299, 0.587, 0.114], rtol=1e-6)
    with pytest.raises(InputError, match="in colour"):
        read_image(path, labels=True)


def test_list_of_three_byte_images_is_frames(write_nrrd):
    path = write_nrrd(np.moveaxis(FRAMES[:3], 0, -1), **FIRST_AXIS_SPACE, kinds="list domain domain domain")
    np.testing.assert_array_equal(read_cine(path, labels=True).data, FRAMES[:3])


@pytest.fixture
def write_segmentation(write_nrrd):
    """A function that saves layers with a `(name, layer, label value)` for each segment."""

    def write_file(layers, segments):
        metadata = [
            f"Segment{index}_{key}:={value}"
            for index, segment in enumerate(segments)
            for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=False)
        ]
        data = np.stack(layers, -1).astype(np.uint8)
        return write_nrrd(data, metadata, **FIRST_AXIS_SPACE, kinds="list domain domain domain")

    return write_file


def test_layers_are_merged_with_their_label_values(write_segmentation):
    labels = VOLUME % 4
    layers = [labels * (labels != 2), labels * (labels == 2)]
    path = write_segmentation(layers, [("LV", 0, 3), ("wall", 1, 2), ("RV", 0, 1)])
    np.testing.assert_array_equal(read_image(path, labels=True).data, labels)


@pytest.mark.parametrize("segments", [[("RV", 0, 1), ("LV", 1, 1)], [("RV",), ("LV",)]], ids=["4.11", "4.10"])
def test_layers_that_share_a_label_value_are_numbered_in_order(write_segmentation, segments):
    labels = VOLUME % 3
    with pytest.warns(UserWarning, match="1 is 'RV', 2 is 'LV'"):
        image = read_image(write_segmentation([labels == 1, labels == 2], segments), labels=True)
    np.testing.assert_array_equal(image.data, labels)


def test_overlapping_segments_are_rejected_by_name(write_segmentation):
    path = write_segmentation([VOLUME > 99, VOLUME > 9], [("LV", 0, 1), ("epicardium", 1, 1)])
    with pytest.raises(InputError, match="segments 'LV' and 'epicardium' overlap, so its layers"):
        read_cine(path, labels=True)


@pytest.mark.parametrize("data_file", ["é.gz", "z%02d.gz 3 0 -1", "LIST\nz03.gz\nz02.gz\nz01.gz\nz00.gz"])
def test_detached_data_is_read(write_nrrd, tmp_path, data_file):
    (tmp_path / "é.gz").write_bytes(gzip.compress(VOLUME.tobytes()))
    for index, data in enumerate(VOLUME[::-1]):
        (tmp_path / f"z{index:02d}.gz").write_bytes(gzip.compress(data.tobytes()))
    path = write_nrrd(VOLUME, content=b"", encoding="gzip", data_file=data_file)
    np.testing.assert_array_equal(read_image(path).data, VOLUME)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (SPACE | {"space_units": '"ppm" "ppm" "ppm"'}, "unit of length is 'ppm'"),
        (SPACE | {"space_directions": "(1,0,0) (1,1,0) (0,0,1)"}, "sheared"),
        ({"kinds": "3D-symmetric-matrix space space"}, "kind 3d-symmetric-matrix"),
        ({"kinds": "space space"}, "2 values for 3 axes"),
        ({"encoding": "hex"}, "encoding is hex"),
        ({"sizes": "9000 9000 9000"}, "over the limit"),
    ],
)
def test_unsupported_file_is_rejected_by_name(write_nrrd, fields, message):
    with pytest.raises(InputError, match=message):
        read_image(write_nrrd(VOLUME, **fields))


@pytest.mark.parametrize("encoding", ["raw", "gzip"])
def test_truncated_file_is_rejected(write_nrrd, encoding):
    data = gzip.compress(VOLUME.tobytes()) if encoding == "gzip" else None
    path = write_nrrd(VOLUME, content=data, encoding=encoding, **SPACE)
    content = path.read_bytes()
    for byte_count in [*range(9, len(content), 13), len(content) - 1]:
        path.write_bytes(content[:byte_count])
        with pytest.raises(InputError, match="truncated"):
            read_image(path)


@pytest.mark.parametrize(
    "fields",
    [
        {"spacings": "2 3 40", "units": '"mm" "mm" "ms"'},
        {"spacings": "2 3 40", "units": '"mm" "mm" "ms"', "kinds": "domain domain domain"},
        {
            "space_dimension": 3,
            "space_directions": "(2,0,0) (0,3,0) (0,0,40)",
            "space_units": '"mm" "mm" "ms"',
        },
    ],
)
def test_third_axis_with_a_unit_of_time_is_frames(write_nrrd, fields):
    cine = read_cine(write_nrrd(VOLUME, **fields))
    np.testing.assert_array_equal(cine.data, VOLUME)
    assert (cine.grid.spacing, cine.times) == ((3, 2), (0, 40, 80, 120))


def test_space_units_apply_to_spacings(write_nrrd):
    path = write_nrrd(VOLUME, space_dimension=3, spacings="0.2 0.3 0.8", space_units='"cm" "cm" "cm"')
    np.testing.assert_allclose(read_image(path).grid.spacing, (8, 3, 2))


def test_layers_of_a_seg_nrrd_without_segment_metadata_are_merged(write_nrrd):
    labels = VOLUME % 3
    layers = np.stack([labels * (labels == value) for value in (1, 2)], axis=-1)
    path = write_nrrd(layers, kinds="list domain domain domain", **FIRST_AXIS_SPACE)
    np.testing.assert_array_equal(read_image(path.rename(path.with_name("in.seg.nrrd"))).data, labels)
