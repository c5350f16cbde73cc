"""Lattices: grids of different resolution over one domain, whose corners are the outermost voxel centres."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, repeat, starmap
from typing import Any

import torch
from torch import Tensor

from mmkernels.lowlevel import PerItem, get_padded_shape, resample
from mmreg.core.padding import Region, make_item_tensor, repeat_constants

ANTIALIAS_SIGMA = 0.5  # of the blur before downsampling, in coarse voxels
MIN_COARSENING = 0.8  # an axis is resampled only if its spacing is at most this fraction of the requested one


def find_slice_axis(spacing: Sequence[float]) -> int | None:
    """Return the axis across a volume's slices if they are over twice as far apart as its pixels."""
    if len(spacing) < 3:
        return None
    _, middle, largest = sorted(spacing)
    return list(spacing).index(largest) if largest > 2 * middle else None


@dataclass(frozen=True)
class Lattice:
    """A grid as the solver sees it. Unlike a `Grid`, it has no position in the world.

    The lattice of a batch may have several geometries. Its `shape` is then the padded one, and its `spacing`
    is NaN. Code that supports such a batch uses `grids`, `spacings` and `map_geometries`.

    Attributes:
        shape: The number of nodes along each axis.
        spacing: Their distance in millimetres at a human's scale (see `estimate_length_scale`), multiplied by
            `slice_spacing_scale` along `slice_axis`.
        slice_axis: The axis across the slices of a thick stack, or None for any other image.
        slice_spacing_scale: See `ThickSliceConfig.spacing_scale`.
        geometries: The lattice of each item of a batch, or None if they are equal.
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    slice_axis: int | None = None
    slice_spacing_scale: float = 1.0
    geometries: "PerItem[Lattice] | None" = None

    @staticmethod
    def from_image(shape: Sequence[int], spacing: Sequence[float], slice_spacing_scale: float) -> "Lattice":
        """Return the lattice of an image with this shape and physical spacing."""
        slice_axis = find_slice_axis(spacing)
        scaled = tuple(h * slice_spacing_scale if k == slice_axis else h for k, h in enumerate(spacing))
        return Lattice(tuple(shape), scaled, slice_axis, slice_spacing_scale)

    @staticmethod
    def from_geometries(geometries: "Lattice | PerItem[Lattice]") -> "Lattice":
        """Return the lattice of a batch, whose items have the same dimension and `slice_axis`."""
        if isinstance(geometries, Lattice):
            return geometries
        shape = get_padded_shape([x.shape for x in geometries.values])
        return replace(
            geometries.values[0], shape=shape, spacing=(math.nan,) * len(shape), geometries=geometries
        )

    @cached_property
    def grids(self) -> tuple[int, ...] | PerItem[tuple[int, ...]]:
        """The shape of each item, as `mmkernels.lowlevel` takes it."""
        return map_geometries(lambda x: x.shape, self)

    @cached_property
    def spacings(self) -> tuple[float, ...] | PerItem[tuple[float, ...]]:
        """The spacing of each item, likewise."""
        return map_geometries(lambda x: x.spacing, self)

    def select_items(self, indices: Sequence[int] | Tensor) -> "Lattice":
        """Return the lattice of the items at `indices` of the batch, with the same padded shape."""
        if self.geometries is None:
            return self
        indices = indices.tolist() if isinstance(indices, Tensor) else indices
        selected = tuple(map(self.geometries.indices.__getitem__, indices))
        return replace(self, geometries=replace(self.geometries, indices=selected))

    def repeat_items(self, count: int) -> "Lattice":
        """Return the lattice of a batch in which each item has become `count` adjacent ones."""
        item_count = len(self.geometries.indices) if self.geometries else 0
        return self.select_items([index // count for index in range(count * item_count)])

    def list_regions(self, batch_size: int, *, by_spacing: bool = False) -> list[Region]:
        """Split a batch on this lattice into runs of items with one shape, and optionally one spacing."""
        if self.geometries is None:
            return [Region(slice(0, batch_size), self.shape)]
        keys = [(x.shape, by_spacing and x.spacing) for x in self.geometries.values]
        regions = []
        start = 0
        for (shape, _), run in groupby(map(keys.__getitem__, self.geometries.indices)):
            stop = start + len(list(run))
            regions.append(Region(slice(start, stop), shape))
            start = stop
        return regions

    @cached_property
    def lengths(self) -> tuple[float, ...]:
        """The size of the domain along each axis."""
        return tuple((n - 1) * h for n, h in zip(self.shape, self.spacing, strict=True))

    def with_physical_spacing(self) -> "Lattice":
        """Return this lattice with its slices at their true distance."""
        scale = self.slice_spacing_scale
        return Lattice(
            self.shape, tuple(h / scale if k == self.slice_axis else h for k, h in enumerate(self.spacing))
        )

    def with_shape(self, shape: Sequence[int]) -> "Lattice":
        """Return a lattice of `shape` over the same domain."""
        spacing = tuple(length / (n - 1) for length, n in zip(self.lengths, shape, strict=True))
        return replace(self, shape=tuple(shape), spacing=spacing)

    def with_voxel_size(self, voxel_size: float) -> "Lattice":
        """Return a lattice over the same domain with voxels of about this size. No axis is refined."""
        if self.geometries:
            return Lattice.from_geometries(map_geometries(lambda x: x.with_voxel_size(voxel_size), self))
        shape = list(self.shape)
        spacing = list(self.spacing)
        for axis, length in enumerate(self.lengths):
            if spacing[axis] <= MIN_COARSENING * voxel_size:
                cell_count = max(round(length / voxel_size), 2)
                shape[axis] = cell_count + 1
                spacing[axis] = length / cell_count
        return Lattice(tuple(shape), tuple(spacing), self.slice_axis, self.slice_spacing_scale)

    def with_slice_margin(self, slice_count: int) -> "Lattice":
        """Return a thick stack with `slice_count` more slices at each end, or any other lattice unchanged."""
        if self.geometries:
            return Lattice.from_geometries(map_geometries(lambda x: x.with_slice_margin(slice_count), self))
        shape = tuple(n + 2 * slice_count * (axis == self.slice_axis) for axis, n in enumerate(self.shape))
        return replace(self, shape=shape)

    def to_in_plane_voxels(self, length: float) -> tuple[float, ...]:
        """Convert `length` to voxels along each axis, with zero along `slice_axis`."""
        return tuple(0.0 if axis == self.slice_axis else length / h for axis, h in enumerate(self.spacing))

    def get_spacing_ratios(self, other: "Lattice") -> list[float]:
        """Return the factors that convert a displacement from voxels of this lattice to voxels of `other`."""
        return [h / other_h for h, other_h in zip(self.spacing, other.spacing, strict=True)]


def map_geometries[T](function: Callable[..., T], *arguments: Any) -> T | PerItem[T]:
    """Return `function(*arguments)`, or its value for each geometry if they describe a batch of several.

    An argument is a lattice of that batch, a `PerItem`, or a constant.
    """
    columns = [x.geometries or x if isinstance(x, Lattice) else x for x in arguments]
    batched = next((x for x in columns if isinstance(x, PerItem)), None)
    if batched is None:
        return function(*arguments)
    rows = zip(*(x.values if isinstance(x, PerItem) else repeat(x) for x in columns), strict=False)
    return PerItem(tuple(starmap(function, rows)), batched.indices)


def get_item_ratios(source: Lattice, target: Lattice, like: Tensor) -> Tensor:
    """Return `get_spacing_ratios` of each item, `(B, D)`, as `repeat_constants` does for one geometry."""
    if not (source.geometries or target.geometries):
        return repeat_constants(source.get_spacing_ratios(target), like)

    def get_ratios(source: Lattice, target: Lattice) -> Tensor:
        return torch.tensor(source.get_spacing_ratios(target), dtype=torch.float64, device="cpu")

    return make_item_tensor(map_geometries(get_ratios, source, target), like)


def downsample(images: Tensor, source: Lattice, target: Lattice) -> Tensor:
    """Resample `(B, C, *source.shape)` onto the coarser `target`, with antialiasing."""
    sigma = map_geometries(lambda a, b: compute_antialias_sigma(a.shape, b.shape), source, target)
    return resample(images, target.grids, sigma, grids=source.grids)


def compute_antialias_sigma(shape: Sequence[int], coarse_shape: Sequence[int]) -> tuple[float, ...]:
    """Return σ of the blur before downsampling, in voxels of `shape`."""
    sizes = zip(shape, coarse_shape, strict=True)
    return tuple(0.0 if n == m else ANTIALIAS_SIGMA * (n - 1) / (m - 1) for n, m in sizes)


def resize(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Interpolate `(B, C, *grid)` linearly onto `shape`. Returns `x` itself if it has that shape."""
    return x if x.shape[2:] == shape else resample(x, shape)


def resize_displacement(displacement: Tensor, source: Lattice, target: Lattice) -> Tensor:
    """Interpolate one or more displacements, `(B, nD, *grid)` in voxels of `source`, to those of `target`."""
    scaled = convert_displacement_units(displacement, source, target)
    if source.geometries:
        return resample(scaled, target.grids, grids=source.grids)
    return resize(scaled, target.shape)


def convert_displacement_units(displacement: Tensor, source: Lattice, target: Lattice) -> Tensor:
    """Convert one or more displacements, `(B, nD, *grid)`, from voxels of `source` to those of `target`."""
    dimension = len(target.shape)
    ratios = get_item_ratios(source, target, displacement).view(-1, 1, dimension, *[1] * dimension)
    return (displacement.unflatten(1, (-1, dimension)) * ratios).flatten(1, 2)
