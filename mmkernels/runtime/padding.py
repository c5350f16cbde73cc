"""Batches of several geometries, whose items are padded to one grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import Launch
from mmkernels.backends.replay import suspend_recording


@dataclass(frozen=True)
class PerItem[T]:
    """A value for each item of a batch. The `PerItem` arguments of one call have the same `indices`.

    Attributes:
        values: One for each geometry. The batch is padded to the largest, also if no item has that one.
        indices: The geometry of each item.
    """

    values: tuple[T, ...]
    indices: tuple[int, ...]


type Grids = Sequence[int] | PerItem[tuple[int, ...]]
type Lengths = Sequence[float] | PerItem[tuple[float, ...]]


class PaddedBackend(NamedTuple):
    """The part of a backend that launches kernels, which also passes them the grid of each item."""

    backend: Backend
    grids: PerItem[tuple[int, ...]]

    def launch_kernel(self, launch: Launch) -> None:
        item_shapes = _upload_grids(self.grids, launch.like.device)
        self.backend.launch_kernel(launch._replace(item_shapes=item_shapes))
        self.backend.retain_plan(item_shapes, launch.like)


@lru_cache(maxsize=32)
def upload_integers(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return `values` as an int32 tensor, which every stream may read."""
    with suspend_recording():
        return torch.tensor(values, dtype=torch.int32, device=device)


@lru_cache(maxsize=32)
def _upload_grids(grids: PerItem[tuple[int, ...]], device: torch.device) -> Tensor:
    """Return `Launch.item_shapes`."""
    rows = [(*grid, 1)[:3] for grid in grids.values]
    return upload_integers(tuple(map(rows.__getitem__, grids.indices)), device)
