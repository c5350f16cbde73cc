"""Finds the stacks near a given one that a user could expect to be part of it."""

import numpy as np

from mmreg.io.dicom.partition import MIN_ROUND_SLICES
from mmreg.io.dicom.stacks import Stack

MAX_NEIGHBOR_DEGREES = 15  # between the planes of neighbouring stacks
MAX_NEIGHBOR_GAPS = 3.5  # from the nearest slice of the stack


def is_sibling(stack: Stack, other: Stack) -> bool:
    """Return whether `other` is another round or part of the same type of scan, at any distance."""
    plane, other_plane = stack.reference_plane, other.reference_plane
    return (
        _is_nearly_parallel(stack, other)
        and plane.sequence.is_compatible_with(other_plane.sequence)
        and (plane.is_derived, plane.is_magnitude) == (other_plane.is_derived, other_plane.is_magnitude)
        and (stack.frame_count > 1) == (other.frame_count > 1)
    )


def is_adjacent(stack: Stack, other: Stack) -> bool:
    """Return whether `other` could be slices that `stack` lacks, at an end or in a hole."""
    if not _is_nearly_parallel(stack, other):
        return False
    # A static image beside a cine is a localiser or a map, unless it is what remains of a slice of that cine.
    is_static = other.frame_count == 1 < stack.frame_count
    has_same_sequence = stack.reference_plane.sequence.is_compatible_with(other.reference_plane.sequence)
    is_fragment = len(other.slices) < MIN_ROUND_SLICES
    if is_static and not has_same_sequence:
        return False
    distances = _compute_distances(stack, other)
    is_uncovered = distances > stack.gap / 2
    is_near = distances <= MAX_NEIGHBOR_GAPS * stack.gap
    return bool((is_uncovered & is_near).any() and (is_fragment or is_uncovered.all()))


def is_larger_cine(stack: Stack, other: Stack) -> bool:
    """Return whether `other` is a cine of any contrast that covers `stack` with more slices."""
    is_larger = other.frame_count > 1 and len(other.slices) > len(stack.slices)
    return is_larger and _is_nearly_parallel(stack, other) and is_overlapping(stack, other)


def is_overlapping(stack: Stack, other: Stack) -> bool:
    """Return whether a slice of `other` lies in the volume of `stack`."""
    return bool(_compute_distances(stack, other).min() <= stack.gap / 2)


def _is_nearly_parallel(stack: Stack, other: Stack) -> bool:
    plane = other.reference_plane
    return (
        other is not stack
        and plane.study_key == stack.reference_plane.study_key
        and plane.compute_tilt(stack.normal) <= MAX_NEIGHBOR_DEGREES
    )


def _compute_distances(stack: Stack, other: Stack) -> np.ndarray:
    """Return the distance along the normal from the centre of each slice of `other` to `stack`'s nearest."""
    centers = [slice_.first_frame.center @ stack.normal for slice_ in other.slices]
    return np.abs(np.subtract.outer(centers, stack.positions)).min(1)
