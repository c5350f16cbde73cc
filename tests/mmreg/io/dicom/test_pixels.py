import numpy as np
import pytest

import mmreg

pydicom = pytest.importorskip("pydicom")


def test_rescale_and_monochrome1_are_applied(scanner, voxels):
    datasets = scanner.make_series(
        4095 - voxels, PhotometricInterpretation="MONOCHROME1", RescaleSlope=0.5, RescaleIntercept=-3
    )
    assert np.array_equal(mmreg.read_cine(scanner.save(datasets)).data, voxels / 2 - 3)


@pytest.mark.parametrize(
    "encoding", ["implicit", "bigendian", "expb", "padded", "RLE", "jp2klossless", "jpeg_ls_lossless"]
)
def test_encodings_give_same_pixels(get_pydicom_sample, encoding):
    if encoding.startswith("jpeg"):
        pytest.importorskip("gdcm")
    image = mmreg.read_image(get_pydicom_sample(f"MR_small_{encoding}.dcm"))
    assert np.array_equal(image.data[0], pydicom.dcmread(get_pydicom_sample("MR_small.dcm")).pixel_array)


def test_missing_decoder_error_names_package(get_pydicom_sample, monkeypatch):
    monkeypatch.setattr(pydicom.pixels.get_decoder(pydicom.uid.JPEGLSLossless), "_available", {})
    with pytest.raises(ImportError, match=r"JPEG-LS .* needs python-gdcm: pip install python-gdcm"):
        mmreg.read_image(get_pydicom_sample("MR_small_jpeg_ls_lossless.dcm"))


def test_truncated_pixel_data_is_rejected_with_file_name(get_pydicom_sample):
    with pytest.raises(mmreg.InputError, match=r"MR_truncated\.dcm is truncated or damaged"):
        mmreg.read_image(get_pydicom_sample("MR_truncated.dcm"))


@pytest.mark.parametrize(
    ("syntax", "error_type", "message"),
    [
        (pydicom.uid.HTJ2KLossless, ImportError, "HTJ2K.* pip install pylibjpeg pylibjpeg-openjpeg"),
        (pydicom.uid.JPEGExtended12Bit, ImportError, "12-bit JPEG.* pip install pylibjpeg pylibjpeg-libjpeg"),
        (pydicom.uid.MPEG2MPML, mmreg.InputError, "compressed as MPEG2"),
    ],
)
def test_unsupported_compression_is_named(scanner, voxels, monkeypatch, syntax, error_type, message):
    if error_type is ImportError:
        monkeypatch.delitem(pydicom.pixels.get_decoder(syntax)._available, "pylibjpeg", raising=False)
    (dataset,) = scanner.make_series(voxels[:1, :1])
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = pydicom.encaps.encapsulate([dataset.PixelData])
    with pytest.raises(error_type, match=message):
        mmreg.read_image(scanner.save([dataset]))
