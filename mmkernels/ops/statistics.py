"""The kernels that summarise images. `mmkernels.lowlevel` documents the arguments."""

from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.runtime.dispatch import register_kernel


class QuantileArguments(KernelArguments):
    values: Tensor
    numerators: Tensor
    quantiles: Tensor
    denominator: int
    min_spike_numerator: int
    min_spike_ratio: int


class BlockCorrelationArguments(KernelArguments):
    pairs: Tensor
    warped: Tensor
    weights: Tensor
    terms: Tensor
    slice_axis: int
    bin_size: int
    block_size: int


@register_kernel(
    "(Tensor values, Tensor numerators, int denominator, int min_spike_numerator, int min_spike_ratio)"
    " -> Tensor"
)
def find_quantiles(
    backend: Backend,
    values: Tensor,
    numerators: Tensor,
    denominator: int,
    min_spike_numerator: int,
    min_spike_ratio: int,
) -> Tensor:
    batch_size, channel_count, _ = values.shape
    fraction_count = numerators.shape[1]
    quantiles = allocate_tensor(values, (batch_size, channel_count, 3, fraction_count))
    arguments = QuantileArguments(
        values=values,
        numerators=numerators,
        quantiles=quantiles,
        denominator=denominator,
        min_spike_numerator=min_spike_numerator,
        min_spike_ratio=min_spike_ratio,
    )
    backend.launch_kernel(
        Launch(
            "quantiles", arguments, values[:, None], pass_count=channel_count, element_count=fraction_count
        )
    )
    return quantiles


@register_kernel(
    "(Tensor pairs, Tensor warped, Tensor weights, int slice_axis, int bin_size, int block_size) -> Tensor"
)
def correlate_blocks(
    backend: Backend,
    pairs: Tensor,
    warped: Tensor,
    weights: Tensor,
    slice_axis: int,
    bin_size: int,
    block_size: int,
) -> Tensor:
    plane = list(pairs.shape[2:])
    block_count = plane.pop(slice_axis) if len(plane) == 3 else 1
    for size in plane:
        block_count *= (size - 1) // (bin_size * block_size) + 1
    terms = allocate_tensor(pairs, (pairs.shape[0], 2, 8, block_count))
    arguments = BlockCorrelationArguments(
        pairs=pairs,
        warped=warped,
        weights=weights,
        terms=terms,
        slice_axis=slice_axis,
        bin_size=bin_size,
        block_size=block_size,
    )
    backend.launch_kernel(Launch("block_correlations", arguments, pairs, element_count=block_count))
    return terms
