"""Images that are missing from a cine, and were stored as NaN or as a constant."""

import numpy as np
import torch
from torch import Tensor


def find_blank_images(frames: Tensor) -> np.ndarray:
    """Return `(frames, slices)`: whether an image of `(frames, slices, rows, columns)` is missing.

    A constant slice beyond the last one with content is not, since it may be padding.
    """
    pixels = frames.flatten(2).numpy()
    is_finite = np.isfinite(pixels)
    has_content = pixels.max(2, initial=-np.inf, where=is_finite) > pixels.min(
        2, initial=np.inf, where=is_finite
    )
    is_interior = (has_content.cumsum(1) > 0) & (has_content[:, ::-1].cumsum(1) > 0)[:, ::-1]
    return ~has_content & (is_interior | ~is_finite.any(2) | ~has_content.any(1, keepdims=True))


def fill_blank_images(frames: Tensor) -> Tensor:
    """Return `frames` with each missing image interpolated in time or, if no frame has it, across the slices.

    The chains of frames and the deformation would otherwise spread its error to the other images.
    """
    is_blank = find_blank_images(frames)
    if not is_blank.any() or is_blank.all():
        return frames
    filled = frames.clone()
    is_blank_slice = is_blank.all(0)
    for index in np.flatnonzero(~is_blank_slice).tolist():
        _interpolate_missing(filled[:, index], is_blank[:, index], period=len(frames))
    _interpolate_missing(filled.transpose(0, 1), is_blank_slice, period=None)
    return filled


def _interpolate_missing(items: Tensor, is_missing: np.ndarray, period: int | None) -> None:
    """Replace, in place, the missing entries along axis 0 by linear interpolation between the others."""
    valid_indices = np.flatnonzero(~is_missing)
    for index in np.flatnonzero(is_missing).tolist():
        weights = (np.interp(index, valid_indices, valid_indices == x, period=period) for x in valid_indices)
        terms = [float(weight) * items[x] for x, weight in zip(valid_indices, weights, strict=True) if weight]
        items[index] = torch.stack(terms).sum(0)
