"""Reads NRRD files with pynrrd. Any axis may hold the frames, a colour, or the layers of a segmentation.

NRRD lists its axes from the fastest in memory to the slowest, the reverse of array order.
"""

import io
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import nrrd
import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, check_cine_size
from mmreg.io.base import Reader, convert_decoding_errors
from mmreg.io.components import ComponentKind, classify_components, convert_components, count_component_frames
from mmreg.io.geometry import compute_frame_times, make_grid
from mmreg.io.units import parse_length_unit, parse_time_unit

DECODING_ERRORS = nrrd.NRRDError, ValueError, LookupError, OSError, EOFError, zlib.error
UNKNOWN_KINDS = "???", "none"
DOMAIN_KINDS = "domain", "space", "time"
BYTE_TYPES = "uchar", "unsigned char", "uint8", "uint8_t"
LPS_SIGNS_BY_SPACE = {  # As in ITK, any other space is taken as LPS.
    "right-anterior-superior": (-1, -1, 1),
    "ras": (-1, -1, 1),
    "rast": (-1, -1, 1),
    "left-anterior-superior": (1, -1, 1),
    "las": (1, -1, 1),
    "last": (1, -1, 1),
}
SEGMENTATION_SUFFIXES = ".seg.nrrd", ".seg.nhdr"
METADATA_PATTERN = re.compile(r"(?!#)(?P<key>(?:(?!: ).)*?):=(?P<value>.*)")
FILE_SEQUENCE_PATTERN = re.compile(r"(\S*%\d*d\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+\d+)?")


@dataclass(frozen=True)
class Header:
    """The header of an NRRD file.

    Attributes:
        fields: The format's own fields, as pynrrd parses them.
        metadata: The pairs `key:=value`.
        data_file_list: The lines after `data file: LIST`.
        is_segmentation: Whether the file is named as a segmentation of 3D Slicer.
    """

    fields: dict[str, Any]
    metadata: dict[str, str]
    data_file_list: list[str]
    is_segmentation: bool

    @property
    def sizes(self) -> list[int]:
        """The length of each axis."""
        return self.fields["sizes"].tolist()

    def get_axis_values(self, field: str, default: Any) -> list[Any]:
        """Return a field that has a value for each axis."""
        values = list(self.fields.get(field, [default] * len(self.sizes)))
        if len(values) != len(self.sizes):
            raise InputError(f"its field {field!r} has {len(values)} values for {len(self.sizes)} axes")
        return values

    @cached_property
    def kinds(self) -> list[str]:
        """The kind of each axis, in lower case. An axis with a unit of time is of the kind "time"."""
        kinds_and_units = zip(
            self.get_axis_values("kinds", "???"), self.get_axis_values("units", ""), strict=True
        )
        return ["time" if parse_time_unit(unit) else kind.lower() for kind, unit in kinds_and_units]

    @cached_property
    def spatial_dimension(self) -> int:
        """The largest number of a vector's components that are lengths. One of time may follow them."""
        return 2 if any(map(parse_time_unit, self.fields.get("space units", [])[:3])) else 3

    @cached_property
    def spatial_axes(self) -> list[int]:
        """The indices of the axes x, y and, in 3D, z."""
        axes = [axis for axis, kind in enumerate(self.kinds) if kind in ("domain", "space", *UNKNOWN_KINDS)]
        if "space directions" in self.fields:
            directions = self.get_axis_values("space directions", None)
            return [axis for axis in axes if np.nan_to_num(directions[axis][: self.spatial_dimension]).any()][
                :3
            ]
        spacings = self.get_axis_values("spacings", math.nan)
        axes_with_spacing = [axis for axis in axes if not math.isnan(spacings[axis])]
        return (axes_with_spacing if len(axes) > 3 and len(axes_with_spacing) > 1 else axes)[:3]

    @cached_property
    def frame_and_component_axes(self) -> tuple[int | None, int | None]:
        """The index of the axis of frames, and of the axis of a voxel's components, or None for each."""
        axes = [axis for axis, size in enumerate(self.sizes) if size > 1 and axis not in self.spatial_axes]
        axes.sort(key=lambda axis: self.kinds[axis] in DOMAIN_KINDS)
        if len(axes) > 2:
            raise InputError(f"its sizes {self.sizes} have {len(axes)} axes besides those of space")
        if len(axes) == 1 and self.kinds[axes[0]] in DOMAIN_KINDS:
            return axes[0], None
        component_axis, frame_axis, *_ = *axes, None, None
        return frame_axis, component_axis

    def get_size(self, axis: int | None) -> int:
        """Return the length of `axis`, or 1 for None."""
        return 1 if axis is None else self.sizes[axis]

    def classify_components(self) -> ComponentKind:
        """Return what the axis of components holds."""
        _, axis = self.frame_and_component_axes
        if axis is None:
            return ComponentKind.FRAMES
        if self.is_segmentation:
            return ComponentKind.LAYERS
        dtype = np.dtype(np.uint8 if self.fields["type"] in BYTE_TYPES else np.float64)
        return classify_components(self.sizes[axis], dtype, self.kinds[axis], self.metadata)

    def count_frames(self) -> int:
        """Return the number of frames."""
        frame_count, component_count = map(self.get_size, self.frame_and_component_axes)
        return count_component_frames(frame_count, component_count, self.classify_components())


@dataclass(frozen=True)
class NrrdReader(Reader):
    """Reads an NRRD file, or a detached header and its data files. With `labels`, colour is rejected."""

    path: Path
    labels: bool

    def count_frames(self) -> int:
        with open(self.path, "rb") as stream:
            return _read_header(stream, self.path.name).count_frames()

    def read_cine(self) -> Cine:
        with open(self.path, "rb") as stream:
            header = _read_header(stream, self.path.name)
            grid = _read_grid(header)
            check_cine_size(header.count_frames(), grid)
            data = _read_data(header, stream, self.path.parent)
        frame_axis, component_axis = header.frame_and_component_axes
        axes = [axis for axis in (frame_axis, *header.spatial_axes[::-1], component_axis) if axis is not None]
        data = np.moveaxis(data, axes, range(len(axes))).reshape(header.get_size(frame_axis), *grid.shape, -1)
        frames = convert_components(data, header.classify_components(), header.metadata, labels=self.labels)
        time_axis = component_axis if frame_axis is None else frame_axis
        times = None if time_axis is None else _read_times(header, time_axis, len(frames))
        return Cine(frames, grid, times=times)


def _read_header(stream: BinaryIO, file_name: str) -> Header:
    """Read up to the first empty line. pynrrd alone would drop non-ASCII text, and so read µm as m."""
    if stream.read(4) != b"NRRD":
        raise InputError("it is not an NRRD image" if stream.tell() else "it is empty")
    lines = ["NRRD" + stream.readline().decode(errors="surrogateescape")]
    metadata = {}
    data_file_list = []
    while line := stream.readline().decode(errors="surrogateescape").rstrip():
        if re.match(r"data ?file: LIST\b", lines[-1]):
            data_file_list.append(line)
        elif match := METADATA_PATTERN.fullmatch(line):
            metadata[match["key"]] = match["value"].strip()
        else:
            lines.append(line)
    with convert_decoding_errors(*DECODING_ERRORS):
        fields = nrrd.read_header(lines)
    for name in "type", "sizes", "encoding":
        if name not in fields:
            raise InputError(f"it is truncated or damaged (its header has no field {name!r})")
    for name in fields.keys() & {"type", "encoding", "endian", "space"}:
        fields[name] = fields[name].lower()
    if fields["encoding"] in ("hex", "zrl"):
        raise InputError(f"its encoding is {fields['encoding']}; save it as raw, text, gzip or bzip2")
    return Header(fields, metadata, data_file_list, file_name.lower().endswith(SEGMENTATION_SUFFIXES))


def _read_data(header: Header, stream: BinaryIO, directory: Path) -> np.ndarray:
    """Return the values with their axes in the header's order. `stream` is at the end of the header."""
    fields = dict(header.fields)
    data_file = fields.pop("data file", None) or fields.pop("datafile", None)
    if data_file is None:
        contents = [stream.read()]
    else:
        contents = [(directory / name).read_bytes() for name in _list_data_files(data_file, header)]
    with convert_decoding_errors(*DECODING_ERRORS):
        fields |= {"dimension": 1, "sizes": np.array([math.prod(header.sizes) // max(len(contents), 1)])}
        parts = [nrrd.read_data(fields, io.BytesIO(content)) for content in contents]
        return np.concatenate(parts).reshape(header.sizes[::-1]).T


def _list_data_files(data_file: str, header: Header) -> Iterator[str]:
    """Yield the names that the field `data file` stands for: a list, a numbered sequence or one name."""
    if header.data_file_list:
        yield from header.data_file_list
    elif match := FILE_SEQUENCE_PATTERN.fullmatch(data_file):
        first, last, step = map(int, match.groups()[1:])
        yield from (match[1] % number for number in range(first, last + (1 if step > 0 else -1), step))
    else:
        yield data_file


def _read_grid(header: Header) -> Grid:
    axes = header.spatial_axes
    size = [header.sizes[axis] for axis in axes]
    if "space directions" not in header.fields:
        return make_grid(size, *_read_axis_geometry(header))
    dimension = header.spatial_dimension
    steps = header.fields["space directions"][axes, :dimension].T
    origin = header.fields.get("space origin", np.zeros(len(steps)))[:dimension]
    units = header.fields.get("space units", [""] * len(steps))[:dimension]
    if not len(steps) == len(origin) == len(units):
        raise InputError("its space directions, space origin and space units differ in dimension")
    signs = LPS_SIGNS_BY_SPACE.get(header.fields.get("space", "").removesuffix("-time"), (1, 1, 1))
    scales = _parse_length_units(units) * signs[: len(steps)]
    return make_grid(size, scales[:, None] * steps, scales * origin)


def _read_axis_geometry(header: Header) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and the origin of a file without space directions, from the fields of each axis."""

    def get_spatial_values(field: str, default: Any) -> np.ndarray:
        return np.array(header.get_axis_values(field, default))[header.spatial_axes]

    spacings = np.nan_to_num(get_spatial_values("spacings", 1.0), nan=1)
    is_node_centered = get_spatial_values("centerings", "cell") == "node"
    origin = get_spatial_values("axis mins", math.nan) + np.where(is_node_centered, 0, spacings / 2)
    units = header.fields.get("space units", [])[: len(spacings)]
    scales = _parse_length_units(
        units if len(units) == len(spacings) else get_spatial_values("units", "").tolist()
    )
    return np.diag(scales * spacings), scales * np.nan_to_num(origin)


def _parse_length_units(units: list[str]) -> np.ndarray:
    """Return the length of each of `units` in millimetres. No unit means millimetres."""
    return np.array([1.0 if unit in ("", "???", "pixel") else parse_length_unit(unit) for unit in units])


def _read_times(header: Header, axis: int, frame_count: int) -> tuple[float, ...] | None:
    """Return the times along `axis`, from the last dimension of the space, or from the axis's own fields."""
    space_units = header.fields.get("space units", [])
    direction = header.get_axis_values("space directions", [])[axis]
    if len(space_units) == len(direction) > header.spatial_dimension:
        start = header.fields.get("space origin", [0])[-1]
        return compute_frame_times(frame_count, direction[-1], parse_time_unit(space_units[-1]), start)
    unit_ms = parse_time_unit(header.get_axis_values("units", "")[axis])
    start = header.get_axis_values("axis mins", 0.0)[axis]
    return compute_frame_times(frame_count, header.get_axis_values("spacings", 1.0)[axis], unit_ms, start)
