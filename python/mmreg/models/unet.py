"""The U-Net, which maps a pair of images to a velocity in one pass."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.lowlevel import convolve_features, make_replayable, pack_filters, resample
from mmreg.core.lattice import Lattice, resize

NEGATIVE_SLOPE = 0.2  # of the leaky ReLU
MAX_ANISOTROPY = 1.5  # an axis whose voxels are this much longer than the shortest is not convolved
MAX_REPLAYED_PIXEL_COUNT = 256**2  # a replay keeps its activations, about 4 MB for the shipped weights
Widths = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Architecture:
    """A U-Net's shape. The field names are stored in weights files. A volume's slices lie along axis 0.

    Attributes:
        voxel: The input's voxel size along each axis, in millimetres. Images are resampled to it.
        encoder: The filter count of each layer of each level. All but the first level start with stride 2.
        decoder: Likewise on the way up, which may end below the first level.
        stride: The stride of the first layer.
        outputs: The number of output channels.
    """

    voxel: tuple[float, ...]
    encoder: Widths
    decoder: Widths
    stride: int
    outputs: int


class _FeatureMap(NamedTuple):
    voxel_size: tuple[float, ...]
    channel_count: int


class _Layer(nn.Module):
    """A convolution with zero padding, then a leaky ReLU. A `negative_slope` of 1 means no activation.

    Its inputs and its result are `(B, *grid, C)`, which is the fastest layout for every implementation.
    """

    def __init__(self, features: _FeatureMap, width: int, stride: int, negative_slope: float) -> None:
        super().__init__()
        is_convolved = [h < MAX_ANISOTROPY * min(features.voxel_size) for h in features.voxel_size]
        kernel_size = [3 if x else 1 for x in is_convolved]
        self.stride = [stride if x else 1 for x in is_convolved]
        self.padding = [size // 2 for size in kernel_size]
        self.negative_slope = negative_slope
        voxel_size = tuple(h * s for h, s in zip(features.voxel_size, self.stride, strict=True))
        self.features = _FeatureMap(voxel_size, width)
        self.weight = nn.Parameter(torch.empty(width, features.channel_count, *kernel_size))
        self.bias = nn.Parameter(torch.zeros(width))
        self.filters: Tensor | None = None  # see `UNet.pack_filters`
        if not self.weight.is_meta:  # there it would import torch's compiler, which takes a second
            nn.init.kaiming_normal_(self.weight, NEGATIVE_SLOPE)

    def forward(self, x: Tensor, coarse: Tensor | None = None) -> Tensor:
        """Convolve the concatenation of `coarse`, upsampled by nearest neighbour, and `x`."""
        if self.filters is not None:
            return convolve_features(x, self.filters, coarse, self.features.channel_count, self.stride[0])
        x = x.movedim(-1, 1)
        if coarse is not None:
            x = torch.cat([nn.functional.interpolate(coarse.movedim(-1, 1), x.shape[2:]), x], 1)
        x = self._convolve(x)
        if self.negative_slope != 1:
            nn.functional.leaky_relu_(x, self.negative_slope)
        return x.movedim(1, -1)

    def _convolve(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return nn.functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        # For one small volume torch would not choose oneDNN, and be several times slower.
        if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            return torch.mkldnn_convolution(x, self.weight, self.bias, self.padding, self.stride, [1] * 3, 1)
        return nn.functional.conv3d(x, self.weight, self.bias, self.stride, self.padding)


class _Block(nn.Module):
    """The layers of one level. The first takes `stride` and the coarser level's features."""

    def __init__(self, features: _FeatureMap, widths: tuple[int, ...], stride: int = 1) -> None:
        super().__init__()
        for index, width in enumerate(widths):
            layer = _Layer(features, width, 1 if index else stride, NEGATIVE_SLOPE)
            self.add_module(str(2 * index), layer)  # a weights file numbers the activations too
            features = layer.features
        self.features = features

    def forward(self, x: Tensor, coarse: Tensor | None = None) -> Tensor:
        for index, layer in enumerate(self.children()):
            x = layer(x, None if index else coarse)
        return x


class UNet(nn.Module):
    """Maps `(B, 2, *grid)` in [0, 1] to `(B, outputs, *grid of the first level)`.

    An axis with much longer voxels than the others is neither convolved nor strided until they are as long.
    The attributes `down`, `up` and `last` name the tensors of a weights file.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.down = nn.ModuleList()
        self.up = nn.ModuleList()
        features = _FeatureMap(architecture.voxel, 2)
        skips = []
        for index, widths in enumerate(architecture.encoder):
            block = _Block(features, widths, 2 if index else architecture.stride)
            self.down.append(block)
            features = block.features
            skips.append(features)
        for widths, skip in zip(architecture.decoder, skips[-2::-1], strict=False):
            block = _Block(_FeatureMap(skip.voxel_size, features.channel_count + skip.channel_count), widths)
            self.up.append(block)
            features = block.features
        self.last = _Layer(features, architecture.outputs, 1, 1.0)
        nn.init.zeros_(self.last.weight)  # training starts from the identity
        self.first_level_strides = _compute_strides(skips[0], architecture)
        self.output_strides = _compute_strides(features, architecture)
        self.memory_format = torch.channels_last if len(architecture.voxel) == 2 else torch.channels_last_3d
        self.to(memory_format=self.memory_format)

    def forward(self, images: Tensor) -> Tensor:
        x = (4 * images - 1.5).contiguous(memory_format=self.memory_format).movedim(1, -1)
        run_layers: Callable[[Tensor], Tensor] = self.run_layers
        if self.last.filters is not None and x.shape[:-1].numel() <= MAX_REPLAYED_PIXEL_COUNT:
            context = threading.get_ident(), torch.get_num_threads(), torch.is_inference_mode_enabled()
            run_layers = _get_replay(self, x.shape, context)
        output = run_layers(x).movedim(-1, 1).clone(memory_format=torch.contiguous_format)
        return resize(output, _divide_shape(images.shape[2:], self.first_level_strides))

    def run_layers(self, x: Tensor) -> Tensor:
        """Map scaled images, `(B, *grid, 2)`, to `(B, *grid of the decoder's last level, outputs)`."""
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=False):
            x = block(skip, x)
        return self.last(x)

    def get_layers(self) -> list[_Layer]:
        """Return the convolutions in the order in which they run."""
        return [layer for layer in self.modules() if isinstance(layer, _Layer)]

    def pack_filters(self) -> None:
        """Run each layer as one kernel from now on, if all are 3×3 on the CPU. The weights must not change.

        On a CPU, torch would reorder the weights in every call. A GPU keeps cuDNN's convolutions.
        """
        layers = self.get_layers()
        if all(layer.weight.is_cpu and layer.weight.shape[2:] == (3, 3) for layer in layers):
            for layer in layers:
                layer.filters = pack_filters(layer.weight, layer.bias, layer.negative_slope)

    def get_input_shape(self, lengths: tuple[float, ...]) -> tuple[int, ...]:
        """Return the shape for a domain of these `lengths` at which the output's nodes lie on its corners."""
        return tuple(
            max(round(length / (h * stride)), 2) * stride + 1
            for length, h, stride in zip(lengths, self.architecture.voxel, self.output_strides, strict=True)
        )


def run_network(network: UNet, images: Tensor, domain: Lattice) -> Tensor:
    """Return the network's output for pairs `(B, 2, *domain.shape)` of any spacing and slice axis."""
    axes, shape = _get_input_layout(network, domain)
    images = images.permute(0, 1, *(2 + axis for axis in axes))
    sigma = [0.5 * math.sqrt(max((n / m) ** 2 - 1, 0)) for n, m in zip(images.shape[2:], shape, strict=True)]
    output = network(resample(images, shape, sigma))
    if axes == sorted(axes):
        return output
    inverse_axes = [axes.index(axis) for axis in range(3)]
    velocity_start = output.shape[1] - 3
    channels = [*range(velocity_start), *(velocity_start + axis for axis in inverse_axes)]
    return output[:, channels].permute(0, 1, *(2 + axis for axis in inverse_axes))


def estimate_unet_bytes(network: UNet, domain: Lattice) -> int:
    """Return the bytes of all activations of `run_network` for one pair, which bounds those that are live."""
    _, shape = _get_input_layout(network, domain)
    float_count = 0
    for layer in network.get_layers()[:-1]:
        strides = _compute_strides(layer.features, network.architecture)
        float_count += math.prod(_divide_shape(shape, strides)) * sum(layer.weight.shape[:2])
    return 4 * float_count


@lru_cache(maxsize=8)
def _get_replay(network: UNet, shape: torch.Size, context: Hashable) -> Callable[[Tensor], Tensor]:
    """Return a replayable `network.run_layers`, since launching a small layer takes as long as running it.

    `shape` and `context`, the state that a recording depends on, are only parts of the cache's key.
    """
    return make_replayable(network.run_layers)


def _divide_shape(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.ceil(size / stride) for size, stride in zip(shape, strides, strict=True))


def _compute_strides(features: _FeatureMap, architecture: Architecture) -> list[int]:
    """Return the distance between the nodes of `features` along each axis, in voxels of the input."""
    return [round(h / first) for h, first in zip(features.voxel_size, architecture.voxel, strict=True)]


def _get_input_layout(network: UNet, domain: Lattice) -> tuple[list[int], list[int]]:
    """Return the order in which the network takes the axes of `domain`, and the shape of its input."""
    axes = sorted(range(len(domain.shape)), key=lambda axis: axis != domain.slice_axis)
    lengths = domain.with_physical_spacing().lengths
    shape = list(network.get_input_shape(tuple(lengths[axis] for axis in axes)))
    if domain.slice_axis is not None and network.output_strides[0] == 1:
        slice_count = domain.shape[domain.slice_axis]
        if 0.45 < shape[0] / slice_count < 2:
            shape[0] = slice_count  # interpolating between thick slices would only blur them
    return axes, shape
