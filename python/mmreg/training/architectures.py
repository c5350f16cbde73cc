"""The U-Net architectures that the option `network` selects."""

from typing import NamedTuple

from mmreg.models.unet import Architecture, Widths
from mmreg.training.config import NetworkName, ResolvedTrainingConfig


class _Layers(NamedTuple):
    """The fields of `Architecture` that do not depend on the data."""

    encoder: Widths
    decoder: Widths
    stride: int


NETWORKS: dict[NetworkName, _Layers] = {
    "small": _Layers(
        encoder=((16,), (32, 32), (48, 48), (64, 64), (64, 64)), decoder=((64,), (48,), (32, 32)), stride=2
    ),
    "segmentation": _Layers(
        encoder=((16, 24), (40, 40), (64, 64), (64, 64)), decoder=((64,), (40,), (24, 16)), stride=2
    ),
    "published": _Layers(
        encoder=((16,), (32,), (64,), (64, 64)), decoder=((64,), (32,), (32, 32, 16)), stride=1
    ),
}


def make_architecture(
    config: ResolvedTrainingConfig, voxel_size: tuple[float, ...], output_count: int
) -> Architecture:
    """Return the architecture `config.network`, with its filter counts multiplied by `config.filters`."""
    layers = NETWORKS[config.network]
    return Architecture(
        voxel=voxel_size,
        encoder=_scale_widths(layers.encoder, config.filters),
        decoder=_scale_widths(layers.decoder, config.filters),
        stride=layers.stride,
        outputs=output_count,
    )


def _scale_widths(widths: Widths, factor: float) -> Widths:
    return tuple(tuple(max(round(width * factor), 1) for width in level) for level in widths)
