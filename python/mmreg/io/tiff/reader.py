"""Reads TIFF files with tifffile, as greyscale images with no world position.

A plain file's pages are its frames. ImageJ and OME-TIFF also state which pages are slices, and their spacing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Cine, Image, check_cine_size
from mmreg.io.base import Reader
from mmreg.io.components import convert_to_grayscale
from mmreg.io.geometry import compute_frame_times
from mmreg.io.tiff.calibration import Calibration, read_calibration
from mmreg.io.tiff.validation import open_file
from mmreg.io.units import parse_time_unit

GRAY_PHOTOMETRICS = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE, PHOTOMETRIC.MASK
COLOR_PHOTOMETRICS = PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED
JPEG_COMPRESSIONS = tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG  # decoded from YCbCr to RGB
TRANSPOSED_ORIENTATIONS = 5, 6, 7, 8
FLIPPED_AXES_BY_ORIENTATION = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}  # of (page, y, x)


@dataclass(frozen=True)
class Block:
    """A page or a series of pages, which tifffile decodes as one array.

    Attributes:
        source: The `TiffPage` or `TiffPageSeries`.
        axes: A letter for each axis: Z, Y and X for space, S for a pixel's samples, and others for frames.
    """

    source: Any
    axes: str

    def get_size(self, axis: str) -> int:
        """Return the length of the axis with this letter, or 1 if there is none."""
        return self.source.shape[self.axes.index(axis)] if axis in self.axes else 1

    def count_frames(self) -> int:
        """Return the number of frames."""
        if self.get_size("T") > 1 and self.get_size("C") > 1:
            raise InputError(
                f"it has {self.get_size('T')} frames of {self.get_size('C')} channels each; save one channel"
            )
        return math.prod(self.source.shape) // math.prod(map(self.get_size, "ZYXS"))


@dataclass(frozen=True)
class TiffReader(Reader):
    """Reads a TIFF file. With `labels`, grey and palette values stay as stored, and colour is rejected."""

    path: Path
    labels: bool

    def count_frames(self) -> int:
        with open_file(self.path) as file:
            return sum(block.count_frames() for block in _list_blocks(file))

    def read_cine(self) -> Cine:
        with open_file(self.path) as file:
            calibration = read_calibration(file)
            blocks = _list_blocks(file)
            grid, *other_grids = {_make_grid(block, calibration) for block in blocks}
            if other_grids:
                raise InputError("its pages differ in size")
            check_cine_size(sum(block.count_frames() for block in blocks), grid)
            data = np.concatenate([self._decode_block(block, grid) for block in blocks])
        times = compute_frame_times(
            len(data), calibration.frame_interval, parse_time_unit(calibration.time_unit)
        )
        return Cine(data, grid, times=times)

    def read_frames(self, indices: Sequence[int]) -> list[Image]:
        images: dict[int, Image] = {}
        with open_file(self.path) as file:
            calibration = read_calibration(file)
            first_index = 0
            for block in _list_blocks(file):
                block_indices = range(first_index, first_index + block.count_frames())
                first_index = block_indices.stop
                if selected_indices := [index for index in indices if index in block_indices]:
                    grid = _make_grid(block, calibration)
                    check_cine_size(len(block_indices), grid)
                    frames = self._decode_block(block, grid)
                    images |= {
                        i: Image(frames[i - block_indices.start].copy(), grid) for i in selected_indices
                    }
        return [images[index] for index in indices]

    def _decode_block(self, block: Block, grid: Grid) -> np.ndarray:
        """Return the grey values of `block`, `(frames, *grid.shape)`."""
        page = block.source.keyframe
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise InputError(f"its samples are of type {page.dtype or page.sampleformat}, not real numbers")
        if page.photometric not in GRAY_PHOTOMETRICS + COLOR_PHOTOMETRICS:
            raise InputError(f"its colour space is {page.photometric!r}; save it as greyscale or RGB")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise InputError(f"its compression is {page.compression!r}, which imagecodecs does not decode")
        source_axes = [block.axes.index(axis) for axis in "ZYXS" if axis in block.axes]
        data = block.source.asarray(maxworkers=1)
        data = np.moveaxis(data, source_axes, range(-len(source_axes), 0))
        data = data.reshape(-1, *map(block.get_size, "YXS"))
        orientation = page.tags.valueof("Orientation", 1)
        data = data.swapaxes(1, 2) if orientation in TRANSPOSED_ORIENTATIONS else data
        data = np.flip(data, FLIPPED_AXES_BY_ORIENTATION.get(orientation, ()))
        data = data.astype(np.uint8 if data.dtype == bool else data.dtype.newbyteorder("="))
        is_composite = block.get_size("S") > page.samplesperpixel
        if is_composite or page.photometric in COLOR_PHOTOMETRICS:
            gray = self._convert_colors(data, page)
        else:
            gray = self._convert_gray_samples(data[..., 0], page)  # further samples are alpha
        return np.ascontiguousarray(gray).reshape(-1, *grid.shape)

    def _convert_colors(self, samples: np.ndarray, page: Any) -> np.ndarray:
        if page.photometric == PHOTOMETRIC.YCBCR and page.compression not in JPEG_COMPRESSIONS:
            return samples[..., 0]  # the luma
        if page.photometric == PHOTOMETRIC.SEPARATED:  # CMYK
            white = 1 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
            samples = (white - samples[..., :3]) * (1 - samples[..., 3:4] / np.float32(white))
        return convert_to_grayscale(samples, labels=self.labels)

    def _convert_gray_samples(self, samples: np.ndarray, page: Any) -> np.ndarray:
        if self.labels:
            return samples
        if page.photometric == PHOTOMETRIC.PALETTE:
            colors = page.colormap.T  # 16 bits, though some programs store 8
            colors = (colors >> 8 if colors.max() > 255 else colors).astype(np.uint8)
            return convert_to_grayscale(colors[samples], labels=False)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            if samples.dtype.kind == "u":
                return 2**page.bitspersample - 1 - samples
            return ~samples if samples.dtype.kind == "i" else -samples
        return samples


def _list_blocks(file: tifffile.TiffFile) -> list[Block]:
    """Return the series if the metadata describes them, and otherwise the pages, without thumbnails."""
    series = file.series[0]
    has_named_axes = series.kind == "shaped" and {"Z", "T"} & set(series.axes)
    if series.kind in ("imagej", "ome") or series.is_truncated or has_named_axes:
        sources: list[Any] = list(file.series)
        if any(page is None for source in sources if not source.is_truncated for page in source.pages):
            raise InputError("it lacks images that its description lists")
    else:
        pages = [page.aspage() for page in file.pages if page is not None]
        sources = [page for page in pages if not page.is_reduced] or pages
    return [Block(source, _get_axes(file, source)) for source in sources]


def _get_axes(file: tifffile.TiffFile, source: Any) -> str:
    """Return the axes of `source`, with S for the three channels in which ImageJ stores a 16-bit colour."""
    axes = source.axes
    is_composite = (file.imagej_metadata or {}).get("mode") == "composite"
    if is_composite and "S" not in axes and "C" in axes and source.shape[axes.index("C")] == 3:
        return axes.replace("C", "S")
    page = source.keyframe
    has_alpha = any(sample != tifffile.EXTRASAMPLE.UNSPECIFIED for sample in page.extrasamples)
    if page.photometric in GRAY_PHOTOMETRICS and not has_alpha:
        return axes.replace("S", "C")
    return axes


def _make_grid(block: Block, calibration: Calibration) -> Grid:
    is_transposed = block.source.keyframe.tags.valueof("Orientation", 1) in TRANSPOSED_ORIENTATIONS
    axes = ("Z" if block.get_size("Z") > 1 else "") + ("XY" if is_transposed else "YX")
    spacing = dict(zip("ZYX", calibration.spacing or (1.0, 1.0, 1.0), strict=True))
    return Grid(tuple(map(block.get_size, axes)), tuple(spacing[axis] for axis in axes))
