"""Converts the images of SimpleITK, nibabel, ANTsPy and MONAI, with their geometry.

Each is recognised by its attributes, so a library is imported only for its own objects.
"""

import math
from typing import Any

import numpy as np

from mmreg.core.errors import InputError
from mmreg.core.image import Cine, check_cine_size
from mmreg.io.components import ComponentKind, classify_components, convert_components, count_component_frames
from mmreg.io.geometry import RAS_LPS_SIGNS, make_grid, make_itk_grid

SIMPLEITK_ATTRIBUTES = "GetDirection", "GetPixelID"
NIBABEL_ATTRIBUTES = "dataobj", "affine", "header"
ANTS_ATTRIBUTES = "spacing", "origin", "direction", "numpy"


def is_foreign_image(source: object) -> bool:
    """Return whether `source` is an image of SimpleITK, nibabel or ANTsPy. A `MetaTensor` may be a batch."""
    return any(
        _has_attributes(source, *x) for x in (SIMPLEITK_ATTRIBUTES, NIBABEL_ATTRIBUTES, ANTS_ATTRIBUTES)
    )


def convert_foreign_image(source: object, *, labels: bool = False) -> Cine | None:
    """Return another library's image as `read_cine` would return its file, or None for any other object.

    Args:
        source: Any object. A `MetaTensor` that has only the default identity affine gives None.
        labels: Whether the values are labels or a mask, for which colour is rejected.

    Returns:
        A copy of the data, on the CPU. A 2D or 3D image gives one frame, and a fourth axis or channels give
            several.

    Raises:
        InputError: The axes are sheared, the voxels are not real numbers, or the size is over the limit.
    """
    if _has_attributes(source, *SIMPLEITK_ATTRIBUTES):
        from mmreg.io.itk import convert_simpleitk_image

        return convert_simpleitk_image(source, labels=labels)  # type: ignore[arg-type]
    if _has_attributes(source, *NIBABEL_ATTRIBUTES):
        from mmreg.io.nifti import convert_nibabel_image

        return convert_nibabel_image(source, labels=labels)
    if _has_attributes(source, *ANTS_ATTRIBUTES):
        return _convert_ants_image(source, labels=labels)
    if _has_attributes(source, "affine", "meta", "detach"):
        return _convert_meta_tensor(source, labels=labels)
    return None


def _has_attributes(source: object, *names: str) -> bool:
    return all(hasattr(source, name) for name in names)


def _convert_ants_image(image: Any, *, labels: bool) -> Cine:
    """Convert an `ANTsImage`, whose array is (x, y, z, t, components) without the axes that it lacks."""
    data = image.numpy()  # a copy
    dimension = len(image.spacing)
    size = data.shape[:dimension]
    grid = make_itk_grid(size, image.spacing, image.direction, image.origin)
    count = math.prod(data.shape[dimension:])
    # ANTsPy converts every file to float32, so only the values show that components were bytes of a colour.
    has_byte_values = count > 1 and np.isin(data, np.arange(256)).all()
    kind = classify_components(count, np.dtype(np.uint8) if has_byte_values else data.dtype)
    check_cine_size(count_component_frames(math.prod(size[3:]), count, kind), grid)
    data = np.moveaxis(data.T.reshape(count, -1, *grid.shape), 0, -1)
    return Cine(convert_components(data, kind, labels=labels), grid)


def _convert_meta_tensor(tensor: Any, *, labels: bool) -> Cine | None:
    """Convert a `MetaTensor`, whose spatial axes are (x, y, z)."""
    affines = np.array(tensor.affine.tolist())
    is_from_file = "spatial_shape" in tensor.meta  # then its axes are (x, y, z), whatever its affine
    if not is_from_file and (affines == np.eye(affines.shape[-1])).all():
        return None
    if affines.ndim == 3:  # from a data loader, which adds a batch axis
        if len(tensor) > 1:
            raise InputError(f"it is a batch of {len(tensor)} images, each with an affine; pass one of them")
        tensor = tensor[0]
    affine = affines.reshape(affines.shape[-2:])
    world_affine = affine[:-1][:3]
    if tensor.meta.get("space") != "LPS":
        world_affine = RAS_LPS_SIGNS[: len(world_affine)] * world_affine
    channels = _move_channels_first(tensor, world_dimension=len(world_affine))
    grid = make_grid(channels.shape[1:], world_affine[:, :-1][:, :3], world_affine[:, -1])
    check_cine_size(len(channels), grid)
    channels = channels.detach().cpu()
    if channels.is_floating_point() and channels.element_size() < 4:
        channels = channels.float()  # NumPy has no bfloat16
    data = np.array(channels.numpy().T)[None]
    return Cine(convert_components(data, ComponentKind.FRAMES, labels=labels), grid)


def _move_channels_first(tensor: Any, world_dimension: int) -> Any:
    """Return a `MetaTensor` as (channels, x, y) or (channels, x, y, z)."""
    file_shape = tuple(np.ravel(tensor.meta.get("spatial_shape", ())).tolist())[:3]
    if tensor.ndim == 5:  # NIfTI's components keep a time axis of length 1, which follows the spatial axes
        tensor = tensor.squeeze(3 if tensor.shape[:3] == file_shape else 4)
    shape = tuple(tensor.shape)
    if len(shape) == 2 or shape == file_shape:
        channels = tensor[None]
    elif shape[:-1] == file_shape and shape[1:] != file_shape:  # from LoadImage, without EnsureChannelFirst
        channels = tensor.movedim(-1, 0)
    elif len(shape) == 3 and shape[0] > 1 and world_dimension == 3 and len(file_shape) != 2:
        channels = tensor[None]
    else:
        channels = tensor
    if channels.ndim not in (3, 4):
        raise InputError(f"its shape is {shape}, not (x, y) or (x, y, z) after an optional axis of channels")
    return channels
