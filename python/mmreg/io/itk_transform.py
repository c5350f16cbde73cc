"""ITK's transform files, which ANTs and 3D Slicer use too. They map fixed points to moving ones, in LPS."""

import errno
import os
import struct
from pathlib import Path

import numpy as np

from mmreg.core.affine import make_homogeneous
from mmreg.core.errors import InputError, prefix_read_errors

TRANSFORM_SUFFIXES = ".tfm", ".txt", ".mat", ".h5", ".hdf5"


def write_affine(path: Path, matrix: np.ndarray) -> None:
    """Write a homogeneous `matrix`, 3 × 3 or 4 × 4, as a .mat file, the only type that ANTsPy can invert."""
    dimension = len(matrix) - 1
    variables = {
        f"AffineTransform_double_{dimension}_{dimension}": [*matrix[:-1, :-1].ravel(), *matrix[:-1, -1]],
        "fixed": [0] * dimension,  # the centre of the linear part
    }
    with open(path, "wb") as stream:
        for name, values in variables.items():
            # A column of MATLAB 4: the code of little-endian doubles, its shape, no imaginary part, its name.
            stream.write(struct.pack("<5i", 0, len(values), 1, 0, len(name) + 1) + f"{name}\0".encode())
            stream.write(struct.pack(f"<{len(values)}d", *values))


def read_affine(path: str | os.PathLike) -> np.ndarray:
    """Return the homogeneous matrix of a file that holds a linear transform, or a composite of such.

    Raises:
        InputError: The file is malformed, or its transform is not linear.
        FileNotFoundError: There is no such file.
        ImportError: SimpleITK is not installed.
    """
    if not os.path.isfile(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    with prefix_read_errors(path):
        if Path(path).suffix not in TRANSFORM_SUFFIXES:
            raise InputError(f"the name of a transform file must end in {', '.join(TRANSFORM_SUFFIXES)}")
    try:
        import SimpleITK as sitk
    except ImportError as error:
        raise ImportError("transform files need SimpleITK: pip install SimpleITK") from error
    with prefix_read_errors(path):
        try:
            transform = sitk.ReadTransform(os.fspath(path))
        except RuntimeError as error:
            raise InputError("it is not an ITK transform file, or is damaged") from error
        if not transform.IsLinear():
            raise InputError(f"its {transform.GetName()} is not linear; pass an affine one, or a result")
    dimension = transform.GetDimension()
    *unit_points, origin = map(transform.TransformPoint, np.eye(dimension + 1, dimension).tolist())
    return make_homogeneous(np.column_stack([np.subtract(unit_points, origin).T, origin]))
