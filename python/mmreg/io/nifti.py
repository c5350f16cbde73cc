"""Reads and writes NIfTI images and displacement fields, with the geometry that ITK and ANTs give them.

NIfTI orders its axes as (x, y, z, t), the reverse of array order.
"""

import gzip
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip  # compresses fields ten times as fast as zlib, to the same size
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError
from numpy.lib.recfunctions import structured_to_unstructured

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, Image, check_cine_size
from mmreg.io.base import Reader, convert_decoding_errors
from mmreg.io.components import ComponentKind, classify_components, convert_components, count_component_frames
from mmreg.io.frame_stream import FrameStream, SeriesHeader
from mmreg.io.geometry import RAS_LPS_SIGNS, compute_frame_times
from mmreg.io.nifti_geometry import SCANNER_FORM_CODE, read_grid

DECODING_ERRORS = OSError, EOFError, zlib.error, HeaderDataError, WrapStructError
GZIP_MAGIC = b"\x1f\x8b"
TIME_UNIT_MASK = 0b111000
MILLISECONDS_BY_UNIT_CODE = {8: 1000.0, 16: 1.0, 24: 0.001}
# What the fifth axis holds, in NRRD's terms. With any other intent_code it is a list of frames.
COMPONENT_KINDS_BY_INTENT = {
    1004: "matrix",
    1005: "symmetric-matrix",
    1006: "displacement",
    1007: "vector",
    1010: "quaternion",
    2003: "RGB-color",
    2004: "RGBA-color",
}


@dataclass(frozen=True)
class NiftiReader(Reader):
    """Reads a NIfTI-1 or NIfTI-2 file. With `labels`, colour is rejected."""

    path: Path
    labels: bool

    def count_frames(self) -> int:
        with _open_file(self.path, verify_checksum=False) as file:
            return _count_frames(file)

    def read_cine(self) -> Cine:
        with _open_file(self.path) as file:
            return _read_cine(file, str(self.path), labels=self.labels)

    def read_frames(self, indices: Sequence[int]) -> list[Image]:
        with _open_file(self.path) as file:
            if math.prod(file.shape[4:]) == 1:
                grid = read_grid(file.header, str(self.path))
                return [Image(_read_voxels(file, grid, i, labels=self.labels)[0], grid) for i in indices]
        return super().read_frames(indices)


def stream_nifti(path: Path) -> FrameStream:
    """Return the frames of `path`, each read when it is needed. Those on its fifth axis are read at once."""
    with _open_file(path, verify_checksum=False) as file:
        if math.prod(file.shape[4:]) > 1:
            return FrameStream.from_cine(NiftiReader(path, labels=False).read_cine())
        frame_count = _count_frames(file)
        grid = read_grid(file.header, str(path))
        times = _read_times(file.header, frame_count)

    def read_frames() -> Iterator[np.ndarray]:
        with _open_file(path) as file:
            for index in range(frame_count):
                yield _read_voxels(file, grid, index, labels=False)[0]

    return FrameStream(SeriesHeader(grid=grid, frame_count=frame_count, times=times), read_frames())


def convert_nibabel_image(image: Any, *, labels: bool) -> Cine:
    """Return the frames of an image of nibabel, with the geometry that saving it as NIfTI would give."""
    # The constructor copies the header, and updates the copy if `affine` has been changed.
    if isinstance(image.header, nibabel.Nifti1Header):
        image = type(image)(image.dataobj, image.affine, image.header)
    else:
        image = nibabel.Nifti2Image(image.dataobj, image.affine, dtype=np.float32)
    with convert_decoding_errors(*DECODING_ERRORS):
        return _read_cine(image, "a nibabel image", labels=labels)


def write_voxels(path: Path, data: np.ndarray, grid: Grid, times: Sequence[float] | None = None) -> None:
    """Write an image, `grid.shape`, or a cine, `(frames, z, y, x)`, with `times` in milliseconds, exactly."""
    if data.dtype.kind == "b":
        data = data.astype(np.uint8)
    elif data.dtype == np.float16:
        data = data.astype(np.float32)
    elif data.dtype == np.int64 and np.array_equal(data, data.astype(np.int32)):
        data = data.astype(np.int32)  # few programs read 64-bit integers
    _write_file(path, data.T, grid, intent="none", times=times)


def write_frames(path: Path, series: SeriesHeader, frames: Iterable[np.ndarray]) -> None:
    """Write the file of `write_cine` in float32, with only one frame in memory."""
    grid = series.grid
    shape = *grid.shape[:-3:-1], math.prod(grid.shape[:-2]), series.frame_count
    with _create_file(path) as stream:
        _make_header(shape, np.dtype(np.float32), grid, series.times).write_to(stream)
        for frame in frames:
            stream.write(frame.astype(np.float32).tobytes())


def write_field(path: Path, displacement: np.ndarray, grid: Grid) -> None:
    """Write `displacement`, `(D, *grid.shape)` in voxels, as ITK's vectors in LPS millimetres."""
    steps, _ = grid.get_itk_axes()
    vectors = np.tensordot(steps, displacement, 1).astype(np.float32).T
    vectors = vectors.reshape(*vectors.shape[:2], -1, 1, len(steps))
    _write_file(path, np.broadcast_to(vectors, _get_field_shape(grid)), grid, intent="vector")


def read_field(path: Path, grid: Grid) -> np.ndarray:
    """Return the displacement that `write_field` wrote, `(D, *grid.shape)` in voxels."""
    steps, _ = grid.get_itk_axes()
    slice_count = math.prod(grid.shape[:-2])
    with _open_file(path) as file:
        if file.shape != _get_field_shape(grid):
            raise InputError(f"its shape {file.shape} is not that of a field on a grid of {grid.shape}")
        vectors = file.dataobj[:, :, :slice_count].T.reshape(-1, *grid.shape)
        return np.tensordot(np.linalg.pinv(steps), vectors, 1).astype(np.float32)


def _get_field_shape(grid: Grid) -> tuple[int, ...]:
    """Return the shape of a displacement field's file, `(x, y, z, 1, components)`."""
    steps, _ = grid.get_itk_axes()
    component_count = len(steps)
    slice_count = math.prod(grid.shape[:-2])
    if component_count == 3:
        slice_count = max(slice_count, 2)  # a single slice is stored twice, or ITK would read a 2D field
    return grid.shape[-1], grid.shape[-2], slice_count, 1, component_count


@contextmanager
def _open_file(path: Path, *, verify_checksum: bool = True) -> Iterator[Any]:
    """Yield `path` as a lazy nibabel image, and raise the decoding errors in this block as `InputError`."""
    is_compressed = path.suffix.lower() == ".gz"
    with open(path, "rb") as stream:
        magic = stream.read(len(GZIP_MAGIC))
    if len(magic) == len(GZIP_MAGIC) and is_compressed != (magic == GZIP_MAGIC):
        cause = "not compressed" if is_compressed else "compressed"
        raise InputError(
            f"it is not a NIfTI image of the type that its suffix states: it is {cause} with gzip"
        )
    open_stream: Any = gzip.open if is_compressed else open
    with open_stream(path, "rb") as stream, convert_decoding_errors(*DECODING_ERRORS):
        image_type = _detect_image_type(stream.read(nibabel.Nifti2Header.sizeof_hdr))
        stream.seek(0)
        file = image_type.from_stream(stream)
        yield file
        if not verify_checksum:
            return
        file_size = stream.seek(0, os.SEEK_END)  # gzip verifies its checksum only at the end of the file
        if file_size < file.dataobj.offset + math.prod(file.shape) * file.dataobj.dtype.itemsize:
            raise InputError("it is truncated: it ends before its last voxel")


def _detect_image_type(header_bytes: bytes) -> Any:
    """Return nibabel's class for the NIfTI version of a file that starts with `header_bytes`."""
    for image_type in nibabel.Nifti1Image, nibabel.Nifti2Image:
        if image_type.header_class.may_contain_header(header_bytes):
            return image_type
    raise InputError("it is not a NIfTI image" if header_bytes else "it is empty")


def _classify_components(file: Any) -> tuple[int, ComponentKind]:
    """Return the number of a voxel's components, and what they are."""
    dtype = file.dataobj.dtype
    count = math.prod(file.shape[4:])
    if dtype.names and count == 1:  # the data types RGB24 and RGBA32
        return len(dtype.names), ComponentKind.COLOR
    if sum(size > 1 for size in file.shape[4:]) > 1:
        raise InputError(f"its shape {file.shape} has several axes of components")
    stated_kind = COMPONENT_KINDS_BY_INTENT.get(int(file.header["intent_code"]), "list")
    return count, classify_components(count, dtype, stated_kind)


def _count_frames(file: Any) -> int:
    return count_component_frames(math.prod(file.shape[3:4]), *_classify_components(file))


def _read_cine(file: Any, name: str, *, labels: bool) -> Cine:
    grid = read_grid(file.header, name)
    frame_count = _count_frames(file)
    check_cine_size(frame_count, grid)
    return Cine(_read_voxels(file, grid, labels=labels), grid, times=_read_times(file.header, frame_count))


def _read_times(header: Any, frame_count: int) -> tuple[float, ...] | None:
    """Return the frames' times. Frames on the fifth axis may have their step in its pixdim or the fourth."""
    unit_ms = MILLISECONDS_BY_UNIT_CODE.get(int(header["xyzt_units"]) & TIME_UNIT_MASK)
    uses_fifth_axis = header["dim"][4] == 1 and header["pixdim"][5] not in (0, 1)
    step = float(header["pixdim"][5 if uses_fifth_axis else 4])
    return compute_frame_times(frame_count, step, unit_ms, float(header["toffset"]))


def _read_voxels(file: Any, grid: Grid, frame_index: int | None = None, *, labels: bool) -> np.ndarray:
    """Return all frames, or the one at `frame_index` of the fourth axis, scaled, as `(frames, *shape)`."""
    if frame_index is None or len(file.shape) < 4:
        data = file.dataobj[...]
    else:
        data = file.dataobj[:, :, :, frame_index]
    data = np.array(data.T, order="C")
    count, kind = _classify_components(file)
    if data.dtype.names and kind is ComponentKind.COLOR:
        data = structured_to_unstructured(data).reshape(-1, *grid.shape, count)
    else:
        data = np.moveaxis(data.reshape(count, -1, *grid.shape), 0, -1)
    return convert_components(data, kind, labels=labels)


def _write_file(
    path: Path, data: np.ndarray, grid: Grid, *, intent: str, times: Sequence[float] | None = None
) -> None:
    """Write `data`, which is in NIfTI's axis order, with a new header."""
    header = _make_header(data.shape, data.dtype, grid, times)
    header.set_intent(intent)
    with _create_file(path) as stream:
        nibabel.Nifti1Image(data, None, header).to_stream(stream)


def _make_header(shape: Sequence[int], dtype: np.dtype, grid: Grid, times: Sequence[float] | None) -> Any:
    """Return the header of a file whose `shape` is in NIfTI's axis order."""
    header: Any = nibabel.Nifti1Header()
    header.set_data_dtype(dtype)
    header.set_data_shape(shape)
    affine = np.vstack([RAS_LPS_SIGNS * grid.get_world_affine(), [0, 0, 0, 1]])
    header.set_sform(affine, code=SCANNER_FORM_CODE)
    header.set_qform(affine, code=SCANNER_FORM_CODE)
    header.set_xyzt_units("mm")
    if times is not None and times[-1] > times[0]:
        _write_times(header, times)
    return header


@contextmanager
def _create_file(path: Path) -> Iterator[Any]:
    """Yield a binary stream to `path`, which compresses if the suffix is .gz."""
    with open(path, "wb") as stream:
        if path.suffix.lower() == ".gz":
            # With no file name or time in the gzip header, equal data gives equal bytes.
            with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as gzip_stream:
                yield gzip_stream
        else:
            yield stream


def _write_times(header: Any, times: Sequence[float]) -> None:
    """Store the first of `times`, which are in milliseconds, and their mean interval."""
    interval_ms = (times[-1] - times[0]) / (len(times) - 1)
    unit, unit_ms = ("msec", 1) if interval_ms == 1000 else ("sec", 1000)  # a step of 1 would mean no time
    header.set_xyzt_units("mm", unit)
    header["pixdim"][4] = interval_ms / unit_ms
    header["toffset"] = times[0] / unit_ms
