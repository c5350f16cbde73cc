"""The motion of a cine."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from mmreg.cine.stack_geometry import Crop
from mmreg.config.settings import Settings
from mmreg.core.grid import Grid
from mmreg.core.interpolation import interpolate_linear
from mmreg.solver.fold_repair import Repair


@dataclass(frozen=True, eq=False, kw_only=True)
class Motion:
    """The deformation of each frame of a cine, with the reference frame as the fixed image.

    Attributes:
        forward: `(frames, 3, slices, rows, columns)` in voxels of `grid`. It maps points from the reference
            to each frame.
        inverse: The same shape. It warps images and labels from the reference to each frame.
        crop: The rows and columns of the study that were tracked.
        grid: The grid of that region.
        reference_frame: The index of the reference, whose displacements are zero.
        settings: The settings, with every default filled in.
        seconds: The duration of the registrations.
        device: The device that computed them.
    """

    forward: Tensor = field(repr=False)
    inverse: Tensor = field(repr=False)
    crop: Crop
    grid: Grid
    reference_frame: int
    settings: Settings
    seconds: float
    device: str

    @property
    def frame_count(self) -> int:
        """The number of frames, including the reference."""
        return len(self.forward)

    def track_points(self, points: np.ndarray) -> np.ndarray:
        """Return the positions in every frame, `(frames, ..., 3)`, of the reference's voxel coordinates."""
        coordinates = torch.from_numpy(np.moveaxis(points, -1, 0)).float()
        return points + np.moveaxis(interpolate_linear(self.forward, coordinates).numpy(), 1, -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedMotion(Motion):
    """A `Motion` with what only the run that fitted it knows.

    Attributes:
        repairs: For each frame but the reference, the fold repair of the volume or of each slice, or None.
    """

    repairs: dict[int, list[Repair | None]]


def compute_correlation(a: Tensor, b: Tensor) -> float:
    """Return the Pearson correlation over the voxels that are finite in both, or 0 if either is constant."""
    is_finite = a.isfinite() & b.isfinite()
    a = a[is_finite].double()
    b = b[is_finite].double()
    a = a - a.mean()
    b = b - b.mean()
    return (a @ b / (a.norm() * b.norm())).nan_to_num().item()
