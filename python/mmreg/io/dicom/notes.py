"""Describes what is irregular in a stack, and what near it was not used.

Notes reach a case's output, so they give series numbers and never file names or descriptions.
"""

from collections.abc import Iterator

import numpy as np

from mmreg.io.dicom.partition import MAX_REPEAT_RATIO, MAX_STACK_RATIO
from mmreg.io.dicom.sequences import REPEAT_TOLERANCE
from mmreg.io.dicom.slices import Slice, compute_heart_rate_ratio
from mmreg.io.dicom.stacks import MAX_PARALLEL_DEGREES, Stack


def describe_slices(stack: Stack) -> Iterator[str]:
    """Yield a note for each slice that was repeated or differs from the others, and for missing frames."""
    for index, (*superseded, slice_) in enumerate(stack.acquisitions_by_position):
        if superseded:
            yield f"Slice {index} was acquired again; the later, in series {slice_.series_number}, is used."
        if differences := _list_differences(stack, slice_, MAX_STACK_RATIO):
            yield f"Slice {index}, in series {slice_.series_number}, is used, but has {differences}."
    counts = {
        index: slice_.frame_count
        for index, slice_ in enumerate(stack.slices)
        if slice_.frame_count != stack.frame_count
    }
    declared_count = stack.reference_plane.declared_frame_count
    if counts:
        yield (
            f"Slices {list(counts)} have {list(counts.values())} frames, and were resampled in time to "
            f"{stack.frame_count}. Unless the gating was prospective, frames are missing."
        )
    elif 1 < stack.frame_count < declared_count or 1 < declared_count <= stack.frame_count / 2:
        yield f"The headers declare {declared_count} frames, but there are {stack.frame_count}."


def describe_omissions(stack: Stack, neighbors: list[Stack], unreadable_file_count: int) -> Iterator[str]:
    """Yield a note for each of the `neighbors` of `stack`, and one for the unreadable files."""
    for neighbor in neighbors:
        differences = _list_differences(stack, neighbor.reference, MAX_REPEAT_RATIO)
        suffix = f": it has {differences}" if differences else ""
        yield f"Series {neighbor} is near the stack, but is not used{suffix}."
    if unreadable_file_count:
        yield (
            f"{unreadable_file_count} DICOM files are empty or have damaged headers, and were skipped; "
            "the stack may lack an end slice."
        )


def describe_blank_images(data: np.ndarray) -> Iterator[str]:
    """Yield a note for each slice of `data`, `(frames, z, y, x)`, with constant images, unless all are."""
    is_blank = data.min((2, 3)) == data.max((2, 3))
    if not is_blank.all():
        for index in np.flatnonzero(is_blank.any(0)):
            yield f"Slice {index} is empty in {is_blank[:, index].sum()} of {len(data)} frames."


def describe_resampling(slice_indices: list[int]) -> Iterator[str]:
    """Yield a note for the slices that were resampled in space, if there are any."""
    if slice_indices:
        yield f"Slices {slice_indices} had another field of view, and were resampled onto the stack's."


def _list_differences(stack: Stack, slice_: Slice, max_heart_rate_ratio: float) -> str:
    """Return how `slice_` differs from the typical slice of `stack`, or an empty string."""
    differences = []
    if not slice_.first_frame.sequence.is_compatible_with(stack.reference_plane.sequence, REPEAT_TOLERANCE):
        differences.append("another pulse sequence")
    if slice_.thickness != stack.reference.thickness:
        differences.append(f"a thickness of {slice_.thickness:g} mm, not {stack.reference.thickness:g}")
    if (tilt := slice_.first_frame.compute_tilt(stack.normal)) >= MAX_PARALLEL_DEGREES:
        differences.append(f"a tilt of {tilt:.1f} degrees")
    if (ratio := compute_heart_rate_ratio(stack.slices, [slice_])) > max_heart_rate_ratio:
        differences.append(f"a heartbeat whose duration differs by a factor of {ratio:.1f}")
    return " and ".join(differences)
