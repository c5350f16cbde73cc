"""Reads images and cines in any supported format."""

import logging
import os
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path

import numpy as np

from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.core.image import Cine, Image
from mmreg.io.base import DeferredCine, Reader
from mmreg.io.dicom.detect import is_dicom, read_signature
from mmreg.io.frame_stream import FrameStream

logger = logging.getLogger(__name__)


class FileFormat(Enum):
    """The formats that have a `Reader`. Each value is the format's file name suffixes."""

    NIFTI = ".nii", ".nii.gz"
    RASTER = ".png", ".jpg", ".jpeg"
    TIFF = ".tif", ".tiff"
    NRRD = ".nrrd", ".nhdr"
    ITK = ".mha", ".mhd"
    DICOM = ".dcm", ".ima"


FORMATS_BY_SIGNATURE = {  # by the first two bytes of PNG, JPEG and TIFF
    b"\x89P": FileFormat.RASTER,
    b"\xff\xd8": FileFormat.RASTER,
    b"II": FileFormat.TIFF,
    b"MM": FileFormat.TIFF,
}


def read_image(
    path: str | os.PathLike,
    *,
    frame: int | None = None,
    labels: bool = False,
    series: str | int | None = None,
) -> Image:
    """Read a 2D or 3D image, or one frame of a cine.

    Args:
        path: A NIfTI, NRRD, MetaImage, TIFF, PNG, JPEG or DICOM file, or a directory or zip archive that
            has DICOM files at any depth.
        frame: The index of the frame, from 0. It is required if the file has several frames.
        labels: Whether the values are labels or a mask. A palette then gives its indices instead of their
            brightness, a min-is-white TIFF is not inverted, and colour is rejected.
        series: The DICOM stack to read, as in `read_cine`.

    Returns:
        The image, with `data` as `(y, x)` or `(z, y, x)` and the header's intensity scaling applied. DICOM
            is always 3D. A TIFF, PNG or JPEG has no world position, and a spacing of 1 unless it is a
            calibrated TIFF.

    Raises:
        InputError: The format is unknown, the content is damaged or over the size limit, or `frame` or
            `series` is missing or invalid.
        OSError: The file cannot be opened.
        ImportError: The format needs SimpleITK or python-gdcm, which is not installed.
    """
    (image,) = read_frames(path, [frame], labels=labels, series=series)
    return image


def read_frames(
    path: str | os.PathLike,
    frames: Sequence[int | None],
    *,
    labels: bool = False,
    series: str | int | None = None,
) -> list[Image]:
    """Return `read_image` for each of `frames`, without parsing the file or study again for each."""
    with prefix_read_errors(path):
        reader = _create_reader(Path(path), labels=labels, series=series)
        frame_count = reader.count_frames()
        return reader.read_frames([_resolve_frame_index(frame, frame_count) for frame in frames])


def read_cine(path: str | os.PathLike, *, labels: bool = False, series: str | int | None = None) -> Cine:
    """Read all frames of a cine.

    Args:
        path: As for `read_image`.
        labels: Whether the values are labels or a mask, as in `read_image`.
        series: The DICOM stack to read: a name from `mmreg cine --list`, a series number, or numbers and
            ranges such as "11-12,15". The default is the short-axis cine.

    Returns:
        The cine, with `data` as `(frames, y, x)` or `(frames, z, y, x)`. A single image gives one frame.

    Raises:
        InputError: The format is unknown, the content is damaged or over the size limit, `series` is invalid
            or several stacks match, or the stack lacks a frame or a slice.
        OSError: The file cannot be opened.
        ImportError: The format needs SimpleITK or python-gdcm, which is not installed.

    Warns:
        UserWarning: For each of the cine's `notes`, and if a NIfTI header's sform and qform disagree.
    """
    with prefix_read_errors(path):
        return _create_reader(Path(path), labels=labels, series=series).read_cine()


def read_cine_with_views(
    path: str | os.PathLike, *, series: str | int | None, view_series: Sequence[str | int] | None
) -> tuple[Cine, list[DeferredCine]]:
    """Return `read_cine`, and further slices of the same DICOM study, whose headers are parsed only once.

    They are those of the stacks `view_series` or, for None, of every cine that may be a long-axis view.
    """
    with prefix_read_errors(path):
        if _detect_format(Path(path)) is not FileFormat.DICOM and not view_series:
            return _create_reader(Path(path), series=series).read_cine(), []
        _check_format_has_series(_detect_format(Path(path)))
        from mmreg.io.dicom.reader import DicomReader

        reader = DicomReader(Path(path), series=series)
        names = [None] if view_series is None else view_series
        views = [view for name in names for view in reader.list_views(name)]
        return reader.read_cine(), views


def read_cine_or_views(path: str | os.PathLike) -> Cine | list[DeferredCine]:
    """Return the slices of all cines of a DICOM study, or the cine in a file of another format."""
    with prefix_read_errors(path):
        if _detect_format(Path(path)) is not FileFormat.DICOM:
            return _create_reader(Path(path)).read_cine()
        from mmreg.io.dicom import inventory, reader, selection, stacks

        cines = selection.select_cines(stacks.find_stacks(inventory.read_inventory(Path(path)).planes))
        if not cines:
            raise InputError("it contains no cine")
        return reader.defer_slices(Path(path), cines)


def read_image_or_cine(
    path: str | os.PathLike, *, frame: int | None = None, labels: bool = False, series: str | None = None
) -> Image | Cine:
    """Return `frame`, or else the only frame, or else all frames."""
    if frame is not None:
        return read_image(path, frame=frame, labels=labels, series=series)
    return read_cine(path, labels=labels, series=series).unwrap_single_frame()


def count_frames(path: str | os.PathLike) -> int:
    """Return the number of frames in a file, or in the default stack of a DICOM study, from the headers."""
    with prefix_read_errors(path):
        return _create_reader(Path(path)).count_frames()


def stream_series(path: str | os.PathLike, *, series: str | int | None = None) -> FrameStream:
    """Open a T1-mapping or perfusion series. DICOM and NIfTI are decoded as the frames are consumed."""
    with prefix_read_errors(path):
        file_format = _detect_format(Path(path))
        if file_format is FileFormat.DICOM:
            from mmreg.io.dicom.dynamic_reader import stream_dicom

            stream = stream_dicom(Path(path), series)
        elif file_format is FileFormat.NIFTI and series is None:
            from mmreg.io.nifti import stream_nifti

            stream = stream_nifti(Path(path))
        else:
            stream = FrameStream.from_cine(_create_reader(Path(path), series=series).read_cine())

    def read_frames_with_prefix() -> Iterator[np.ndarray]:
        with prefix_read_errors(path):
            yield from stream.frames

    return stream._replace(frames=read_frames_with_prefix())


def list_series(path: str | os.PathLike, *, is_dynamic: bool = False) -> list[list[str]]:
    """Return a table of the stacks in a DICOM study: a header row, and then one row for each stack.

    With `is_dynamic` they are the stacks of `stream_series`, and otherwise those of `read_cine`.
    """
    with prefix_read_errors(path):
        _check_format_has_series(_detect_format(Path(path)))
        from mmreg.io.dicom import dynamic_stacks, selection, stacks
        from mmreg.io.dicom.inventory import read_inventory
        from mmreg.io.dicom.reader import tabulate_stacks

        planes = read_inventory(Path(path)).planes
        if is_dynamic:
            found = dynamic_stacks.find_dynamic_stacks(planes)
            return tabulate_stacks(found, dynamic_stacks.select_dynamic_candidates(found))
        found = stacks.find_stacks(planes)
        return tabulate_stacks(found, selection.select_candidate_stacks(found))


def _create_reader(path: Path, *, labels: bool = False, series: str | int | None = None) -> Reader:
    """Return the reader for `path`. Each is imported on first use, since its library is slow or optional."""
    file_format = _detect_format(path)
    logger.debug("opening an image with the %s reader", file_format.name)
    if series is not None:
        _check_format_has_series(file_format)
    match file_format:
        case FileFormat.NIFTI:
            from mmreg.io.nifti import NiftiReader

            return NiftiReader(path, labels=labels)
        case FileFormat.RASTER:
            from mmreg.io.raster import RasterReader

            return RasterReader(path, labels=labels)
        case FileFormat.TIFF:
            from mmreg.io.tiff.reader import TiffReader

            return TiffReader(path, labels=labels)
        case FileFormat.NRRD:
            from mmreg.io.nrrd import NrrdReader

            return NrrdReader(path, labels=labels)
        case FileFormat.ITK:
            from mmreg.io.itk import ItkReader

            return ItkReader(path, labels=labels)
        case FileFormat.DICOM:
            from mmreg.io.dicom.reader import DicomReader

            return DicomReader(path, series=series)


def _detect_format(path: Path) -> FileFormat:
    """Return the format of `path` by its suffix. Content identifies DICOM and misnamed raster images."""
    for file_format in FileFormat:
        if path.name.lower().endswith(file_format.value):
            if file_format in FORMATS_BY_SIGNATURE.values():
                return FORMATS_BY_SIGNATURE.get(read_signature(path)[:2], file_format)
            return file_format
    if path.is_dir() or is_dicom(path):
        return FileFormat.DICOM
    suffixes = ", ".join(suffix for file_format in FileFormat for suffix in file_format.value)
    message = (
        f"it must be a DICOM file, directory or zip archive, or have a name that ends in one of {suffixes}"
    )
    raise InputError(message if path.exists() else f"it does not exist; {message}")


def _check_format_has_series(file_format: FileFormat) -> None:
    if file_format is not FileFormat.DICOM:
        raise InputError("only DICOM has series to list and select")


def _resolve_frame_index(frame: int | None, frame_count: int) -> int:
    """Return `frame` as a valid index. None means the only frame."""
    if frame is None and frame_count > 1:
        raise InputError(
            f"it is a series of {frame_count} frames (4D); choose among 0 to {frame_count - 1} with "
            "register --frames A B, segment --frame N, or mmreg.read_image(path, frame=N)"
        )
    index = 0 if frame is None else frame
    if not 0 <= index < frame_count:
        raise InputError(f"it has no frame {index}, only 0 to {frame_count - 1}")
    return index
