"""Decodes the pixels of DICOM planes."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter

import numpy as np
import pydicom
from pydicom import uid

from mmreg.core.errors import InputError
from mmreg.io.dicom.attributes import convert_parse_errors
from mmreg.io.dicom.headers import Plane
from mmreg.io.dicom.sources import Source

HTJ2K_SYNTAXES = uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K


def read_pixels(source: Source, planes: Iterable[Plane]) -> Iterator[tuple[Plane, np.ndarray]]:
    """Yield each plane with its rescaled float32 pixels, ordered by file so that each is decoded once.

    MONOCHROME1 is inverted, so that a higher value is always brighter.

    Raises:
        InputError: A file is truncated or damaged, or no package decodes its compression.
        ImportError: No decoder is installed for a file's compression.
    """
    get_path = attrgetter("path")
    for path, file_planes in groupby(sorted(planes, key=get_path), get_path):
        with convert_parse_errors(path), source.open_file(path) as stream:
            dataset = pydicom.dcmread(stream, force=True)
            if "TransferSyntaxUID" not in dataset.file_meta:
                dataset.file_meta.TransferSyntaxUID = _infer_transfer_syntax(dataset)
            syntax = dataset.file_meta.TransferSyntaxUID
            bits_stored = dataset.get("BitsStored")
        _check_decoder(syntax, bits_stored)
        with convert_parse_errors(path):
            stored_frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
        for plane in file_planes:
            pixels = stored_frames[plane.frame_key.index_in_file].astype(np.float32)
            if dataset.PhotometricInterpretation == "MONOCHROME1":
                is_signed = bool(dataset.PixelRepresentation)
                min_plus_max = -1 if is_signed else 2**dataset.BitsStored - 1
                pixels = min_plus_max - pixels
            yield plane, pixels * plane.rescale_slope + plane.rescale_intercept


def _check_decoder(syntax: uid.UID, bits_stored: int | None) -> None:
    """Raise an error that names the compression, and the packages that decode it, unless one is installed."""
    try:
        decoder = pydicom.pixels.get_decoder(syntax)
    except NotImplementedError as error:
        raise InputError(
            f"its pixels are compressed as {syntax.name}, which pydicom cannot decode"
        ) from error
    if syntax == uid.JPEGExtended12Bit and bits_stored != 8:  # GDCM and Pillow decode only 8 bits
        name = "12-bit JPEG"
        packages = ["pylibjpeg", "pylibjpeg-libjpeg"]
        is_available = "pylibjpeg" in decoder.available_plugins
    else:
        is_htj2k = syntax in HTJ2K_SYNTAXES
        name = f"HTJ2K, or {syntax.name}," if is_htj2k else syntax.name
        packages = ["pylibjpeg", "pylibjpeg-openjpeg"] if is_htj2k else ["python-gdcm"]
        is_available = decoder.is_available
    if not is_available:
        raise ImportError(
            f"DICOM compressed as {name} needs {packages[-1]}: pip install {' '.join(packages)}"
        )


def _infer_transfer_syntax(dataset: pydicom.Dataset) -> uid.UID:
    """Return the transfer syntax of a file without meta information, as old archives contain."""
    is_implicit_vr, is_little_endian = dataset.original_encoding
    if is_implicit_vr:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
