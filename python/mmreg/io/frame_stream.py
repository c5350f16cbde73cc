"""A series of frames that is read once, frame by frame."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mmreg.core.grid import Grid
from mmreg.core.image import Cine


@dataclass(frozen=True, kw_only=True)
class SeriesHeader:
    """What is known of a series without its voxels. Nothing in it identifies the patient.

    Attributes:
        grid: The grid of every frame.
        frame_count: The number of frames.
        times: The time of each frame in milliseconds, or None if it is unknown.
        dicom_series: The name of the DICOM stack, or None for another format.
        frame_attributes: By name, the values of a DICOM attribute as `[frame][slice]`.
        notes: The reader's warnings.
    """

    grid: Grid
    frame_count: int
    times: tuple[float, ...] | None = None
    dicom_series: str | None = None
    frame_attributes: dict[str, list[list[float]]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class FrameStream(NamedTuple):
    """A header, and the frames that it describes, each of the shape `header.grid.shape`."""

    header: SeriesHeader
    frames: Iterator[np.ndarray]

    @staticmethod
    def from_cine(cine: Cine) -> "FrameStream":
        """Return the frames of a cine that is in memory."""
        header = SeriesHeader(
            grid=cine.grid,
            frame_count=len(cine.data),
            times=cine.times,
            dicom_series=cine.series,
            notes=cine.notes,
        )
        return FrameStream(header, iter(cine.data))
