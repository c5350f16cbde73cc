"""Reads a pair with channels, label maps or an incompressible region, and puts those on the fixed grid."""

from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid
from mmreg.core.guides import Guides
from mmreg.core.image import Cine
from mmreg.core.interpolation import interpolate_linear
from mmreg.io.labels import attach_labels
from mmreg.io.sources import Source, Spacing, TensorImage, convert_to_tensor, resolve_source
from mmreg.registration.deformation import Deformation
from mmreg.registration.inputs import Pair, PairGuides, read_mask, read_pair

MAX_CODE_LENGTH = 8  # channels of a label map in the loss


class GuideSources(NamedTuple):
    """The arguments of `register` with these names, for one pair."""

    fixed_labels: Source | None = None
    moving_labels: Source | None = None
    incompressible: Source | None = None
    channel_axis: int | None = None


def read_guided_pair(
    fixed: Source | Cine, moving: Source | Cine, mask: Source | None, spacing: Spacing, sources: GuideSources
) -> Pair:
    """As `read_pair`. Of several channels, the pair's images are the first principal component."""
    channels = None
    if sources.channel_axis is None:
        pair = read_pair(fixed, moving, mask, spacing)
    else:
        pair, channels = _read_channel_pair(fixed, moving, mask, spacing, sources.channel_axis)
    labels = _read_label_codes(sources.fixed_labels, sources.moving_labels, pair)
    incompressible = None
    if sources.incompressible is not None:
        incompressible = read_mask(sources.incompressible, pair.fixed, "incompressible")
    if channels is None and labels is None and incompressible is None:
        return pair
    return replace(pair, guides=PairGuides(channels, labels, incompressible))


def resample_guides(pair: Pair) -> Guides:
    """Return the guides of a pair that has some, on its fixed grid and without a batch axis."""
    assert pair.guides is not None
    channels, labels, incompressible, transform = pair.guides
    grid = pair.fixed.grid
    device = pair.fixed.data.device

    def join_images(fixed: TensorImage, moving: TensorImage, fill_value: float) -> Tensor:
        if transform is None:
            aligned = moving.resample_to_grid(grid, interpolate_linear, fill_value)
        else:
            deformation = Deformation(transform=transform, fixed_grid=grid, moving_grid=pair.moving.grid)
            aligned = deformation.warp(moving, fill_value=fill_value)
        images = fixed.resample_to_grid(grid, interpolate_linear, fill_value), aligned
        return torch.cat([image.to(device).reshape(-1, *grid.shape) for image in images])

    return Guides(
        channels=None if channels is None else join_images(*channels, torch.nan),
        labels=None if labels is None else join_images(*labels, 0),
        incompressible=None if incompressible is None else incompressible[None].to(device, torch.float32),
    )


def _read_channel_pair(
    fixed: Source | Cine, moving: Source | Cine, mask: Source | None, spacing: Spacing, channel_axis: int
) -> tuple[Pair, tuple[TensorImage, TensorImage] | None]:
    """Return the pair, and the channels of its two images if there are several."""
    if isinstance(channel_axis, bool) or not isinstance(channel_axis, Integral):
        raise InputError(f"channel_axis must be an integer or None, not {channel_axis!r}")
    fixed_data, fixed_grid = _read_channels(fixed, "fixed", channel_axis)
    moving_data, moving_grid = _read_channels(moving, "moving", channel_axis)
    if len(fixed_data) != len(moving_data):
        raise InputError(f"fixed has {len(fixed_data)} channels, but moving has {len(moving_data)}")
    if len(fixed_data) == 1:
        images = TensorImage(fixed_data[0], fixed_grid), TensorImage(moving_data[0], moving_grid)
        return read_pair(*images, mask, spacing), None
    standardized = [_standardize_channels(data) for data in (fixed_data, moving_data)]
    samples = standardized[0].nan_to_num(0, 0, 0).double()
    component = torch.linalg.eigh((samples @ samples.T).cpu()).eigenvectors[:, -1]
    component = component.float() * component[component.abs().argmax()].sign()
    fixed_image, moving_image = (
        TensorImage((component.to(values.device)[:, None] * values).sum(0).view(grid.shape), grid)
        for values, grid in zip(standardized, (fixed_grid, moving_grid), strict=True)
    )
    pair = read_pair(fixed_image, moving_image, mask, spacing)
    return pair, (
        TensorImage(fixed_data.view(-1, *pair.fixed.grid.shape), pair.fixed.grid),
        TensorImage(moving_data.view(-1, *pair.moving.grid.shape), pair.moving.grid),
    )


def _read_channels(source: Source | Cine, name: str, channel_axis: int) -> TensorImage:
    """Return a float32 copy, `(C, *grid)`. A file's channels are its frames, whatever `channel_axis` is."""
    loaded = resolve_source(source, name, labels=False)
    if isinstance(loaded, Cine):
        data = convert_to_tensor(loaded.data, name)
        grid = loaded.grid
    elif isinstance(loaded, np.ndarray | Tensor | list):
        data = convert_to_tensor(loaded, name)
        if data.ndim not in (3, 4) or not -data.ndim <= channel_axis < data.ndim or not data.numel():
            raise InputError(
                f"with channel_axis={channel_axis}, {name} must have that axis and 2 or 3 others, none "
                f"of them empty, not the shape {tuple(data.shape)}"
            )
        data = data.movedim(channel_axis, 0)
        with prefix_errors(name):
            grid = Grid(tuple(data.shape[1:]), (1.0,) * (data.ndim - 1))
    else:
        raise InputError(
            f"with channel_axis, {name} must be an array, or a file whose frames are the channels, but it is "
            "one image; a colour file is read as greyscale"
        )
    return TensorImage(
        data.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format), grid
    )


def _standardize_channels(data: Tensor) -> Tensor:
    """Return `(C, voxels)` with a mean of 0 and a mean absolute value of 1, or zeros for a constant."""
    values = data.flatten(1)
    values = values.where(values.isfinite(), torch.nan)
    deviations = values - values.nanmean(1, keepdim=True, dtype=torch.float64).float()
    scales = deviations.abs().nanmean(1, keepdim=True)
    return deviations / scales.where(scales > 0, 1)


def _read_label_codes(
    fixed_labels: Source | None, moving_labels: Source | None, pair: Pair
) -> tuple[TensorImage, TensorImage] | None:
    """Return `(L, *grid)` for each map: a unit vector for each label that both have, and 0 for any other."""
    if fixed_labels is None and moving_labels is None:
        return None
    if fixed_labels is None or moving_labels is None:
        missing_name = "fixed_labels" if fixed_labels is None else "moving_labels"
        raise InputError(
            f"fixed_labels and moving_labels guide the fit together, but {missing_name} is missing"
        )
    fixed = _read_labels(fixed_labels, pair.fixed, "fixed")
    moving = _read_labels(moving_labels, pair.moving, "moving")
    fixed_values, moving_values = (x.data.unique().cpu() for x in (fixed, moving))
    values = fixed_values[torch.isin(fixed_values, moving_values) & (fixed_values != 0)]
    if not len(values):
        raise InputError("fixed_labels and moving_labels have no label other than 0 in common")
    codes = _make_codes(len(values))

    def encode_labels(labels: TensorImage) -> TensorImage:
        device_values = values.to(labels.data.device)
        indices = torch.searchsorted(device_values, labels.data).clamp_(max=len(values) - 1)
        is_common = device_values[indices] == labels.data
        return TensorImage(codes.to(indices.device)[:, indices] * is_common, labels.grid)

    return encode_labels(fixed), encode_labels(moving)


def _read_labels(source: Source, image: TensorImage, role: str) -> TensorImage:
    name = f"{role}_labels"
    attached = attach_labels(source, image.grid, image.data, name=name, reference_name=f"the {role} image")
    data, grid = attached.issue_warning().image
    if data.is_floating_point() and not (data.frac() == 0).all():
        raise InputError(f"{name} must hold integers; pass probabilities as channels, with channel_axis")
    return TensorImage(data.long().contiguous(), grid)


def _make_codes(label_count: int) -> Tensor:
    """Return `(L, labels)`: one-hot vectors, or for many labels unit vectors in pseudorandom directions."""
    if label_count <= MAX_CODE_LENGTH:
        return torch.eye(label_count, dtype=torch.float32, device="cpu")
    vectors = np.random.RandomState(0).standard_normal((label_count, MAX_CODE_LENGTH)).T  # a frozen stream
    return torch.from_numpy(vectors / np.linalg.norm(vectors, axis=0)).float()
