"""Lists and opens the files of a study, in a directory or in a zip archive, which is never extracted."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from mmreg.core.errors import InputError
from mmreg.io.dicom.detect import SIGNATURE_SIZE, is_archive, read_signature

MAX_ARCHIVE_BYTES = 2**33  # uncompressed
MAX_MEMBER_BYTES = 2**30  # uncompressed; a member is read into memory
MAX_MEMBER_COUNT = 200_000
MAX_COMPRESSION_RATIO = 100  # MR images compress by a factor of 2 to 5
MIN_RATIO_CHECK_BYTES = 2**26  # a smaller archive may have any compression ratio
SUPPORTED_COMPRESSIONS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA
ENCRYPTED_FLAG = 0x1


class Source(Protocol):
    """The files of one study."""

    def list_files(self) -> list[Path]:
        """Return the paths of all files, sorted."""

    def read_signature(self, path: Path) -> bytes:
        """Return the first `SIGNATURE_SIZE` bytes of one file."""

    def open_file(self, path: Path) -> BinaryIO:
        """Return a seekable stream of one file."""


class DirectorySource:
    """One file, or the files at any depth under a directory or beside a DICOMDIR."""

    def __init__(self, path: Path) -> None:
        path.stat()  # raises FileNotFoundError
        self.root = path.parent if path.name.upper() == "DICOMDIR" else path

    def list_files(self) -> list[Path]:
        return list(_walk_files(self.root, set()))

    def read_signature(self, path: Path) -> bytes:
        return read_signature(path)

    def open_file(self, path: Path) -> BinaryIO:
        return open(path, "rb")


class ArchiveSource:
    """The members of a zip archive. Their paths are only keys, and never reach the file system."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        members = [member for member in archive.infolist() if not member.is_dir()]
        _validate_members(members)
        self.archive = archive
        # The index keeps members of the same name distinct.
        self.members = {Path(f"{index}/{member.filename}"): member for index, member in enumerate(members)}

    def list_files(self) -> list[Path]:
        return sorted(self.members, key=lambda path: self.members[path].filename)

    def read_signature(self, path: Path) -> bytes:
        return self._read_member(path, SIGNATURE_SIZE)

    def open_file(self, path: Path) -> BinaryIO:
        # The parser seeks backwards, for which a compressed stream would restart.
        return io.BytesIO(self._read_member(path, self.members[path].file_size))

    def _read_member(self, path: Path, byte_count: int) -> bytes:
        with self.archive.open(self.members[path]) as stream:
            return stream.read(byte_count)


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Open a DICOM file, a directory, a DICOMDIR or a zip archive.

    Raises:
        InputError: The archive is damaged, encrypted or over a size limit.
    """
    if not is_archive(path):
        yield DirectorySource(path)
        return
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"the zip archive is truncated or damaged ({error})") from error
    with archive:
        yield ArchiveSource(archive)


def _walk_files(path: Path, visited_directories: set[Path]) -> Iterator[Path]:
    """Yield the files at or under `path` in sorted order, following symbolic links but not their cycles."""
    if not path.is_dir():
        yield path
    elif (resolved_path := path.resolve()) not in visited_directories:
        visited_directories.add(resolved_path)
        for entry in sorted(path.iterdir()):
            yield from _walk_files(entry, visited_directories)


def _validate_members(members: list[zipfile.ZipInfo]) -> None:
    """Raise `InputError` if the archive's directory shows that `members` cannot or should not be read."""
    sizes = [member.file_size for member in members]
    compressed_size = sum(member.compress_size for member in members)
    size_limit = min(MAX_ARCHIVE_BYTES, max(MIN_RATIO_CHECK_BYTES, MAX_COMPRESSION_RATIO * compressed_size))
    for quantity, value, limit in (
        ("number of files", len(members), MAX_MEMBER_COUNT),
        ("uncompressed size in bytes", sum(sizes), size_limit),
        ("largest file's size in bytes", max(sizes, default=0), MAX_MEMBER_BYTES),
    ):
        if value > limit:
            raise InputError(
                f"the zip archive's {quantity}, {value:,}, is over the limit of {limit:,}; extract it first"
            )
    for member in members:
        if member.header_offset < 0:
            raise InputError("the zip archive is truncated or damaged (a file starts before the archive)")
        if member.flag_bits & ENCRYPTED_FLAG:
            raise InputError("the zip archive is encrypted; extract it first")
        if member.compress_type not in SUPPORTED_COMPRESSIONS:
            raise InputError(
                f"the zip archive has the unsupported compression method {member.compress_type}; "
                "extract it first"
            )
