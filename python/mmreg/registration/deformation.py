"""A deformation between two grids, applied to images, labels and points."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Real
from typing import ClassVar, Literal, TypedDict, Unpack, overload

import numpy as np
import torch
from torch import Tensor

from mmreg.core.affine import convert_affine_to_world
from mmreg.core.errors import InputError
from mmreg.core.grid import Grid, compute_voxel_map
from mmreg.core.image import Cine, Image
from mmreg.core.interpolation import (
    apply_voxel_map,
    compute_sample_points,
    interpolate_cubic,
    interpolate_labels,
    interpolate_linear,
    warp_on_grid,
)
from mmreg.core.transforms import AffineTransform, Transform, split_affine
from mmreg.core.validators import validate_choice
from mmreg.io.labels import attach_labels
from mmreg.io.placement import assign_geometry, replace_lost_header
from mmreg.io.sources import (
    LoadedSource,
    Source,
    TensorImage,
    convert_to_tensor,
    find_channel_axis,
    read_channels,
    resolve_source,
)

Interpolation = Literal["linear", "cubic"]
Interpolator = Callable[[Tensor, Tensor], Tensor]
INTERPOLATORS: dict[str, Interpolator] = {"linear": interpolate_linear, "cubic": interpolate_cubic}


class _WarpKeywords(TypedDict, total=False):
    inverse: bool
    fill_value: float
    channel_axis: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Deformation:
    """An invertible map between a fixed and a moving grid.

    The `warp` methods go from the moving image to the fixed one, or the other way with `inverse=True`. For a
    tensor they return a tensor on the same device, and for anything else a NumPy array. An array or raster
    image is taken to lie on the grid that the warp starts from. An image with world coordinates may lie on
    any grid that overlaps that one.
    """

    transform: Transform = field(repr=False)
    fixed_grid: Grid
    moving_grid: Grid
    image_names: ClassVar = "the fixed image", "the moving image"

    @cached_property
    def forward(self) -> Tensor:
        """The displacement `(D, *grid)` on the fixed grid, in voxels: moving(x + forward(x)) ≈ fixed(x).

        Its components are in array order, `(y, x)` or `(z, y, x)`.
        """
        return self.transform.compute_displacement()[0]

    @cached_property
    def inverse(self) -> Tensor:
        """The inverse of `forward`, with the same grid and units: fixed(x + inverse(x)) ≈ moving(x)."""
        return self.transform.compute_displacement(inverse=True)[0]

    @property
    def affine(self) -> np.ndarray:
        """The global part of the map: `(4, 4)`, from the fixed image to the moving one, in LPS millimetres.

        `forward` and `inverse` include it. Without a global alignment it is the identity.
        """
        _, affine = split_affine(self.transform)
        if affine is None:
            return np.eye(4)
        return convert_affine_to_world(affine.matrices[0].numpy(force=True), self.fixed_grid.get_world_axes())

    @overload
    def warp(
        self,
        image: Tensor | TensorImage,
        *,
        interpolation: Interpolation = ...,
        **options: Unpack[_WarpKeywords],
    ) -> Tensor: ...
    @overload
    def warp(
        self,
        image: str | os.PathLike | Image | Cine | np.ndarray,
        *,
        interpolation: Interpolation = ...,
        **options: Unpack[_WarpKeywords],
    ) -> np.ndarray: ...
    def warp(
        self,
        image: Source | Cine,
        *,
        inverse: bool = False,
        interpolation: Interpolation = "linear",
        fill_value: float = 0,
        channel_axis: int | None = None,
    ) -> np.ndarray | Tensor:
        """Warp an image, or each of its frames or channels.

        Args:
            image: Anything that `register` takes, aligned with the moving image. It may also be a 4D file, a
                cine, or an array with further leading axes or one trailing axis.
            inverse: Warp an image that is aligned with the fixed one onto the moving grid instead.
            interpolation: "linear", or "cubic" for cubic convolution, which is sharper but can overshoot.
            fill_value: The value where the image has no data.
            channel_axis: The axis of an array's channels. By default its shape identifies that.

        Returns:
            The image on the fixed grid, or with `inverse` on the moving grid. Frames come first, and an
                array's channels stay on their axis. It is float64 if `image` is, and otherwise float32.

        Raises:
            InputError: `image` has the wrong shape, does not overlap its grid, or is a malformed file.
            OSError: The file cannot be opened.
        """
        validate_choice("interpolation", interpolation, tuple(INTERPOLATORS))
        source = resolve_source(image, "image", labels=False)
        data, grid = self._attach_source(source, inverse=inverse, labels=False, channel_axis=channel_axis)
        attached = TensorImage(_to_floating_point(data), grid)
        warped = self._sample_image(
            attached, INTERPOLATORS[interpolation], inverse=inverse, fill_value=fill_value
        )
        return _convert_like(_restore_channel_axis(warped, source, grid, channel_axis), image)

    @overload
    def warp_labels(self, labels: Tensor | TensorImage, **options: Unpack[_WarpKeywords]) -> Tensor: ...
    @overload
    def warp_labels(
        self, labels: str | os.PathLike | Image | Cine | np.ndarray, **options: Unpack[_WarpKeywords]
    ) -> np.ndarray: ...
    def warp_labels(
        self,
        labels: Source | Cine,
        *,
        inverse: bool = False,
        fill_value: float = 0,
        channel_axis: int | None = None,
    ) -> np.ndarray | Tensor:
        """Warp a label map. Each voxel gets the label whose linearly interpolated mask is largest there.

        Args:
            labels: As the `image` of `warp`. If their header is blank, they are matched to their image voxel
                for voxel, with a warning.
            inverse: Warp labels that are aligned with the fixed image onto the moving grid instead.
            fill_value: The value where the labels have no data.
            channel_axis: As for `warp`.

        Returns:
            The labels on the fixed grid, or with `inverse` on the moving grid. They keep their values and
                type.

        Raises:
            InputError: `labels` has the wrong shape, lies outside its image, has a blank header and fits the
                image better flipped, or is a malformed file.
            OSError: The file cannot be opened.
        """
        source = resolve_source(labels, "labels", labels=True)
        attached = self._attach_source(source, inverse=inverse, labels=True, channel_axis=channel_axis)
        warped = self._sample_image(
            attached, _interpolate_label_channels, inverse=inverse, fill_value=fill_value
        )
        return _convert_like(_restore_channel_axis(warped, source, attached.grid, channel_axis), labels)

    @overload
    def warp_points(self, points: Tensor, *, inverse: bool = False) -> Tensor: ...
    @overload
    def warp_points(self, points: np.ndarray | list, *, inverse: bool = False) -> np.ndarray: ...
    def warp_points(
        self, points: np.ndarray | Tensor | list, *, inverse: bool = False
    ) -> np.ndarray | Tensor:
        """Map points of the moving image to their matches in the fixed one, as `warp` moves an image.

        Args:
            points: `(N, D)` voxel coordinates of the moving grid, in array order. They may lie outside it.
            inverse: Map from the fixed image to the moving one instead.

        Returns:
            `(N, D)` voxel coordinates of the fixed grid, or with `inverse` of the moving grid. They are
                float64 if `points` are, and otherwise float32.

        Raises:
            InputError: `points` has another shape, or does not hold real numbers.
        """
        source_grid, destination_grid = self.get_grids(inverse=inverse)
        dimension = len(source_grid.shape)
        coordinates = _to_floating_point(convert_to_tensor(points, "points")).to(self.forward.device)
        if coordinates.ndim != 2 or coordinates.shape[1] != dimension:
            raise InputError(f"points must have the shape (N, {dimension}), not {tuple(coordinates.shape)}")
        coordinates = apply_voxel_map(compute_voxel_map(source_grid, self.fixed_grid), coordinates.T)
        # An image is sampled at T(x), so its features move by the inverse of T.
        coordinates = _map_points(self.transform, coordinates, inverse=not inverse)
        coordinates = apply_voxel_map(compute_voxel_map(self.fixed_grid, destination_grid), coordinates)
        return _convert_like(coordinates.T, points)

    def get_grids(self, *, inverse: bool = False) -> tuple[Grid, Grid]:
        """Return the grids between which the `warp` methods go.

        Args:
            inverse: As for `warp`.

        Returns:
            The source grid and the destination grid: moving then fixed, or with `inverse` the reverse.
        """
        return (self.fixed_grid, self.moving_grid) if inverse else (self.moving_grid, self.fixed_grid)

    def _get_displacement(self, *, inverse: bool) -> Tensor:
        return self.inverse if inverse else self.forward

    def _get_image(self, *, is_fixed: bool) -> Tensor | None:
        """Return the fixed or the moving image, if it is available."""
        return None

    def _attach_source(
        self, source: LoadedSource, *, inverse: bool, labels: bool, channel_axis: int | None
    ) -> TensorImage:
        """Establish where `source` lies on the grid that the warp starts from."""
        grid, _ = self.get_grids(inverse=inverse)
        name = "labels" if labels else "image"
        reference_name = self.image_names[0 if inverse else 1]
        image = read_channels(source, grid, name, channel_axis)
        if not labels:
            image = replace_lost_header(image, grid, name, reference_name)
            return assign_geometry(image, grid, name, reference_name)
        get_image = partial(self._get_image, is_fixed=inverse)
        attached = attach_labels(image, grid, get_image, name=name, reference_name=reference_name)
        return attached.issue_warning().image

    def _sample_image(
        self, image: TensorImage, interpolate: Interpolator, *, inverse: bool, fill_value: float
    ) -> Tensor:
        _, destination_grid = self.get_grids(inverse=inverse)
        displacement = self._get_displacement(inverse=inverse)
        data = image.data.to(displacement.device)
        _check_fill_value(fill_value, data.dtype)
        _, affine = split_affine(self.transform)
        if isinstance(self.transform, AffineTransform):
            affine = self.transform
        is_on_grid = image.grid == destination_grid == self.fixed_grid
        if interpolate is interpolate_linear and is_on_grid and affine is None:
            return warp_on_grid(data, displacement)
        points, has_data = compute_sample_points(
            displacement,
            partial(_map_points, self.transform, inverse=inverse),
            self.fixed_grid,
            destination_grid,
            image.grid,
            map_globally=None if affine is None else partial(_map_points, affine, inverse=inverse),
        )
        values = interpolate(data, points)
        return values if has_data is None else values.where(has_data, values.new_full((), fill_value))


def _map_points(transform: Transform, points: Tensor, *, inverse: bool) -> Tensor:
    return transform.map_points(points[None], inverse=inverse)[0]


def _interpolate_label_channels(labels: Tensor, points: Tensor) -> Tensor:
    dimension = len(points)
    channels = [interpolate_labels(x, points) for x in labels.reshape(-1, *labels.shape[-dimension:])]
    return torch.stack(channels).view(*labels.shape[:-dimension], *points.shape[1:])


def _check_fill_value(fill_value: float, dtype: torch.dtype) -> None:
    if not isinstance(fill_value, Real):
        raise InputError(f"fill_value must be a number, not {fill_value!r}")
    if dtype.is_floating_point:
        if torch.finfo(dtype).max < abs(fill_value) < math.inf:
            raise InputError(f"fill_value={fill_value!r} is beyond the range of {dtype}")
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not low <= fill_value <= high or fill_value % 1:
            raise InputError(f"fill_value={fill_value!r} is not a value of the labels' type, {dtype}")


def _restore_channel_axis(warped: Tensor, source: object, grid: Grid, channel_axis: int | None) -> Tensor:
    if not isinstance(source, np.ndarray | Tensor):
        return warped
    return warped.movedim(0, find_channel_axis(source.shape, grid, channel_axis) or 0)


def _to_floating_point(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _convert_like(values: Tensor, argument: object) -> np.ndarray | Tensor:
    """Return `values` on the device of `argument` if that is a tensor, and otherwise as a NumPy array."""
    if isinstance(argument, TensorImage):
        return values
    return values.to(argument.device) if isinstance(argument, Tensor) else values.numpy(force=True)
