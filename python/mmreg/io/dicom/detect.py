"""Recognises DICOM files and archives without importing pydicom."""

import re
from pathlib import Path

PREAMBLE_SIZE = 128
MAGIC_BYTES = b"DICM"
SIGNATURE_SIZE = PREAMBLE_SIZE + len(MAGIC_BYTES)
# A file without a preamble starts with a tag of group 2 or 8, and then its value representation or length.
FIRST_ELEMENT_PATTERN = re.compile(rb"[\x02\x08]\0[\0\x05\x08]\0(UL|CS|[^\0]\0\0\0)")


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file, or a zip archive, which is taken for a study."""
    return is_archive(path) or has_dicom_signature(read_signature(path))


def is_archive(path: Path) -> bool:
    """Return whether `path` is named as a zip archive. The content would also match .npz and .xlsx files."""
    return path.suffix.lower() == ".zip" and path.is_file()


def read_signature(path: Path) -> bytes:
    """Return the first `SIGNATURE_SIZE` bytes of `path`, or none if it is not a regular file."""
    if not path.is_file():
        return b""
    with open(path, "rb") as stream:
        return stream.read(SIGNATURE_SIZE)


def has_dicom_signature(signature: bytes) -> bool:
    """Return whether a file's first bytes are DICOM's preamble, or a first data element."""
    return signature[PREAMBLE_SIZE:] == MAGIC_BYTES or FIRST_ELEMENT_PATTERN.match(signature) is not None
