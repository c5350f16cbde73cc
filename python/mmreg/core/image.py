"""Images and cines in memory, with their geometry."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid

MAX_CINE_VOXELS = 2**28  # over all frames


@dataclass(frozen=True, eq=False)
class Image:
    """A 2D or 3D image with its geometry, as `read_image` returns it and `register` accepts it.

    Attributes:
        data: The voxel values, `(y, x)` or `(z, y, x)`, which is the reverse of NIfTI's order.
        grid: The spacing and world position of the voxels.

    Raises:
        InputError: The shape of `data` is not `grid.shape`.
    """

    data: np.ndarray
    grid: Grid

    def __post_init__(self) -> None:
        if self.data.shape != self.grid.shape:
            raise InputError(f"data has the shape {self.data.shape}, but grid.shape is {self.grid.shape}")


class DicomInstance(NamedTuple):
    """The position of one DICOM image in a cine.

    Attributes:
        frame_index: The index of its frame.
        slice_index: The index of its slice.
        pixel_map: The 3 × 3 matrix from its `(row, column, 1)` to that of the slice. It is the identity
            unless the image was resampled.
    """

    frame_index: int
    slice_index: int
    pixel_map: np.ndarray


@dataclass(frozen=True, eq=False)
class Cine:
    """The frames of one heartbeat, as `read_cine` returns them and `track` accepts them.

    No attribute identifies the patient. Only DICOM sets the attributes after `times`.

    Attributes:
        data: The voxel values, `(frames, *grid.shape)`.
        grid: The spacing and world position of the voxels of every frame.
        times: The time of each frame in milliseconds after the R wave, averaged over the slices, or None if
            it is unknown.
        series: The name of the DICOM stack, such as "10-14", as the `series` of `read_cine` accepts it.
        sparse: Whether the slices are over twice their thickness apart, and so do not fill a volume.
        notes: The reader's warnings, such as a repeated or resampled slice.
        instances: The positions of the DICOM images, by instance number. Numbers can repeat across series.
    """

    data: np.ndarray
    grid: Grid
    _: KW_ONLY
    times: tuple[float, ...] | None = None
    series: str | None = None
    sparse: bool = False
    notes: tuple[str, ...] = ()
    instances: dict[int, list[DicomInstance]] = field(default_factory=dict, repr=False)

    def unwrap_single_frame(self) -> "Image | Cine":
        """Return the only frame as an `Image`, or `self` if there are several."""
        return Image(self.data[0], self.grid) if len(self.data) == 1 else self


def check_cine_size(frame_count: int, grid: Grid) -> None:
    """Raise `InputError` if `frame_count` frames on `grid` have over `MAX_CINE_VOXELS` voxels."""
    if frame_count * math.prod(grid.shape) > MAX_CINE_VOXELS:
        raise InputError(
            f"its {frame_count} frames of {grid.shape} are over the limit of {MAX_CINE_VOXELS:,} voxels"
        )
