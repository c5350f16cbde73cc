"""What motion correction and templates share: fitting a stream of pairs, and moving to the group's mean."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mmkernels.lowlevel import resample
from mmreg.config.settings import Settings
from mmreg.core.interpolation import warp_on_grid
from mmreg.registration.groups import Progress, register_pairs
from mmreg.registration.inputs import Pair
from mmreg.registration.result import Result

BATCH_VOXELS = 2**19  # of the images that are in memory together
INVERSION_ITERATION_COUNT = 10
THUMBNAIL_VOXEL_COUNT = 64**2


@dataclass(frozen=True)
class GroupSolver:
    """Registers pairs in batches of bounded size.

    Attributes:
        device: Where to compute.
        report_pair: Called once for each pair that has been registered.
    """

    device: torch.device
    report_pair: Callable[[], None]

    @staticmethod
    def from_progress(device: torch.device, progress: Progress | None, pair_count: int) -> "GroupSolver":
        """Return a solver that passes the fraction done of `pair_count` pairs to `progress`."""
        counts = itertools.count(1)
        return GroupSolver(device, lambda: progress(next(counts) / pair_count) if progress else None)

    def register_pairs(self, pairs: Iterable[Pair], settings: Settings) -> Iterator[Result]:
        """Yield the result of each pair. `pairs` is consumed one batch ahead."""
        for batch in _batch_pairs(pairs):
            for result in register_pairs(batch, settings=settings, device=self.device):
                self.report_pair()
                yield result


def invert_displacement(displacement: Tensor) -> Tensor:
    """Return the inverse of a smooth displacement `(D, *grid)`, by fixed-point iteration."""
    inverse = -displacement
    for _ in range(INVERSION_ITERATION_COUNT):
        inverse = -warp_on_grid(displacement, inverse)
    return inverse


def make_thumbnails(images: Tensor, spacing: tuple[float, ...]) -> Tensor:
    """Return `(B, *grid)` images on a grid of about `THUMBNAIL_VOXEL_COUNT` nearly cubic voxels."""
    shape = images.shape[1:]
    voxel_size = (math.prod(shape) * math.prod(spacing) / THUMBNAIL_VOXEL_COUNT) ** (1 / len(shape))
    sizes = [min(max(round(n * h / voxel_size), 3), n) for n, h in zip(shape, spacing, strict=True)]
    return resample(images[:, None], sizes, [0.5 * (n / m) for n, m in zip(shape, sizes, strict=True)])[:, 0]


def standardize_images(images: Tensor) -> Tensor:
    """Return each of `(B, ...)` images with a mean of 0 and a variance of 1. A constant one becomes 0."""
    std, mean = torch.std_mean(images, dim=tuple(range(1, images.ndim)), keepdim=True)
    return torch.where(std > 1e-5 * mean.abs(), (images - mean) / std, 0)


def _batch_pairs(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    batch: list[Pair] = []
    voxel_count = 0
    for pair in pairs:
        batch.append(pair)
        voxel_count += max(pair.fixed.data.numel(), pair.moving.data.numel())
        if voxel_count >= BATCH_VOXELS:
            yield batch
            batch = []
            voxel_count = 0
    if batch:
        yield batch
