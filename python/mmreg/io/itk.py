"""Reads MetaImage files with SimpleITK, and converts its images. A fourth axis is the frames."""

import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, check_cine_size
from mmreg.io.base import Reader
from mmreg.io.components import classify_components, convert_components, count_component_frames
from mmreg.io.geometry import make_itk_grid

try:
    import SimpleITK as sitk
except ImportError as error:
    raise ImportError("MetaImage files need SimpleITK: pip install SimpleITK") from error

MAX_LINE_BYTES = 2**16


@dataclass(frozen=True)
class ItkReader(Reader):
    """Reads a MetaImage file. With `labels`, colour is rejected."""

    path: Path
    labels: bool

    def count_frames(self) -> int:
        with _open_file(self.path) as file:
            return _count_frames(file)

    def read_cine(self) -> Cine:
        with _open_file(self.path) as file:
            return convert_simpleitk_image(file.Execute(), labels=self.labels)


def convert_simpleitk_image(image: sitk.Image, *, labels: bool) -> Cine:
    """Return the frames of `image`. With `labels`, colour is rejected."""
    grid = _read_grid(image)
    count = image.GetNumberOfComponentsPerPixel()
    view = sitk.GetArrayViewFromImage(image)
    metadata = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    kind = classify_components(count, view.dtype, metadata.get("NRRD_kinds[pixel]", "vector"), metadata)
    check_cine_size(count_component_frames(math.prod(image.GetSize()[3:]), count, kind), grid)
    data = np.array(view).reshape(math.prod(image.GetSize()[3:]), *grid.shape, -1)
    return Cine(convert_components(data, kind, metadata, labels=labels), grid)


@contextmanager
def _open_file(path: Path) -> Iterator[sitk.ImageFileReader]:
    """Read the header of `path`, and raise SimpleITK's errors in this block as `InputError`."""
    header, header_size = _read_header(path)
    file = sitk.ImageFileReader()
    file.SetFileName(str(path))
    try:
        file.ReadImageInformation()
        check_cine_size(_count_frames(file), _read_grid(file))
        _check_data_complete(path, header, header_size, file)
        yield file
    except (RuntimeError, zlib.error) as error:
        raise InputError("it is truncated or damaged") from error  # ITK's message quotes an unrelated errno


def _read_header(path: Path) -> tuple[dict[str, str], int]:
    """Return the fields of a MetaImage header, and its size in bytes."""
    header = {}
    with open(path, "rb") as stream:
        while "ElementDataFile" not in header:
            if not (line := stream.readline(MAX_LINE_BYTES)):
                raise InputError("it is truncated, or is not a MetaImage: it has no field ElementDataFile")
            key, _, value = os.fsdecode(line).partition("=")
            header[key.strip()] = value.strip()
        return header, stream.tell()


def _check_data_complete(
    path: Path, header: dict[str, str], header_size: int, file: sitk.ImageFileReader
) -> None:
    """Raise `InputError` for missing data. ITK prints several lines, or returns uninitialised voxels."""
    name = header["ElementDataFile"]
    if name.startswith("LIST") or "%" in name:
        return  # a file for each slice
    is_local = name.upper() == "LOCAL"
    data_size = path.stat().st_size - header_size if is_local else (path.parent / name).stat().st_size
    if not header.get("CompressedData", "").lower().startswith(("t", "1")):
        value_count = math.prod(file.GetSize()) * file.GetNumberOfComponents()
        is_binary = not header.get("BinaryData", "").lower().startswith(("f", "0"))
        is_complete = not is_binary or data_size >= value_count * _get_dtype(file).itemsize
    elif "CompressedDataSize" in header:
        is_complete = data_size >= int(header["CompressedDataSize"])
    elif is_local:
        raise InputError("it is compressed, but has no field CompressedDataSize, which ITK needs")
    else:
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # a zlib or gzip header
        decompressor.decompress((path.parent / name).read_bytes())
        is_complete = decompressor.eof
    if not is_complete:
        raise InputError("it is truncated: its data ends before the last voxel")


def _count_frames(file: sitk.ImageFileReader) -> int:
    count = file.GetNumberOfComponents()
    kind = classify_components(count, _get_dtype(file))
    return count_component_frames(math.prod(file.GetSize()[3:]), count, kind)


def _get_dtype(file: sitk.ImageFileReader) -> np.dtype:
    return sitk.GetArrayFromImage(sitk.Image([1, 1], file.GetPixelID())).dtype


def _read_grid(image: sitk.Image | sitk.ImageFileReader) -> Grid:
    return make_itk_grid(image.GetSize(), image.GetSpacing(), image.GetDirection(), image.GetOrigin())
