import numpy as np
import PIL.Image
import pytest

from mmreg.core.errors import InputError
from mmreg.io.readers import count_frames, read_cine, read_frames, read_image

tifffile = pytest.importorskip("tifffile")

STACKS = np.random.default_rng(0).integers(0, 128, (5, 2, 6, 7), dtype=np.uint8)  # frames, slices, y, x
PAGES = STACKS[:, 0]
GRAY = PAGES[0]
RGB = np.moveaxis(PAGES[:3], 0, -1)
LUMA_WEIGHTS = [0.299, 0.587, 0.114]


@pytest.fixture
def write_tiff(tmp_path):
    """A function that saves an array with the keywords of `tifffile.imwrite`, and returns the path."""

    def write_file(data, **keywords):
        tifffile.imwrite(tmp_path / "in.tif", data, **keywords)
        return tmp_path / "in.tif"

    return write_file


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("byteorder", "<>")
def test_each_sample_type_gives_its_stored_values(write_tiff, dtype, byteorder):
    data = (GRAY - 64.0).astype(int).astype(dtype)
    image = read_image(write_tiff(data, byteorder=byteorder, resolution=(72, 72)))
    np.testing.assert_array_equal(image.data, data, strict=True)
    assert (image.grid.spacing, image.grid.affine) == ((1, 1), None)


@pytest.mark.parametrize("compression", ["tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg", "group4"])
def test_compressed_file_matches_pillow(tmp_path, compression):
    pytest.importorskip("imagecodecs")
    source = PIL.Image.fromarray(GRAY > 64 if compression == "group4" else GRAY)
    source.save(tmp_path / "in.tif", compression=compression)
    with PIL.Image.open(tmp_path / "in.tif") as expected:
        np.testing.assert_array_equal(read_image(tmp_path / "in.tif").data, np.asarray(expected))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(write_tiff, orientation):
    path = write_tiff(GRAY, extratags=[(274, "H", 1, orientation)], compression="zlib")
    with PIL.Image.open(path) as expected:
        np.testing.assert_array_equal(read_image(path).data, np.asarray(expected))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (GRAY > 64, GRAY <= 64),
        (GRAY, 255 - GRAY),
        (GRAY.astype(np.uint16), 65535 - GRAY.astype(int)),
        (GRAY.astype(np.int16), -1 - GRAY.astype(int)),
        (GRAY / 2, GRAY / -2),
    ],
)
def test_min_is_white_is_inverted_for_images_but_not_for_labels(write_tiff, stored, expected):
    path = write_tiff(stored, photometric="miniswhite")
    np.testing.assert_array_equal(read_image(path).data, expected)
    np.testing.assert_array_equal(read_image(path, labels=True).data, stored)


@pytest.mark.parametrize(
    ("data", "keywords"),
    [
        (RGB, {"photometric": "rgb"}),
        (np.dstack([RGB, GRAY]), {"photometric": "rgb"}),
        (PAGES[:3].astype(np.uint16), {"photometric": "rgb", "planarconfig": "separate"}),
        (PAGES[:3].astype(np.uint16), {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite"}}),
        (np.dstack([255 - RGB, 0 * GRAY]), {"photometric": "separated"}),
    ],
    ids=["RGB", "RGBA", "planar", "ImageJ composite", "CMYK"],
)
def test_color_is_read_as_luma_and_rejected_as_labels(write_tiff, data, keywords):
    path = write_tiff(data, **keywords)
    np.testing.assert_allclose(read_image(path).data, RGB @ LUMA_WEIGHTS, rtol=1e-6)
    with pytest.raises(InputError, match="in colour"):
        read_image(path, labels=True)


def test_alpha_is_ignored(write_tiff):
    path = write_tiff(RGB[..., :2], photometric="minisblack", extrasamples=["unassalpha"])
    np.testing.assert_array_equal(read_image(path).data, GRAY)


def test_palette_gives_brightness_for_image_and_indices_for_labels(write_tiff):
    colormap = np.tile(257 * np.arange(256, dtype=np.uint16)[::-1], (3, 1))
    path = write_tiff(GRAY, photometric="palette", colormap=colormap)
    np.testing.assert_array_equal(read_image(path).data, 255 - GRAY)
    np.testing.assert_array_equal(read_image(path, labels=True).data, GRAY)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"metadata": None},
        {"truncate": True},
        {"imagej": True},
        {"imagej": True, "metadata": {"axes": "TYX"}},
    ],
)
def test_pages_are_frames(write_tiff, keywords):
    path = write_tiff(PAGES, **keywords)
    assert count_frames(path) == 5
    np.testing.assert_array_equal([image.data for image in read_frames(path, [4, 1, 4])], PAGES[[4, 1, 4]])
    np.testing.assert_array_equal(read_cine(path).data, PAGES)


def test_pages_may_differ_in_size_and_thumbnails_are_skipped(write_tiff):
    write_tiff(GRAY)
    write_tiff(GRAY[::2, ::2], append=True, subfiletype=1)
    path = write_tiff(GRAY.T, append=True)
    assert count_frames(path) == 2
    np.testing.assert_array_equal(read_image(path, frame=1).data, GRAY.T)


@pytest.mark.parametrize(("unit", "unit_mm"), [("mm", 1), ("micron", 1e-3), ("\\u00B5m", 1e-3), ("cm", 10)])
def test_imagej_slices_are_a_calibrated_volume(write_tiff, unit, unit_mm):
    metadata = {"axes": "ZYX", "unit": unit, "spacing": 8}
    image = read_image(write_tiff(PAGES, imagej=True, resolution=(0.5, 0.25), metadata=metadata))
    np.testing.assert_array_equal(image.data, PAGES)
    np.testing.assert_allclose(image.grid.spacing, np.multiply([8, 4, 2], unit_mm))


@pytest.mark.parametrize("format_name", ["imagej", "ome"])
def test_hyperstack_is_a_cine_with_its_spacing_and_times(write_tiff, format_name):
    metadata = {
        "imagej": {"unit": "mm", "spacing": 8, "finterval": 0.04},
        "ome": {"PhysicalSizeX": 2000, "PhysicalSizeY": 4000, "PhysicalSizeZ": 8000, "TimeIncrement": 0.04},
    }[format_name]
    path = write_tiff(
        STACKS, resolution=(0.5, 0.25), metadata=metadata | {"axes": "TZYX"}, **{format_name: True}
    )
    cine = read_cine(path)
    np.testing.assert_array_equal(cine.data, STACKS)
    assert (cine.grid.spacing, cine.times) == ((8, 4, 2), (0, 40, 80, 120, 160))
    np.testing.assert_array_equal(read_image(path, frame=3).data, STACKS[3])


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (GRAY.astype(np.complex64), {}, "not real numbers"),
        (RGB, {"photometric": "cielab"}, "colour space is .*CIELAB"),
        (STACKS, {"imagej": True, "metadata": {"axes": "TCYX"}}, "5 frames of 2 channels"),
    ],
)
def test_unsupported_file_is_rejected_by_name(write_tiff, data, keywords, message):
    with pytest.raises(InputError, match=message):
        read_image(write_tiff(data, **keywords), frame=0)


def test_oversized_image_is_rejected_from_its_header(write_tiff):
    with pytest.raises(InputError, match="over the limit"):
        read_image(write_tiff(None, shape=(9000, 9000), dtype=np.uint8))


@pytest.mark.parametrize(
    "keywords",
    [{}, {"compression": "zlib"}, {"ome": True}, {"imagej": True}, {"imagej": True, "truncate": True}],
)
def test_truncated_file_is_rejected_without_log_messages(write_tiff, caplog, keywords):
    path = write_tiff(PAGES, **keywords)
    content = path.read_bytes()
    for byte_count in range(0, len(content) - 20, 61):  # tifffile may end a file with padding
        path.write_bytes(content[:byte_count])
        with pytest.raises(InputError, match=r"in\.tif: it is truncated"):
            read_image(path, frame=0)
    assert not caplog.records


@pytest.mark.parametrize("unit", ["pixel", "a.u.", "inch"])
def test_imagej_unit_that_is_not_a_calibration_gives_unit_spacing(write_tiff, unit):
    path = write_tiff(GRAY, imagej=True, resolution=(72, 72), metadata={"unit": unit})
    assert read_image(path).grid.spacing == (1, 1)


@pytest.mark.parametrize(("name", "format_name"), [("in.tif", "PNG"), ("in.png", "TIFF")])
def test_raster_image_with_the_suffix_of_another_format_is_read(tmp_path, name, format_name):
    PIL.Image.fromarray(GRAY).save(tmp_path / name, format=format_name)
    np.testing.assert_array_equal(read_image(tmp_path / name).data, GRAY)
