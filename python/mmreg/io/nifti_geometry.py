"""Reads the grid of a NIfTI header as ITK does.

A header has up to two affine matrices, the sform and the qform, and a separate spacing, pixdim.
"""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid, compute_nearest_orthogonal
from mmreg.io.geometry import RAS_LPS_SIGNS, is_sheared, normalize_axes

SCANNER_FORM_CODE = 1  # NIFTI_XFORM_SCANNER_ANAT
SPATIAL_UNIT_MASK = 0b111  # of the header field xyzt_units
MILLIMETERS_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and microns; any other code means millimetres
ITK_TOLERANCE = 1e-4  # within which ITK takes an sform as orthonormal, and as equal to the qform
AXIS_TOLERANCE = 2e-3  # between the unit vectors of an sform and a qform that agree
ORIGIN_TOLERANCE = 0.01  # between their origins, in the header's unit
SPACING_TOLERANCE = 1e-3  # relative

logger = logging.getLogger(__name__)


def read_grid(header: Any, name: str) -> Grid:
    """Return the grid of a header's spatial axes. `name` is used only in a warning."""
    size = header.get_data_shape()[:3]
    sform = RAS_LPS_SIGNS * header.get_sform()[:3] if header["sform_code"] else None
    qform = RAS_LPS_SIGNS * header.get_qform()[:3] if header["qform_code"] else None
    pixdim = np.array(header["pixdim"][1:4], dtype=float)
    if not all(np.isfinite(values).all() for values in (sform, qform, pixdim) if values is not None):
        raise InputError("its sform, qform or pixdim contains NaN or infinity")

    is_scanner_sform = header["sform_code"] == SCANNER_FORM_CODE
    form = _select_form(sform, qform, is_scanner_sform=is_scanner_sform, dimension=len(size), name=name)
    spacing = pixdim
    if sform is not None:
        spacing = _select_spacing(pixdim, sform, size, uses_sform=_do_forms_agree(form, sform, len(size)))
    unit_mm = MILLIMETERS_BY_UNIT_CODE.get(int(header["xyzt_units"]) & SPATIAL_UNIT_MASK, 1.0)
    steps = compute_nearest_orthogonal(normalize_axes(form)) * spacing
    affine = unit_mm * np.column_stack([steps, form[:, 3]])
    return Grid(size[::-1], tuple(unit_mm * spacing[: len(size)])[::-1], tuple(affine))


def _select_form(
    sform: np.ndarray | None, qform: np.ndarray | None, *, is_scanner_sform: bool, dimension: int, name: str
) -> np.ndarray:
    """Return the 3 × 4 form that ITK uses.

    Beside a qform, the sform must be orthogonal to `ITK_TOLERANCE`, and have code 1 or equal the qform.
    """
    if sform is None:
        return np.eye(3, 4) if qform is None else qform
    axes = normalize_axes(sform)
    if qform is None:
        if is_sheared(axes, dimension):
            raise InputError("its sform is sheared or singular, and it has no qform; resample it")
        return sform
    is_orthogonal = np.abs(axes @ axes.T - np.eye(3)).max() <= ITK_TOLERANCE
    uses_sform = is_orthogonal and (is_scanner_sform or np.abs(sform - qform).max() <= ITK_TOLERANCE)
    if not _do_forms_agree(sform, qform, dimension):
        form_name = "sform" if uses_sform else "qform"
        warnings.warn(
            f"{name}: its sform and qform disagree; using the {form_name}, as ITK does", stacklevel=2
        )
    return sform if uses_sform else qform


def _do_forms_agree(first: np.ndarray, second: np.ndarray, dimension: int) -> bool:
    """Return whether two forms have the same axes and origin, up to rounding. Their spacing may differ."""
    axis_errors = (normalize_axes(first) - normalize_axes(second))[:, :dimension]
    origins_agree = np.allclose(first[:, 3], second[:, 3], atol=ORIGIN_TOLERANCE)
    return origins_agree and bool(np.abs(axis_errors).max() <= AXIS_TOLERANCE)


def _select_spacing(
    pixdim: np.ndarray, sform: np.ndarray, size: Sequence[int], *, uses_sform: bool
) -> np.ndarray:
    """Return the spacing (x, y, z): `pixdim`, unless that is the default of 1 and the sform is scaled."""
    sform_spacing = np.linalg.norm(sform[:, :3], axis=0)
    compared_axes = np.flatnonzero(np.array(size) > 1)  # the thickness of a single slice is often unset
    if np.allclose(sform_spacing[compared_axes], 1, rtol=SPACING_TOLERANCE):
        return pixdim
    if np.allclose(pixdim[compared_axes], 1):
        logger.debug("pixdim is 1, so the spacing is that of the sform, %s", _format_spacing(sform_spacing))
        return np.where(sform_spacing > 0, sform_spacing, pixdim)
    spacings_agree = np.allclose(sform_spacing[compared_axes], pixdim[compared_axes], rtol=SPACING_TOLERANCE)
    if uses_sform and not spacings_agree:
        raise InputError(
            f"its voxel size is {_format_spacing(pixdim)} by pixdim but {_format_spacing(sform_spacing)} by "
            "the sform; correct the header"
        )
    return pixdim


def _format_spacing(spacing: np.ndarray) -> str:
    return " × ".join(f"{length:g}" for length in spacing)
