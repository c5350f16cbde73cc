"""Opens a TIFF file, and rejects a truncated one, which tifffile would shorten or fill with zeros."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import tifffile

from mmreg.core.errors import InputError
from mmreg.io.base import convert_decoding_errors

_tifffile_messages: ContextVar[list[str]] = ContextVar("tifffile_messages")


def _record_tifffile_message(record: logging.LogRecord) -> bool:
    """Collect what tifffile logs inside `open_file`, instead of printing it."""
    messages = _tifffile_messages.get(None)
    if messages is not None:
        messages.append(record.getMessage())
    return messages is None


tifffile.logger().addFilter(_record_tifffile_message)


@contextmanager
def open_file(path: Path) -> Iterator[tifffile.TiffFile]:
    """Open and validate `path`, and raise the decoding errors in this block as `InputError`."""
    messages: list[str] = []
    token = _tifffile_messages.set(messages)
    try:
        # Each codec has its own type of error, and a damaged tag can raise any.
        with open(path, "rb") as stream, convert_decoding_errors(Exception):
            try:
                with tifffile.TiffFile(stream) as file:
                    _check_complete(file, messages)
                    yield file
            except NotImplementedError as error:
                raise InputError(f"it is of a type that tifffile does not read ({error})") from error
    finally:
        _tifffile_messages.reset(token)


def _check_complete(file: tifffile.TiffFile, messages: list[str]) -> None:
    """Raise `InputError` if pages, tag values or pixels are missing. tifffile only logs `messages`."""
    handle = file.filehandle
    segment_ends = [
        offset + byte_count
        for page in file.pages
        for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True)
    ]
    if not segment_ends or max(segment_ends) > handle.size:
        raise InputError("it is truncated: it ends before its last pixel")
    handle.seek(file.pages.next_page_offset or 0)
    (next_page_offset,) = struct.unpack(file.tiff.offsetformat, handle.read(file.tiff.offsetsize))
    if next_page_offset or any("invalid value offset" in message for message in messages):
        raise InputError(f"it is truncated or damaged after page {len(file.pages)}")
    # ImageJ may describe only the first page, and append the pixels of the others.
    has_appended_pixels = file.pages.first.offset < max(segment_ends) < handle.size and len(file.pages) == 1
    if file.is_imagej and has_appended_pixels and file.series[0].kind != "imagej":
        raise InputError("it is truncated: it has fewer images than its description states")
