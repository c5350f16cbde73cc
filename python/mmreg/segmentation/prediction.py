"""Runs a segmentation network on slices: over the whole field of view, or on a patch about the heart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmreg.core.device import use_standard_defaults
from mmreg.core.errors import InputError
from mmreg.models.weights import Weights
from mmreg.segmentation.features import compute_features, make_patch_points, normalize_slices, sample_slices

PATCH_MM = 156.0  # holds a dilated left ventricle whose axis is oblique to the stack
BIVENTRICULAR_PATCH_MM = 224.0  # likewise with the right ventricle
MIN_FIELD_OF_VIEW_MM = 40.0  # a smaller slice cannot show a ventricle with its wall
MAX_FIELD_OF_VIEW_MM = 1500.0
MAX_BATCH_PIXELS = 2**17

Point = tuple[float, float]  # (y, x) in millimetres from the first pixel


class View(NamedTuple):
    """One copy of a patch for test-time augmentation."""

    is_transposed: bool = False
    flipped_axes: tuple[int, ...] = ()
    zoom: float = 1.0
    gamma: float = 1.0


# A magnified patch resolves a thin wall, which the network may otherwise take for an atrium's.
VIEWS = View(), View(True, (-1,), 1.28, 1.4), View(False, (-2, -1), 1.28), View(True, (-2,), gamma=1.4)


@dataclass(frozen=True, eq=False)
class Prediction:
    """The probabilities of a network's classes in a window of some slices.

    Attributes:
        probabilities: `(slices, classes, rows, columns)`. The first class is the background.
        weights: The network, whose `labels` are those of the further classes.
        window: The rows and columns of the slices that `probabilities` covers.
        spacing: The pixel size (y, x) in millimetres.
    """

    probabilities: np.ndarray
    weights: Weights
    window: tuple[slice, slice]
    spacing: tuple[float, float]

    def get_probability(self, label: int) -> np.ndarray:
        """Return `(slices, rows, columns)`: the probability of `label`."""
        return self.probabilities[:, 1 + self.weights.labels.index(label)]


@use_standard_defaults()
def predict_whole(slices: np.ndarray, spacing: Sequence[float], weights: Weights) -> Prediction:
    """Return a coarse prediction for the whole of `slices`, `(Z, Y, X)`, with pixels of its own size."""
    lengths = [(size - 1) * length for size, length in zip(slices.shape[1:], spacing, strict=True)]
    if max(lengths) > MAX_FIELD_OF_VIEW_MM:
        raise InputError(
            f"a slice spans {max(lengths):.0f} mm, over the limit of {MAX_FIELD_OF_VIEW_MM:g}; "
            f"check its spacing, {tuple(spacing)}"
        )
    network = weights.network
    voxel = network.architecture.voxel[0]
    margin = voxel * network.output_strides[0] / 2  # the input's shape is rounded to the nearest stride
    shape = network.get_input_shape(tuple(length + margin for length in lengths))
    center = voxel * (shape[0] - 1) / 2, voxel * (shape[1] - 1) / 2
    images = _normalize_slices(slices, spacing, weights)
    probabilities = _compute_logits(images, spacing, weights, center, shape, voxel, View()).softmax(1)
    node_spacing = voxel * network.first_level_strides[0]
    window = slice(0, probabilities.shape[2]), slice(0, probabilities.shape[3])
    return Prediction(probabilities.numpy(force=True), weights, window, (node_spacing, node_spacing))


@use_standard_defaults()
def predict_patch(
    slices: np.ndarray,
    spacing: Sequence[float],
    weights: Weights,
    center: Point,
    view_count: int = len(VIEWS),
) -> Prediction:
    """Return the prediction about `center` on the pixels of `slices`, averaged over `view_count` `VIEWS`."""
    network = weights.network
    patch_mm = PATCH_MM if len(weights.labels) == 2 else BIVENTRICULAR_PATCH_MM
    images = _normalize_slices(slices, spacing, weights)
    radius = patch_mm / 2
    rows, columns = (
        slice(max(math.ceil((position - radius) / h), 0), min(math.floor((position + radius) / h) + 1, size))
        for position, h, size in zip(center, spacing, slices.shape[1:], strict=True)
    )
    y, x = (
        torch.arange(bounds.start, bounds.stop, device=images.device) * h - (position - radius)
        for bounds, h, position in zip((rows, columns), spacing, center, strict=True)
    )
    points = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).expand(len(slices), -1, -1, -1)
    probabilities = []
    for view in VIEWS[:view_count]:
        shape = network.get_input_shape((view.zoom * patch_mm,) * 2)
        step = patch_mm / (shape[0] - 1)
        logits = _compute_logits(images, spacing, weights, center, shape, step, view)
        node_spacing = [step * network.first_level_strides[0]] * 2
        probabilities.append(sample_slices(logits, node_spacing, points).softmax(1))
    mean = torch.stack(probabilities).mean(0).numpy(force=True)
    return Prediction(mean, weights, (rows, columns), (spacing[0], spacing[1]))


def _normalize_slices(slices: np.ndarray, spacing: Sequence[float], weights: Weights) -> Tensor:
    network = weights.network
    images = normalize_slices(
        torch.from_numpy(slices.astype(np.float32)), spacing, network.architecture.voxel[0]
    )
    return images.to(network.last.weight.device)


@torch.inference_mode()
def _compute_logits(
    images: Tensor,
    spacing: Sequence[float],
    weights: Weights,
    center: Point,
    shape: Sequence[int],
    step: float,
    view: View,
) -> Tensor:
    """Return `(slices, classes, *nodes)` for a patch about `center` with `shape` pixels of `step` mm."""
    network = weights.network
    points = (make_patch_points(shape, step) + torch.tensor(center[::-1])).to(images.device)
    batches = []
    for batch in images.split(max(MAX_BATCH_PIXELS // math.prod(shape), 1)):
        patches = sample_slices(batch[:, None], spacing, points.expand(len(batch), -1, -1, -1))[:, 0]
        features = compute_features(patches**view.gamma, network.architecture.voxel[0])
        features = (features.mT if view.is_transposed else features).flip(view.flipped_axes)
        logits = network(features).flip(view.flipped_axes)
        batches.append(logits.mT if view.is_transposed else logits)
    return torch.cat(batches)
