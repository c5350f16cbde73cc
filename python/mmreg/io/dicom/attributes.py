"""Looks up the attributes of one frame of a classic or enhanced DICOM file, and converts parser errors."""

import lzma
import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pydicom
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.multival import MultiValue

from mmreg.core.errors import InputError

# pydicom parses lazily, so a malformed file can raise any of these when an attribute is accessed.
PARSE_ERRORS = (
    InvalidDicomError,
    BytesLengthException,
    lzma.LZMAError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
    AttributeError,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)
FIRST_PRIVATE_BLOCK = 0x1000
NON_ASCII_PATTERN = re.compile(rb"[\x1b\x80-\xff]")  # such a value depends on the file's character set


class PrivateTag(NamedTuple):
    """Identifies a vendor's element, whose tag depends on the block that its creator has reserved."""

    group: int
    element_offset: int
    creator: str


class FrameAttributes:
    """The attributes of one frame: its own functional groups, then the shared ones, then the file's."""

    def __init__(self, dataset: pydicom.Dataset, frame_index: int) -> None:
        per_frame_items = dataset.get("PerFrameFunctionalGroupsSequence") or []
        shared_items = dataset.get("SharedFunctionalGroupsSequence") or []
        functional_groups = [
            element.value[0]
            for item in (*per_frame_items[frame_index : frame_index + 1], *shared_items)
            for element in item
            if not element.tag.is_private and element.VR == "SQ" and element.value
        ]
        self.dataset = dataset
        # Most lookups fail, and a set of integers answers those many times faster than a data set.
        self.scopes = [(scope, set(map(int, scope.keys()))) for scope in (*functional_groups, dataset)]

    def get_value(self, *keywords: str, default: Any = None) -> Any:
        """Return the first non-empty value of any of `keywords`, or `default`."""
        for scope, tags in self.scopes:
            for keyword in keywords:
                if (tag := keyword_dict[keyword]) in tags:
                    value = _get_value(scope, tag)
                    if value is not None and value != "":
                        return value
        return default

    def get_number(self, *keywords: str) -> float:
        """Return the value of an optional attribute, or 0 unless it is one number."""
        value = self.get_value(*keywords)
        return float(value) if isinstance(value, int | float) else 0.0

    def get_codes(self, *keywords: str) -> list[str]:
        """Return the values of a multi-valued text attribute, in upper case."""
        value = self.get_value(*keywords, default=[])
        return [str(code).upper() for code in (value if isinstance(value, list | MultiValue) else [value])]

    def get_private(self, tag: PrivateTag) -> Any:
        """Return the value of a private element, or None. It is bytes if its representation is unknown."""
        _, tags = self.scopes[-1]
        creator_tags = sorted(tags.intersection(range(tag.group << 16 | 0x10, tag.group << 16 | 0x100)))
        blocks = [
            (creator_tag & 0xFF) << 8
            for creator_tag in creator_tags
            if str(self.dataset[creator_tag].value).upper() == tag.creator.upper()
        ]
        # Some anonymisers remove the creators and keep the elements.
        for block in blocks if creator_tags else [FIRST_PRIVATE_BLOCK]:
            if (element_tag := tag.group << 16 | block | tag.element_offset) in tags:
                return self.dataset[element_tag].value
        return None


def _get_value(dataset: pydicom.Dataset, tag: int) -> Any:
    element = dataset.get_item(tag)
    if isinstance(element, RawDataElement) and not NON_ASCII_PATTERN.search(element.value or b""):
        return _convert_ascii_element(element._replace(value_tell=0))
    return dataset[tag].value


@lru_cache(maxsize=1024)
def _convert_ascii_element(element: RawDataElement) -> Any:
    """Return the value of `element`. Conversion is slow, and most values repeat from file to file."""
    return convert_raw_data_element(element).value


@contextmanager
def convert_parse_errors(path: Path) -> Iterator[None]:
    """Raise the `PARSE_ERRORS` of this block as an `InputError` that names `path`."""
    with warnings.catch_warnings():
        # pydicom's warnings about non-conformant values quote them, and they may identify the patient.
        warnings.filterwarnings("ignore", module="pydicom")
        try:
            yield
        except PARSE_ERRORS as error:
            if isinstance(error, OSError) and error.errno:  # from the operating system, not from the parser
                raise
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path.name} is truncated or damaged ({cause})") from error
