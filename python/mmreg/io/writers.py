"""Writes images and cines as NIfTI. nibabel is imported on first use."""

import os
from pathlib import Path

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Image


def write_image(path: str | os.PathLike, image: Image) -> None:
    """Write `image` as NIfTI, with a new header that contains only its geometry.

    Raises:
        InputError: `path` does not end in .nii or .nii.gz.
    """
    check_image_name(path)
    from mmreg.io import nifti

    nifti.write_voxels(Path(path), image.data, image.grid)


def write_cine(path: Path, data: np.ndarray, grid: Grid, times: tuple[float, ...] | None) -> None:
    """Write a cine as 4D NIfTI, in which a 2D frame is a volume of one slice.

    Args:
        path: A .nii or .nii.gz file.
        data: `(frames, *grid.shape)`.
        grid: The grid of every frame.
        times: The time of each frame in milliseconds, or None. The header stores the first, and their
            mean interval.
    """
    from mmreg.io import nifti

    nifti.write_voxels(path, data.reshape(len(data), -1, *grid.shape[-2:]), grid, times)


def check_image_name(path: str | os.PathLike) -> None:
    """Raise `InputError` unless `path` has a suffix that `write_image` supports."""
    if not str(path).lower().endswith((".nii", ".nii.gz")):
        raise InputError(f"cannot write {path}: an image's name must end in .nii or .nii.gz")
