"""Reads PNG and JPEG files with imageio, as greyscale images with no world position."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np
import PIL.Image

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, Image, check_cine_size
from mmreg.io.base import Reader, convert_decoding_errors
from mmreg.io.components import convert_to_grayscale

DECODING_ERRORS = OSError, EOFError, SyntaxError, IndexError
PNG_BIT_DEPTH_OFFSET = 24  # in the chunk IHDR, which comes first


@dataclass(frozen=True)
class RasterReader(Reader):
    """Reads a PNG or JPEG file. With `labels`, a palette gives its indices, and colour is rejected."""

    path: Path
    labels: bool

    def count_frames(self) -> int:
        if self.path.suffix.lower() != ".png":
            return 1  # a camera's JPEG may also hold previews
        with _open_file(self.path) as file:
            return file.properties(index=...).n_images

    def read_cine(self) -> Cine:
        first = self._read_frame(0)
        frame_count = self.count_frames()
        check_cine_size(frame_count, first.grid)
        images = first, *self.read_frames(range(1, frame_count))
        return Cine(np.stack([image.data for image in images]), first.grid)

    def read_frames(self, indices: Sequence[int]) -> list[Image]:
        return [self._read_frame(index) for index in indices]

    def _read_frame(self, index: int) -> Image:
        with _open_file(self.path) as file:
            grid = Grid(file.properties(index=index).shape[:2], (1.0, 1.0))  # checks the size before decoding
            mode = file.metadata(index=index)["mode"]
            if mode == "P":
                data = file.read(index=index, mode="P" if self.labels else "RGBA")
            elif mode in ("RGB", "RGBA") and _is_16_bit_png(self.path):
                if self.count_frames() > 1:
                    raise InputError("it is an animation in 16-bit colour; save its frames as TIFF")
                data = _decode_color_png(self.path)
            else:
                data = file.read(index=index, mode="RGB" if mode == "CMYK" else None)
        if data.ndim == 3:
            has_color = data.shape[-1] > 2  # or else grey and alpha
            data = convert_to_grayscale(data, labels=self.labels) if has_color else data[..., 0]
        return Image(data.astype(np.uint8 if data.dtype == bool else data.dtype.newbyteorder("=")), grid)


def _is_16_bit_png(path: Path) -> bool:
    with open(path, "rb") as stream:
        header = stream.read(PNG_BIT_DEPTH_OFFSET + 1)
    return header.startswith(b"\x89PNG") and header[PNG_BIT_DEPTH_OFFSET] == 16


def _decode_color_png(path: Path) -> np.ndarray:
    """Decode with libpng, since Pillow keeps only the upper 8 bits of a 16-bit colour."""
    import imagecodecs

    with convert_decoding_errors(imagecodecs.PngError):
        return imagecodecs.png_decode(path.read_bytes())


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    """Open `path` with imageio's Pillow plugin, and raise its errors in this block as `InputError`."""
    with open(path, "rb") as stream, warnings.catch_warnings(), convert_decoding_errors(*DECODING_ERRORS):
        # Pillow warns about metadata, which is unused, and about sizes that `Grid` rejects.
        warnings.filterwarnings("ignore", module="PIL")
        try:
            # imageio neither restricts the format nor checks a PNG's chunks.
            PIL.Image.open(stream, formats=["PNG", "JPEG"]).verify()
            stream.seek(0)
            with iio.imopen(stream, "r", plugin="pillow") as file:
                yield file
        except PIL.UnidentifiedImageError as error:
            raise InputError("it is not a PNG or JPEG image of a type that Pillow reads") from error
        except PIL.Image.DecompressionBombError as error:
            raise InputError("its size is over the limit") from error
