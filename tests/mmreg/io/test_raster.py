import numpy as np
import PIL.Image
import pytest

from mmreg.core.errors import InputError
from mmreg.io.readers import read_cine, read_image

sitk = pytest.importorskip("SimpleITK")
pytest.importorskip("imageio")
pytest.importorskip("imagecodecs")
GRAY = np.random.default_rng(0).integers(0, 256, (20, 30), dtype=np.uint8)


@pytest.mark.parametrize("name", ["in.png", "IN.TIF", "in.tiff"])
@pytest.mark.parametrize("data", [GRAY, GRAY.astype(np.uint16) * 257], ids=["8 bits", "16 bits"])
def test_grayscale_values_are_preserved(tmp_path, name, data):
    sitk.WriteImage(sitk.GetImageFromArray(data), tmp_path / name, useCompression=True)
    image = read_image(tmp_path / name)
    np.testing.assert_array_equal(image.data, data, strict=True)
    assert (image.grid.spacing, image.grid.affine) == ((1, 1), None)


def test_16_bit_color_png_keeps_its_low_bytes(tmp_path):
    data = GRAY.astype(np.uint16) + 256
    sitk.WriteImage(sitk.GetImageFromArray(np.dstack([data] * 3), isVector=True), tmp_path / "in.png")
    np.testing.assert_array_equal(read_image(tmp_path / "in.png", labels=True).data, data, strict=True)


@pytest.mark.parametrize(("name", "mode"), [("in.jpg", "L"), ("IN.JPEG", "RGB"), ("in.jpg", "CMYK")])
def test_jpeg_gives_its_decoded_luma(tmp_path, name, mode):
    PIL.Image.fromarray(np.dstack([GRAY, GRAY[::-1], GRAY // 2])).convert(mode).save(tmp_path / name)
    with PIL.Image.open(tmp_path / name) as expected:
        np.testing.assert_allclose(
            read_image(tmp_path / name).data, expected.convert("RGB").convert("F"), atol=1e-3
        )


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P"])
def test_grayscale_values_stored_as_color_are_preserved(tmp_path, mode):
    PIL.Image.fromarray(GRAY).convert(mode).save(tmp_path / "in.png")
    np.testing.assert_array_equal(read_image(tmp_path / "in.png", labels=True).data, GRAY)


def test_color_is_read_as_luma_and_rejected_as_labels(tmp_path):
    raster = PIL.Image.fromarray(np.dstack([GRAY, GRAY[::-1], GRAY[:, ::-1]]))
    raster.save(tmp_path / "in.png")
    np.testing.assert_allclose(read_image(tmp_path / "in.png").data, raster.convert("F"), atol=1e-3)
    with pytest.raises(InputError, match="in colour"):
        read_image(tmp_path / "in.png", labels=True)


def test_palette_gives_brightness_for_image_and_indices_for_labels(tmp_path):
    raster = PIL.Image.fromarray(GRAY % 2)
    raster.putpalette([200, 200, 200, 50, 50, 50])
    raster.save(tmp_path / "in.png")
    np.testing.assert_array_equal(read_image(tmp_path / "in.png").data, np.where(GRAY % 2, 50, 200))
    np.testing.assert_array_equal(read_image(tmp_path / "in.png", labels=True).data, GRAY % 2)


@pytest.mark.parametrize("name", ["in.tif", "in.png"])
def test_pages_and_animation_frames_are_frames(tmp_path, name):
    first_page = PIL.Image.fromarray(GRAY)
    second_page = PIL.Image.fromarray(GRAY // 2)
    first_page.save(tmp_path / name, save_all=True, append_images=[second_page])
    np.testing.assert_array_equal(read_image(tmp_path / name, frame=1).data, GRAY // 2)
    with pytest.raises(InputError, match="2 frames"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("name", ["bad.png", "bad.jpg"])
@pytest.mark.parametrize("byte_count", [0, 10, 300])
def test_truncated_file_is_rejected_with_its_name(tmp_path, name, byte_count):
    path = tmp_path / name
    PIL.Image.fromarray(GRAY).save(path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=f"{name}: it is (truncated|not a PNG)"):
        read_image(path)


def test_read_cine_reads_the_frames_of_an_animated_png(tmp_path):
    frames = [PIL.Image.fromarray(frame) for frame in (GRAY, GRAY[::-1])]
    frames[0].save(tmp_path / "in.png", save_all=True, append_images=frames[1:])
    np.testing.assert_array_equal(read_cine(tmp_path / "in.png").data, [GRAY, GRAY[::-1]])
