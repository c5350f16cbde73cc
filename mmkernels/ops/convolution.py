"""A layer of a 2D U-Net as one kernel, for inference. `mmkernels.lowlevel` documents the arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.runtime.dispatch import register_kernel

# As in csrc/kernels/convolution.h.
TILE_SIZE = 6
BLOCK_SIZE = 16


class ConvolutionArguments(KernelArguments):
    x: Tensor
    coarse: Tensor | None
    filters: Tensor
    out: Tensor
    height: int
    width: int
    channel_count: int
    coarse_channel_count: int
    out_channel_count: int
    stride: int
    row_count: int
    items_per_set: int


def pack_filters(weight: Tensor, bias: Tensor, negative_slope: float) -> Tensor:
    """Arrange the parameters of a layer for `convolve_features`. This is plain torch.

    Args:
        weight: `(out_channels, in_channels, 3, 3)`, as `torch.nn.Conv2d` stores it.
        bias: `(out_channels,)`.
        negative_slope: Of the leaky ReLU. 1 means no activation.

    Returns:
        `(1, blocks, rows, 16)`, with 16 output channels in a block. The rows are the weights by tap and input
            channel, the bias, the slope, and at least `in_channels` zeros, which the kernel reads as padding.
    """
    out_channel_count, in_channel_count = weight.shape[:2]
    weight_rows = weight.permute(2, 3, 1, 0).flatten(0, 2)
    rows = torch.cat([weight_rows, bias[None], torch.full_like(bias, negative_slope)[None]])
    rows = F.pad(rows, [0, -out_channel_count % BLOCK_SIZE, 0, in_channel_count // BLOCK_SIZE + 1])
    return rows.unflatten(1, (-1, BLOCK_SIZE)).transpose(0, 1)[None].contiguous()


@register_kernel("(Tensor x, Tensor filters, Tensor? coarse, int out_channel_count, int stride) -> Tensor")
def convolve_features(
    backend: Backend, x: Tensor, filters: Tensor, coarse: Tensor | None, out_channel_count: int, stride: int
) -> Tensor:
    batch_size, height, width, channel_count = x.shape
    out_height = (height - 1) // stride + 1
    out_width = (width - 1) // stride + 1
    out = allocate_tensor(x, (batch_size, out_height, out_width, out_channel_count))
    arguments = ConvolutionArguments(
        x=x,
        coarse=coarse,
        filters=filters,
        out=out,
        height=height,
        width=width,
        channel_count=channel_count,
        coarse_channel_count=0 if coarse is None else coarse.shape[3],
        out_channel_count=out_channel_count,
        stride=stride,
        row_count=filters.shape[2],
        items_per_set=batch_size // filters.shape[0],  # `vmap` gives each mapped call its own set
    )
    tile_count = (out_height * out_width - 1) // TILE_SIZE + 1
    backend.launch_kernel(Launch("convolution", arguments, like=out, element_count=tile_count))
    return out
