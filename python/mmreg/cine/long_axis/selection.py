"""Selects the views of the left ventricle among the candidates, and names them, by their geometry."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.optimize import linear_sum_assignment

from mmreg.cine.long_axis.alignment import Alignment, align_view, compute_plane_distances
from mmreg.cine.long_axis.contours import ViewContours, find_contours
from mmreg.cine.long_axis.result import ViewName
from mmreg.cine.long_axis.stack_anatomy import (
    StackAnatomy,
    UnusableViewError,
    compute_normal,
    wrap_view_angle,
)
from mmreg.cine.study import Study
from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.orientation import VIEW_ANGLES
from mmreg.io.base import DeferredCine
from mmreg.io.layouts import MAX_FRAMES

# The largest distance of a view from the cavity's centroids, as a fraction of the cavity's largest radius.
MAX_HEADER_OFFSET = 0.75  # before the shift between the breath-holds is known
MAX_ALIGNED_OFFSET = 0.45
EQUAL_OFFSET = 0.15  # within which a later acquisition is preferred
MAX_TILT_DEGREES = 35  # of a view from the normal of the stack's slices
MIN_DISTINCT_DEGREES = 15  # between views that are no repeats of each other
MAX_NAME_DEGREES = 45  # from a view's typical angle
MAX_LENGTH_DEVIATION = 0.2  # of a view's cavity from the median of three or more


@dataclass(frozen=True, eq=False, kw_only=True)
class ContouredView:
    """A view of the left ventricle, with its contours in the phase of the stack's labels.

    Attributes:
        source_name: What notes call it.
        angle: Its angle about the long axis, as in `VIEW_ANGLES`.
        alignment: Its position and its frames relative to the stack.
        reference_frame: The frame of `contours`.
        contours: The left ventricle.
    """

    source_name: str
    angle: float
    alignment: Alignment
    reference_frame: int
    contours: ViewContours


@contextmanager
def note_unusable_view(source_name: str, notes: list[str]) -> Iterator[None]:
    """Append to `notes` if the block raises `UnusableViewError`."""
    try:
        yield
    except UnusableViewError as error:
        notes.append(_describe_omission(source_name, str(error)))


def select_views(
    anatomy: StackAnatomy, candidates: Sequence[DeferredCine], notes: list[str]
) -> dict[ViewName, ContouredView]:
    """Return the best view of each name. Append to `notes` why each other candidate is not used."""
    offsets = [_compute_offset(anatomy, candidate.grid, np.zeros(3)) for candidate in candidates]
    views: list[ContouredView] = []
    for index in sorted(range(len(candidates)), key=lambda i: (min(offsets[i], 1) // EQUAL_OFFSET, -i)):
        candidate = candidates[index]
        with note_unusable_view(candidate.name, notes):
            if candidate.grid.affine is None or candidate.grid.has_blank_header:
                raise UnusableViewError("it has no position in the patient")
            _check_offset(offsets[index], MAX_HEADER_OFFSET)
            angle = anatomy.compute_view_angle(candidate.grid)
            for view in views:
                if abs(wrap_view_angle(angle - view.angle)) < MIN_DISTINCT_DEGREES:
                    raise UnusableViewError(f"{view.source_name} shows the same view")
            views.append(_contour_view(anatomy, candidate, angle))
    return _name_views(_reject_length_outliers(views, notes), notes)


def _describe_omission(source_name: str, cause: str) -> str:
    return f"As a long-axis view, {source_name} was not used: {cause}."


def _compute_offset(anatomy: StackAnatomy, grid: Grid, shift: np.ndarray) -> float:
    """Return the largest distance of a line through the cavity's centroids from a view, in cavity radii."""
    if abs(compute_normal(grid) @ anatomy.normal) > math.sin(math.radians(MAX_TILT_DEGREES)):
        return math.inf
    distances = compute_plane_distances(grid, anatomy.centers + shift)
    depths = anatomy.centers @ anatomy.normal
    line = np.polynomial.Polynomial.fit(depths, distances, 1)  # each slice has a breath-hold of its own
    return float(np.abs(line(depths)).max() / anatomy.radii.max())


def _check_offset(offset: float, max_offset: float) -> None:
    if offset > max_offset:
        raise UnusableViewError("its plane does not contain the left ventricle's long axis")


def _contour_view(anatomy: StackAnatomy, candidate: DeferredCine, angle: float) -> ContouredView:
    try:
        cine = candidate.read_cine()
    except (InputError, ImportError):  # their messages may name a file
        raise UnusableViewError("its frames are incomplete or cannot be decoded") from None
    if not 2 <= len(cine.data) <= MAX_FRAMES:
        raise UnusableViewError(f"it has {len(cine.data)} frames, not 2 to {MAX_FRAMES}")
    view = Study(cine)
    alignment = align_view(anatomy, view)
    _check_offset(_compute_offset(anatomy, view.grid, alignment.section.shift), MAX_ALIGNED_OFFSET)
    frame = math.floor(alignment.frame_positions[anatomy.reference_frame] + 0.5) % len(view.frames)
    contours = find_contours(alignment.section, frame)
    epicardium = contours.epicardium
    points = np.stack(np.broadcast_arrays(epicardium.depths[:, None], epicardium.borders), -1)
    pixels = alignment.section.to_pixels(points)
    if (pixels < 0).any() or (pixels > np.subtract(view.grid.shape[1:], 1)).any():
        raise UnusableViewError("its field of view does not contain the whole left ventricle")
    return ContouredView(
        source_name=candidate.name, angle=angle, alignment=alignment, reference_frame=frame, contours=contours
    )


def _reject_length_outliers(views: list[ContouredView], notes: list[str]) -> list[ContouredView]:
    """Return the views that agree on the ventricle's length. Another has a wrong base or apex."""
    if len(views) < 3:
        return views
    median_length = np.median([view.contours.length for view in views])
    consistent_views = []
    for view in views:
        if (deviation := abs(view.contours.length / median_length - 1)) > MAX_LENGTH_DEVIATION:
            cause = f"the left ventricle's length differs by {deviation:.0%} from that in the other views"
            notes.append(_describe_omission(view.source_name, cause))
        else:
            consistent_views.append(view)
    return consistent_views


def _name_views(views: list[ContouredView], notes: list[str]) -> dict[ViewName, ContouredView]:
    """Assign the names jointly, since all views of a rotated heart deviate in the same direction."""
    names = cast(list[ViewName], list(VIEW_ANGLES))
    angles = np.array([view.angle for view in views])
    deviations = np.abs(wrap_view_angle(np.array(list(VIEW_ANGLES.values()))[:, None] - angles))
    assignment = zip(*linear_sum_assignment(np.minimum(deviations, 2 * MAX_NAME_DEGREES) ** 2), strict=True)
    named_views = {names[i]: views[j] for i, j in assignment if deviations[i, j] <= MAX_NAME_DEGREES}
    notes.extend(
        _describe_omission(view.source_name, "another is nearer to a two-, three- or four-chamber view")
        for view in views
        if view not in named_views.values()
    )
    return named_views
