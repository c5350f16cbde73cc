"""Batches whose items are padded with zeros, at the far end of each axis, to a common shape."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmkernels.lowlevel import PerItem, get_padded_shape


class Region(NamedTuple):
    """Consecutive items of a padded batch that have one shape."""

    items: slice
    shape: tuple[int, ...]

    def crop_tensor(self, x: Tensor) -> Tensor:
        """Return a view of these items of `(B, ..., *padded_shape)`, without their padding."""
        index: tuple[Any, ...] = self.items, ..., *map(slice, self.shape)
        return x[index]


def pad_to_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Pad or truncate the last axes of `x` to `shape`."""
    sizes = zip(reversed(shape), reversed(x.shape), strict=False)
    padding = [n for new, old in sizes for n in (0, new - old)]
    return pad(x, padding) if any(padding) else x


def concatenate_padded(batches: Sequence[Tensor], shape: Sequence[int] | None = None) -> Tensor:
    """Join batches after padding them to `shape`, or to the largest. A single one is not copied."""
    shape = shape or get_padded_shape([x.shape[1:] for x in batches])
    padded = [pad_to_shape(x, shape) for x in batches]
    return padded[0] if len(padded) == 1 else torch.cat(padded)


def make_item_tensor(values: Tensor | PerItem[Tensor], like: Tensor) -> Tensor:
    """Return `(B, ...)`: each item's value, padded, with the batch size, type and device of `like`."""
    if isinstance(values, Tensor):
        return values.to(like).expand(len(like), *values.shape).contiguous()
    table = concatenate_padded([x[None] for x in values.values]).to(like)
    return table[torch.tensor(values.indices, device=like.device)]


def repeat_constants(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `(B, len(values))` with the batch size, type and device of `like`. It must not be modified."""
    return _make_constant_rows(tuple(values), like.shape[0], like.dtype, like.device)


@lru_cache(maxsize=256)
def _make_constant_rows(
    values: tuple[float, ...], row_count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The rows are made on the CPU, because a copy is complete for every CUDA stream when it returns."""
    with torch.inference_mode(False):  # training may reuse what a registration has cached
        return torch.tensor(values, dtype=dtype, device="cpu").repeat(row_count, 1).to(device)
