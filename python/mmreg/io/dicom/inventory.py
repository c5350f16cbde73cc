"""Accounts for every file of a study: it has planes, it is unreadable, or it is not an image to read."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import pydicom

from mmreg.core.errors import InputError
from mmreg.io.dicom.attributes import convert_parse_errors
from mmreg.io.dicom.detect import has_dicom_signature
from mmreg.io.dicom.headers import Plane, parse_planes
from mmreg.io.dicom.sources import Source, open_source

DICOM_SUFFIXES = ".dcm", ".ima", ".dicom"
NUMBERED_NAME_PATTERN = re.compile(r"[^.]*\d[^.]*|.+\.\d+")  # such as IM_0001, or a UID

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inventory:
    """The content of a study.

    Attributes:
        planes: At least one plane. Copies of a file count once.
        file_errors: An error for each unreadable file. It names the file, so it must not reach an output.
    """

    planes: list[Plane]
    file_errors: list[InputError]


def read_inventory(path: Path) -> Inventory:
    """Parse the headers of all files of a study, as `open_source` accepts it.

    Raises:
        InputError: There is no plane.
    """
    planes_by_identity = {}
    file_errors = []
    with open_source(path) as source:
        for file in source.list_files():
            try:
                file_planes = _read_planes(source, file)
            except InputError as error:
                file_errors.append(error)
                continue
            for plane in file_planes:
                # The UID is not unique: a file's frames have the same one, and an anonymiser may repeat it.
                identity = plane.instance_uid, plane.series_number, plane.series_uid, plane.frame_key
                planes_by_identity[*identity, plane.is_magnitude, *plane.origin] = plane
    logger.debug("parsed %d DICOM images; %d files are unreadable", len(planes_by_identity), len(file_errors))
    if planes_by_identity:
        return Inventory(_prefer_magnitude(list(planes_by_identity.values())), file_errors)
    if file_errors:
        raise file_errors[0]
    raise InputError("it contains no DICOM magnitude image with a position and a pixel size")


def _read_planes(source: Source, path: Path) -> list[Plane]:
    """Return the planes of one file, without decoding its pixels."""
    with convert_parse_errors(path):
        signature = source.read_signature(path)
        if has_dicom_signature(signature):
            with source.open_file(path) as stream:
                return parse_planes(path, pydicom.dcmread(stream, stop_before_pixels=True, force=True))
        if _is_failed_copy(path, signature):
            raise InputError("it has no DICOM header")
        return []


def _is_failed_copy(path: Path, signature: bytes) -> bool:
    """Return whether a file without a DICOM signature should have one, judging by its name and content."""
    if path.name.startswith("."):  # macOS writes "._NAME" beside each file
        return False
    is_blank = not any(signature)
    is_numbered = NUMBERED_NAME_PATTERN.fullmatch(path.name) is not None
    return path.suffix.lower() in DICOM_SUFFIXES or (is_blank and is_numbered)


def _prefer_magnitude(planes: list[Plane]) -> list[Plane]:
    """Remove the phase-sensitive planes of each series that also has magnitude planes."""
    magnitude_series = {(plane.study_key, plane.series_number) for plane in planes if plane.is_magnitude}
    return [
        plane
        for plane in planes
        if plane.is_magnitude or (plane.study_key, plane.series_number) not in magnitude_series
    ]
