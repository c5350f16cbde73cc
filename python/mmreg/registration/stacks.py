"""Reads the pairs of a batch. Arrays of one shape are copied and validated together, as one stack."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.io.sources import TensorImage, apply_spacing
from mmreg.registration.inputs import Pair, count_non_finite, prefix_pair_errors, read_pair

Arguments = tuple[Any, Any, Any, Any]  # of `read_pair`: fixed, moving, mask and spacing

MAX_STACK_VOXELS = 2**24  # bounds the temporaries of the validation


def read_pairs(rows: Sequence[Arguments]) -> list[Pair]:
    """Return `read_pair` of each row. An error about one of several starts with its index."""
    if len(rows) == 1:
        return [read_pair(*rows[0])]
    stacks: defaultdict[tuple[Hashable, ...], list[int]] = defaultdict(list)
    for index, (fixed, moving, mask, _) in enumerate(rows):
        stacks[_describe_array(fixed), _describe_array(moving), mask is None or _describe_array(mask)].append(
            index
        )
    pairs: dict[int, Pair] = {}
    for descriptions, indices in stacks.items():
        if all(descriptions) and _can_stack(*rows[indices[0]][:3]):
            with suppress(InputError):  # `read_pair` raises it again, with the pair's index
                pairs.update(_read_stack(rows, indices))
    for index, row in enumerate(rows):
        if index not in pairs:
            with prefix_pair_errors(index, len(rows)):
                pairs[index] = read_pair(*row)
    return [pairs[index] for index in range(len(rows))]


def _describe_array(source: Any) -> Hashable:
    """Return what the items of a stack share, or None for anything but a plain array or tensor."""
    return (source.shape, source.dtype, source.device) if type(source) in (np.ndarray, Tensor) else None


def _can_stack(fixed: Any, moving: Any, mask: Any) -> bool:
    """A mask of floating-point numbers is rounded relative to its own maximum, so it is read separately."""
    if mask is not None and (mask.shape != fixed.shape or _get_kind(mask) not in "biu"):
        return False
    return fixed.shape == moving.shape and {_get_kind(fixed), _get_kind(moving)} <= set("biuf")


def _get_kind(array: np.ndarray | Tensor) -> str:
    """Return NumPy's code for the kind of the elements."""
    if isinstance(array, np.ndarray):
        return array.dtype.kind
    return "c" if array.is_complex() else "f" if array.is_floating_point() else "i"


def _read_stack(rows: Sequence[Arguments], indices: Sequence[int]) -> Iterator[tuple[int, Pair]]:
    """Yield the index and the `Pair` of each valid row."""
    shape = tuple(rows[indices[0]][0].shape)
    unit_grid = Grid(shape, (1.0,) * len(shape))
    voxel_count = math.prod(shape)
    grids: dict[int, Grid] = {}  # by the id of a spacing
    get_cached_grid = cache(partial(apply_spacing, unit_grid))

    def find_grid(spacing: Any) -> Grid:
        is_plain = type(spacing) is tuple and set(map(type, spacing)) == {float}
        return get_cached_grid(spacing) if is_plain else apply_spacing(unit_grid, spacing)

    for chunk in batched(indices, max(MAX_STACK_VOXELS // voxel_count, 1)):
        fixed_sources, moving_sources, mask_sources, spacings = zip(*(rows[i] for i in chunk), strict=True)
        fixed = _stack_arrays(fixed_sources, "float32")
        moving = _stack_arrays(moving_sources, "float32")
        masks: Sequence[Tensor | None] = mask_sources
        has_voxels = [True] * len(chunk)
        if mask_sources[0] is not None:
            mask_stack = _stack_arrays(mask_sources, "bool")
            masks = mask_stack.unbind()
            has_voxels = mask_stack.flatten(1).any(1).tolist()
        counts = zip(count_non_finite(fixed), count_non_finite(moving), strict=True)
        columns = chunk, fixed.unbind(), moving.unbind(), masks, spacings, counts, has_voxels
        for index, fixed_data, moving_data, mask, spacing, non_finite, has_voxel in zip(
            *columns, strict=True
        ):
            if has_voxel and voxel_count not in non_finite:
                grid = grids.get(id(spacing)) or grids.setdefault(id(spacing), find_grid(spacing))
                images = TensorImage(fixed_data, grid), TensorImage(moving_data, grid)
                yield index, Pair(*images, moving_data, mask, sum(non_finite))


def _stack_arrays(arrays: tuple[Any, ...], type_name: str) -> Tensor:
    if isinstance(arrays[0], Tensor):
        with torch.no_grad():
            return torch.stack(arrays).to(getattr(torch, type_name))
    with np.errstate(over="ignore"):  # a float64 beyond the range becomes infinite
        return torch.from_numpy(np.array(arrays, type_name, order="C"))
