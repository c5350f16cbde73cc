"""Reads the spacing and the frame interval from the metadata of ImageJ and OME-TIFF."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import tifffile

from mmreg.io.units import MILLIMETERS_BY_UNIT, find_length_unit, parse_length_unit


@dataclass(frozen=True)
class Calibration:
    """The sampling that ImageJ or OME-TIFF metadata states.

    Attributes:
        spacing: (z, y, x) in millimetres, or None if it is not stated.
        frame_interval: The time between frames.
        time_unit: The unit of `frame_interval`.
    """

    spacing: tuple[float, ...] | None = None
    frame_interval: float = 1.0
    time_unit: str = ""


def read_calibration(file: tifffile.TiffFile) -> Calibration:
    """Return the calibration. A plain TIFF's resolution is that of a printer, and so is ignored."""
    if file.ome_metadata:
        return _read_ome_calibration(file.ome_metadata)
    metadata = file.imagej_metadata or {}
    # ImageJ escapes non-ASCII characters, as in \u00B5m.
    units = [
        re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), str(unit))
        for unit in (metadata.get(key, metadata.get("unit", "")) for key in ("zunit", "yunit", "unit"))
    ]
    x_resolution, y_resolution = file.pages.first.resolution
    lengths = abs(float(metadata.get("spacing", 1))) or 1, 1 / (y_resolution or 1), 1 / (x_resolution or 1)
    return Calibration(
        _convert_spacing(lengths, units), float(metadata.get("finterval", 1)), metadata.get("tunit", "sec")
    )


def _read_ome_calibration(xml: str) -> Calibration:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    attributes = {} if pixels is None else pixels.attrib
    lengths = [float(attributes.get(f"PhysicalSize{axis}", 1)) for axis in "ZYX"]
    units = [attributes.get(f"PhysicalSize{axis}Unit", "um") for axis in "ZYX"]  # the schema's default
    if "PhysicalSizeZ" not in attributes:
        units[0] = units[2]
    return Calibration(
        _convert_spacing(lengths, units) if "PhysicalSizeX" in attributes else None,
        float(attributes.get("TimeIncrement", 1)),
        attributes.get("TimeIncrementUnit", "s"),
    )


def _convert_spacing(lengths: Sequence[float], units: Sequence[str]) -> tuple[float, ...] | None:
    # ImageJ's unit is free text, such as "pixel" or "a.u.", and it saves a printer's resolution in inches.
    if find_length_unit(units[-1]) in (None, MILLIMETERS_BY_UNIT["inch"]):
        return None
    return tuple(length * parse_length_unit(unit) for length, unit in zip(lengths, units, strict=True))
