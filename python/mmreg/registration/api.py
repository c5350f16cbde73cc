"""Registers pairs of images: the package's main entry points."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from mmreg.config.settings import Settings, SolverKeywords
from mmreg.core.errors import InputError
from mmreg.io.sources import Source, Spacing
from mmreg.losses.autograd import LossFunction
from mmreg.losses.penalty import PenaltyFunction
from mmreg.registration.groups import Progress, register_pairs
from mmreg.registration.guides import GuideSources, read_guided_pair
from mmreg.registration.initial_transform import TransformSource, attach_initial_transform
from mmreg.registration.inputs import Pair, is_single_image, prefix_pair_errors
from mmreg.registration.result import Result
from mmreg.registration.stacks import read_pairs

Sources = Iterable[Source] | np.ndarray | Tensor
OptionalSources = Sequence[Source | None] | np.ndarray | Tensor | None


def register(
    fixed: Source,
    moving: Source,
    spacing: Spacing = None,
    *,
    mask: Source | None = None,
    fixed_labels: Source | None = None,
    moving_labels: Source | None = None,
    incompressible: Source | None = None,
    channel_axis: int | None = None,
    initial_transform: TransformSource | None = None,
    method: str | None = None,
    loss: str | LossFunction | None = None,
    penalty: PenaltyFunction | None = None,
    settings: Settings | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
    **options: Unpack[SolverKeywords],
) -> Result:
    """Find the fold-free map that brings `moving` onto `fixed`: a global alignment, and a deformation.

    Args:
        fixed: A path, an image from `read_image`, SimpleITK, nibabel, ANTsPy or MONAI, or an array or tensor
            `(y, x)` or `(z, y, x)`. It may have any real type, and be in raw scanner units.
        moving: Likewise. An array must have the shape of `fixed`, and a file may lie on any grid.
        spacing: The voxel size in millimetres of arrays, raster images and files with a blank header: one
            number, or one for each array axis. The default is 1.
        mask: An image on the fixed one. Only its non-zero voxels count in the loss.
        fixed_labels: A label map on the fixed image. With `moving_labels`, the overlap of each label that
            both have, other than 0, becomes part of the loss.
        moving_labels: A label map on the moving image.
        incompressible: An image on the fixed one. Where it is not 0, the Jacobian determinant is 1.
        channel_axis: The axis of the arrays `fixed` and `moving` that holds their channels. Those of a file
            are its frames. The loss is the mean over the channels, each normalised separately.
        initial_transform: Where to start: a `Result`, a result directory, or an ITK file with a linear
            transform from the fixed image to the moving one. The new result includes it.
        method: "direct", the default, "unet" or "siren".
        loss: None chooses "mse+lncc", or "mi+mind" if the contrasts differ, and `settings.loss` of the result
            says which. Otherwise a name, or a differentiable function `(warped, target)` that returns `(B,)`,
            lower for a better match. Its arguments are `(B, 1, *grid)` in [0, 1], on the grid of the current
            pyramid level, and 0 outside the mask. Its values for the two directions are averaged. It is
            called with autocast disabled, and under `torch.no_grad` where only its value is needed. Its
            exceptions propagate, except that a batch which runs out of GPU memory is retried in halves.
        penalty: A differentiable function `(displacement)` that returns `(B,)`, added to the loss. Its
            argument is the forward displacement `(B, D, *grid)`, on the fixed grid and in its voxels. With
            `slices=True`, each slice is an item of the batch. It is called as `loss` is.
        settings: Settings to start from. `method`, `loss` and `options` override its fields.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        progress: Called with the fraction done, from 0 to 1.
        **options: The other fields of `Settings`. `alignment` selects the global stage: "auto", the default,
            "none", "translation", "rigid" or "affine". `deformable=False` stops after it.

    Returns:
        The deformation. Its fields are on the CPU, unless `fixed` is a tensor on a GPU.

    Raises:
        InputError: An argument, a setting or a file's content is invalid.
        OSError: A file cannot be opened.
        MemoryError: The pair does not fit the GPU.
        FloatingPointError: `loss` or `penalty` has a value or a gradient that is not finite.

    Warns:
        UserWarning: The result has `flags`, or a blank header was ignored.
    """
    (result,) = register_batch(
        [fixed],
        [moving],
        [spacing],
        mask=[mask],
        fixed_labels=[fixed_labels],
        moving_labels=[moving_labels],
        incompressible=[incompressible],
        channel_axis=channel_axis,
        initial_transform=[initial_transform],
        method=method,
        loss=loss,
        penalty=penalty,
        settings=settings,
        device=device,
        progress=progress,
        **options,
    )
    return result


def register_batch(
    fixed: Sources,
    moving: Sources,
    spacing: Spacing | Sequence[Spacing] = None,
    *,
    mask: OptionalSources = None,
    fixed_labels: OptionalSources = None,
    moving_labels: OptionalSources = None,
    incompressible: OptionalSources = None,
    channel_axis: int | None = None,
    initial_transform: TransformSource | Sequence[TransformSource | None] | None = None,
    method: str | None = None,
    loss: str | LossFunction | None = None,
    penalty: PenaltyFunction | None = None,
    settings: Settings | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
    **options: Unpack[SolverKeywords],
) -> list[Result]:
    """Register many pairs. They are fitted in batches, which on a GPU may mix shapes and spacings.

    Every pair is read and validated before any is fitted, so all are in memory at once. The errors are those
    of `register`, and an `InputError` about one of several pairs starts with its index.

    Args:
        fixed: `(B, *grid)`, or an iterable of images of any sizes, each as for `register`.
        moving: Likewise, with as many images.
        spacing: One spacing for all pairs, or a sequence with a tuple or None for each.
        mask: A mask or None for each pair.
        fixed_labels: A label map or None for each pair, as for `register`.
        moving_labels: Likewise.
        incompressible: A mask or None for each pair, as for `register`.
        channel_axis: As for `register`: an axis of each image, which does not count the batch's.
        initial_transform: One for all pairs, as for `register`, or a sequence with one or None for each.
        method: As for `register`.
        loss: As for `register`. A function is called on any subset of the pairs, and must not mix them.
        penalty: Likewise.
        settings: As for `register`.
        device: As for `register`.
        progress: Called with the fraction done of all pairs.
        **options: The other fields of `Settings`.

    Returns:
        A result for each pair, in the same order.
    """
    optional_images = {
        "mask": mask,
        "fixed_labels": fixed_labels,
        "moving_labels": moving_labels,
        "incompressible": incompressible,
    }
    pairs = _read_pairs(fixed, moving, optional_images, spacing, channel_axis)
    if initial_transform is not None:
        pairs = _attach_initial_transforms(pairs, initial_transform)
    results = register_pairs(
        pairs,
        method=method,
        loss=loss,
        penalty=penalty,
        settings=settings,
        device=device,
        progress=progress,
        **options,
    )
    _warn_of_flags(results)
    return results


def _read_pairs(
    fixed: Any, moving: Any, optional_images: dict[str, Any], spacing: Any, channel_axis: int | None
) -> Iterator[Pair]:
    """Read and validate every pair of the arguments of `register_batch`."""
    for name, batch in {"fixed": fixed, "moving": moving, **optional_images}.items():
        if is_single_image(batch):
            raise InputError(f"{name} must be a batch or a sequence of images; for one pair, use register")
    fixed = list(fixed)
    is_per_pair = _is_sequence(spacing) and any(item is None or _is_sequence(item) for item in spacing)
    columns = {
        "moving": list(moving),
        **{name: [None] * len(fixed) if x is None else list(x) for name, x in optional_images.items()},
        "spacing": spacing if is_per_pair else [spacing] * len(fixed),
    }
    for name, column in columns.items():
        if len(column) != len(fixed):
            raise InputError(f"fixed has {len(fixed)} images, but {name} has {len(column)} entries")
    moving, masks, *guide_columns, spacings = columns.values()
    rows = list(zip(fixed, moving, masks, spacings, strict=True))
    if channel_axis is None and all(source is None for column in guide_columns for source in column):
        yield from read_pairs(rows)
        return
    for index, (row, sources) in enumerate(zip(rows, zip(*guide_columns, strict=True), strict=True)):
        with prefix_pair_errors(index, len(rows)):
            pair = read_guided_pair(*row, GuideSources._make([*sources, channel_axis]))
        yield pair


def _attach_initial_transforms(unread_pairs: Iterable[Pair], sources: Any) -> Iterator[Pair]:
    pairs = list(unread_pairs)
    if not isinstance(sources, list | tuple):
        sources = [sources] * len(pairs)
    if len(sources) != len(pairs):
        raise InputError(f"fixed has {len(pairs)} images, but initial_transform has {len(sources)} entries")
    for index, (pair, source) in enumerate(zip(pairs, sources, strict=True)):
        with prefix_pair_errors(index, len(pairs)):
            attached = attach_initial_transform(pair, source)
        yield attached


def _warn_of_flags(results: Sequence[Result]) -> None:
    """Issue one warning if any result is flagged."""
    indices = [index for index, result in enumerate(results) if result.flags]
    if not indices:
        return
    message = results[indices[0]].describe_flags()
    if len(results) > 1:
        message = f"{len(indices)} of {len(results)} results have flags. For pair {indices[0]}: {message}"
    warnings.warn(message, stacklevel=1, skip_file_prefixes=(os.path.dirname(__file__),))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0
