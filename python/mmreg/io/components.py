"""Interprets the components of a voxel: as a colour, as the layers of a segmentation, or as frames."""

import re
import warnings
from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from mmreg.core.errors import InputError

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)  # of red, green and blue in ITU-R BT.601
RGB_KINDS = "rgb-color", "rgba-color", "3-color", "4-color"
SEGMENT_KEY_PATTERN = re.compile(r"Segment(\d+)_\w+")


class ComponentKind(Enum):
    """What the components of a voxel are."""

    FRAMES = auto()
    COLOR = auto()
    LAYERS = auto()


def classify_components(
    count: int, dtype: np.dtype, stated_kind: str = "vector", metadata: Mapping[str, str] | None = None
) -> ComponentKind:
    """Return what the components of a voxel are.

    Args:
        count: The number of components.
        dtype: Their type.
        stated_kind: The header's name for them, in NRRD's terms. ITK writes "vector" for colours and frames.
        metadata: The header's keys and values, which may describe 3D Slicer's segments.

    Raises:
        InputError: They are complex numbers, tensors, displacements or colours other than RGB.
    """
    kind = stated_kind.lower()
    if count == 1 or kind in ("time", "domain", "space"):
        return ComponentKind.FRAMES
    if any(map(SEGMENT_KEY_PATTERN.fullmatch, metadata or {})):
        return ComponentKind.LAYERS
    if kind in RGB_KINDS and count in (3, 4):
        return ComponentKind.COLOR
    if kind.endswith(("color", "matrix", "complex", "quaternion", "displacement")):
        raise InputError(f"its voxels are of the kind {stated_kind}, not real numbers or RGB colours")
    if kind in ("list", "???", "none"):
        return ComponentKind.FRAMES
    return ComponentKind.COLOR if count in (3, 4) and dtype == np.uint8 else ComponentKind.FRAMES


def count_component_frames(frame_count: int, component_count: int, kind: ComponentKind) -> int:
    """Return the number of frames of `convert_components`, for `frame_count` along a time axis.

    Raises:
        InputError: Both the time axis and the components would be frames.
    """
    if kind in (ComponentKind.COLOR, ComponentKind.LAYERS):
        return frame_count
    if frame_count > 1 and component_count > 1:
        raise InputError(
            f"it has {frame_count} frames of {component_count} components each; save one component as a file"
        )
    return frame_count * component_count


def convert_components(
    data: np.ndarray, kind: ComponentKind, metadata: Mapping[str, str] | None = None, *, labels: bool
) -> np.ndarray:
    """Return `data`, `(frames, *shape, components)`, as contiguous `(frames, *shape)` in native byte order.

    Raises:
        InputError: The values are not real numbers, or are colours with `labels`, or overlapping segments.
    """
    if data.dtype.kind not in "biuf":
        raise InputError(f"its voxels are of type {data.dtype}, not real numbers")
    components = np.moveaxis(data, -1, 0)
    if kind is ComponentKind.COLOR:
        frames = convert_to_grayscale(data, labels=labels)
    elif kind is ComponentKind.LAYERS:
        frames = _merge_layers(components, metadata or {})
    else:
        frames = components.reshape(-1, *data.shape[1:-1])
    return np.require(frames, frames.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE"])


def convert_to_grayscale(colors: np.ndarray, *, labels: bool) -> np.ndarray:
    """Return the luma of RGB or RGBA on the last axis, or the stored values if every colour is grey.

    Raises:
        InputError: `labels` is true, and a colour is not grey.
    """
    rgb = colors[..., :3]
    if (rgb == rgb[..., :1]).all():
        return rgb[..., 0].copy()
    if labels:
        raise InputError("it is in colour; labels and masks must be greyscale or have a palette")
    return rgb @ LUMA_WEIGHTS


def _merge_layers(layers: np.ndarray, metadata: Mapping[str, str]) -> np.ndarray:
    """Return the layers of a segmentation from 3D Slicer, `(layers, ...)`, as one label image.

    Segments keep their label values if those differ. Otherwise they are numbered from 1 in Slicer's order,
    as its own export does, with a warning.

    Raises:
        InputError: Segments overlap.
    """
    names = _list_segments(layers, metadata)
    label_values = [value for _, value in names]
    has_distinct_values = len(set(label_values)) == len(label_values)
    if not has_distinct_values:
        label_values = list(range(1, len(names) + 1))
    merged = np.zeros(layers.shape[1:], np.promote_types(layers.dtype, np.min_scalar_type(len(names))))
    names_by_label = dict(zip(label_values, names.values(), strict=True))
    for (layer_index, value), label in zip(names, label_values, strict=True):
        is_inside = layers[layer_index] == value
        if other_label := merged[is_inside].max(initial=0):
            raise InputError(
                f"its segments {names_by_label[other_label]!r} and {names_by_label[label]!r} overlap, so its "
                "layers cannot be merged; remove the overlap, or export a label map from 3D Slicer"
            )
        merged[is_inside] = label
    if not has_distinct_values:
        numbering = ", ".join(f"{label} is {name!r}" for label, name in names_by_label.items())
        warnings.warn(f"the layers of a segmentation share label values, so {numbering}", stacklevel=2)
    return merged


def _list_segments(layers: np.ndarray, metadata: Mapping[str, str]) -> dict[tuple[int, int], str]:
    """Return the name of each segment by its layer and label value, including any that `metadata` omits."""
    names = {}
    for index in sorted({int(match[1]) for match in map(SEGMENT_KEY_PATTERN.fullmatch, metadata) if match}):
        # Before Slicer 4.11, each segment had its own layer and the value 1.
        layer_index = int(metadata.get(f"Segment{index}_Layer", index))
        value = int(metadata.get(f"Segment{index}_LabelValue", 1))
        if not 0 <= layer_index < len(layers):
            raise InputError(
                f"its segment {index} is in layer {layer_index}, but it has {len(layers)} layers"
            )
        names[layer_index, value] = metadata.get(f"Segment{index}_Name", f"Segment{index}")
    for layer_index, layer in enumerate(layers):
        for value in np.unique(layer[layer != 0]).tolist():
            names.setdefault((layer_index, value), f"value {value} of layer {layer_index}")
    return names
