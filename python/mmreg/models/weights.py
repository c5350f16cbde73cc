"""Weights files, whose header holds the U-Net's architecture, its settings and how it was trained."""

import logging
import math
import os
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmreg.config.settings import Settings
from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.models.output_head import count_output_channels
from mmreg.models.tensor_file import read_tensors, write_tensors
from mmreg.models.unet import Architecture, UNet

WEIGHTS_FORMAT = "mmreg-unet"
SHIPPED_WEIGHTS = Path(__file__).with_name("cardiac2d.safetensors")
SHIPPED_SEGMENTATION_WEIGHTS = Path(__file__).with_name("segmentation2d.safetensors")
# With even odds, those weights draw the myocardium of their own training patients 20% too large.
SHIPPED_CALIBRATION = 1.4, 2.0
# The meaning of a network's output depends on these, so a registration cannot change them.
LOCKED_SETTINGS = "output", "limit", "smoothing", "bounds", "activation", "scaling", "boundary"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """The content of a weights file.

    Attributes:
        network: The trained U-Net.
        settings: The defaults of a registration with this network, by field of `Settings`.
        training: The training's configuration, counts of its data, and the validation of these weights.
        labels: For a network that segments, the label of each output channel after the background's.
            A network that registers has none.
        calibration: The odds that the cavity needs against the myocardium, and that the myocardium needs
            against the background. They are not stored in a file.
    """

    network: UNet
    settings: dict[str, Any]
    training: dict[str, Any]
    labels: tuple[int, ...] = ()
    calibration: tuple[float, float] = 1.0, 1.0


def save_weights(path: Path, weights: Weights) -> None:
    """Write `weights` atomically, replacing any file at `path`."""
    header: dict[str, Any] = {
        "architecture": asdict(weights.network.architecture),
        "settings": weights.settings,
        "training": weights.training,
    }
    if weights.labels:
        header["labels"] = weights.labels
    write_tensors(path, WEIGHTS_FORMAT, weights.network.state_dict(), header)


def load_weights(path: str | os.PathLike | None = None, device: torch.device | None = None) -> Weights:
    """Return the content of a weights file. It is cached until the file changes, and must not be modified.

    Args:
        path: A file from `mmreg train`, or None for the shipped weights.
        device: The device of the network. The default is the CPU.

    Raises:
        InputError: The file is missing, is damaged, or does not hold a U-Net that registers.
    """
    weights = _load_file(path, SHIPPED_WEIGHTS, device)
    if weights.labels:
        raise InputError(f"the weights {path} segment images, and cannot register them")
    return weights


def load_segmentation_weights(
    path: str | os.PathLike | None = None, device: torch.device | None = None
) -> Weights:
    """Like `load_weights`, for a file from `mmreg train --task segmentation`."""
    weights = _load_file(path, SHIPPED_SEGMENTATION_WEIGHTS, device)
    if not weights.labels:
        raise InputError(f"the weights {path} register images; train with --task segmentation to segment")
    return weights if path else replace(weights, calibration=SHIPPED_CALIBRATION)


def _load_file(path: str | os.PathLike | None, shipped_path: Path, device: torch.device | None) -> Weights:
    device = device or torch.device("cpu")
    if not path:
        return _read_weights(shipped_path, (), device)
    path = Path(path)
    if not path.is_file():
        raise InputError(f"the weights {path} are not a file")
    status = path.stat()
    file_version = status.st_ino, status.st_mtime_ns, status.st_size
    return _read_weights(path, file_version, device)


@lru_cache(maxsize=4)
def _read_weights(path: Path, file_version: tuple[int, ...], device: torch.device) -> Weights:
    """Read and validate a file. `file_version` is only a part of the cache's key."""
    tensors, header = read_tensors(path, WEIGHTS_FORMAT)
    with prefix_read_errors(path):
        try:
            architecture = _parse_architecture(header["architecture"])
            if "labels" in header:
                labels = _parse_labels(header["labels"], architecture)
                settings = {}
                output_count = 1 + len(labels)
            else:
                labels = ()
                settings = _parse_settings(header["settings"])
                output_count = count_output_channels(len(architecture.voxel), settings["output"])
            network = _make_network(architecture, output_count, tensors)
            weights = Weights(network, settings, header["training"], labels)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise InputError(f"its header does not describe a U-Net ({error!r})") from error
    network.to(device, memory_format=network.memory_format)  # type: ignore[call-overload]
    network.pack_filters()
    logger.debug("loaded the U-Net %s onto %s", network.architecture, device)
    return weights


def _parse_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a header, validated and converted to the types of `Settings`."""
    settings = Settings(method="unet", **values)
    if missing := [name for name in LOCKED_SETTINGS if getattr(settings, name) is None]:
        raise InputError(f"its header lacks the settings {missing}")
    return {name: getattr(settings, name) for name in values}


def _parse_labels(values: Any, architecture: Architecture) -> tuple[int, ...]:
    if values not in ([MYOCARDIUM, LV], [RV, MYOCARDIUM, LV]) or len(architecture.voxel) != 2:
        raise InputError(f"its header must describe a 2D network for the ventricles, not the labels {values}")
    return tuple(values)


def _parse_architecture(values: dict[str, Any]) -> Architecture:
    architecture = Architecture(**{name: _convert_lists_to_tuples(value) for name, value in values.items()})
    if not all(0 < length < math.inf for length in architecture.voxel):
        raise InputError(f"the voxel size in its header must be positive, not {architecture.voxel}")
    return architecture


def _make_network(architecture: Architecture, output_count: int, tensors: dict[str, Tensor]) -> UNet:
    """Return the U-Net whose parameters are `tensors`, after checking that they fit `architecture`."""
    # On the meta device an oversized architecture allocates nothing, and no random numbers are drawn.
    with torch.inference_mode(False), torch.device("meta"):
        network = UNet(architecture).requires_grad_(False)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    expected_shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    if shapes != expected_shapes or architecture.outputs != output_count:
        raise InputError("its tensors are not those of the architecture in its header")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError("it holds values that are not finite")
    network.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
    return network


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value
