"""The interface that the reader of each image format implements, and the error for a damaged file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, Image


@dataclass(frozen=True)
class DeferredCine:
    """A cine of one slice, whose pixels are decoded only if its geometry is of use.

    Attributes:
        name: What notes call it, such as "series 14". It contains no path.
        grid: Its position, with the shape `(1, rows, columns)`.
        read_cine: Decodes it. The message of its `InputError` may name a file.
    """

    name: str
    grid: Grid
    read_cine: Callable[[], Cine]


class Reader(ABC):
    """Reads one file or DICOM directory. The path and any option of its format go to the constructor.

    Methods raise `InputError` for invalid content. The message omits the path, which the caller prefixes.
    """

    @abstractmethod
    def count_frames(self) -> int:
        """Return the number of frames, from the headers alone."""

    @abstractmethod
    def read_cine(self) -> Cine:
        """Read all frames."""

    def read_frames(self, indices: Sequence[int]) -> list[Image]:
        """Read the frames at these valid `indices`. Override this if a frame can be read alone."""
        cine = self.read_cine()
        return [Image(cine.data[index].copy(), cine.grid) for index in indices]


@contextmanager
def convert_decoding_errors(*error_types: type[Exception]) -> Iterator[None]:
    """Raise the `error_types` of this block, which report damaged content, as `InputError`."""
    try:
        yield
    except (InputError, MemoryError, ImportError, Warning):
        raise
    except error_types as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"it is truncated or damaged ({cause})") from error
