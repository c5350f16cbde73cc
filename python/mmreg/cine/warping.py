"""Warps images, labels and points between the reference frame of a tracked cine and its other frames."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmreg.cine.result import Tracking
from mmreg.core.errors import InputError
from mmreg.core.image import Cine, Image, check_cine_size
from mmreg.core.transforms import DisplacementTransform
from mmreg.io.sources import TensorImage, convert_to_tensor
from mmreg.registration.deformation import Deformation


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameDeformation(Deformation):
    """The deformation whose warps go from the reference frame to `frame`, which is thus its fixed image."""

    tracking: Tracking
    frame: int
    image_names = "the study", "the study"

    @classmethod
    def from_tracking(cls, tracking: Tracking, frame: int) -> "FrameDeformation":
        """Read the fields of `frame`."""
        forward, inverse = tracking.get_displacements(frame)
        return cls(
            transform=DisplacementTransform(inverse[None], forward[None]),
            fixed_grid=tracking.grid,
            moving_grid=tracking.grid,
            tracking=tracking,
            frame=frame,
        )

    def attach_input(self, source: Image | Cine, *, labels: bool, inverse: bool) -> TensorImage:
        """Establish where `source` lies on the study, so that several warps need not repeat that."""
        return self._attach_source(source, inverse=inverse, labels=labels, channel_axis=None)

    def _get_image(self, *, is_fixed: bool) -> Tensor | None:
        reference = self.tracking.get_reference_image()
        if reference is None:
            return None
        return convert_to_tensor(
            self.tracking.study.cine.data[self.frame] if is_fixed else reference, "study"
        )


def warp_points_to_all_frames(tracking: Tracking, points: np.ndarray) -> np.ndarray:
    """Return where `points` of the reference frame, `(N, D)` in voxels, are in each: `(frames, N, D)`."""
    return np.stack([tracking.warp_points(points, frame) for frame in range(tracking.frame_count)])


def warp_all_frames(
    tracking: Tracking, source: Image | Cine, *, labels: bool, inverse: bool, **options: Any
) -> Cine:
    """Warp an image of the reference frame to every frame, or with `inverse` each frame of a cine back.

    Args:
        tracking: The motion.
        source: One image, or with `inverse` as many frames as were tracked.
        labels: Whether to interpolate as `warp_labels` does.
        inverse: Whether to warp onto the reference frame.
        **options: The other keywords of `warp` or `warp_labels`.
    """
    frame_count = len(source.data) if isinstance(source, Cine) else 1
    expected_count = tracking.frame_count if inverse else 1
    if frame_count != expected_count:
        raise InputError(
            f"without --to-frame, the input must have {expected_count} frame(s), not {frame_count}; "
            + ("give the frame that it belongs to with --to-frame" if inverse else "select one with --frame")
        )
    check_cine_size(tracking.frame_count, tracking.grid)
    reference = FrameDeformation.from_tracking(tracking, tracking.reference_frame)
    attached = reference.attach_input(source, labels=labels, inverse=inverse)
    frames = []
    for frame in range(tracking.frame_count):
        deformation = FrameDeformation.from_tracking(tracking, frame)
        warp = deformation.warp_labels if labels else deformation.warp
        image = TensorImage(attached.data[frame], attached.grid) if inverse else attached
        frames.append(warp(image, inverse=inverse, **options))
    return Cine(torch.stack(frames).numpy(), tracking.grid, times=tracking.times)
