"""Kernels for the gradient of mutual information. `mmkernels.lowlevel` documents their arguments."""

import math

from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.ops.channel_error import SAMPLE_SCHEMA
from mmkernels.ops.iteration import count_partial_sums
from mmkernels.runtime.dispatch import register_kernel

EXTRA_BIN_COUNT = 3  # a cubic B-spline has that many more coefficients than intervals


class HistogramArguments(KernelArguments):
    pairs: Tensor
    texels: Tensor
    weights: Tensor
    displacement: Tensor
    scales: Tensor
    histograms: Tensor
    grad_displacement: Tensor | None = None
    interval_count: int


class HistogramSumArguments(KernelArguments):
    histograms: Tensor
    histogram: Tensor
    partial_count: int


class InformationArguments(KernelArguments):
    histogram: Tensor
    factors: Tensor
    grad_histogram: Tensor


@register_kernel(f"({SAMPLE_SCHEMA}, int bin_count) -> Tensor")
def compute_histogram(
    backend: Backend,
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    scales: Tensor,
    bin_count: int,
) -> Tensor:
    partial_count = count_partial_sums(math.prod(pairs.shape[2:]))
    histograms = allocate_tensor(pairs, (pairs.shape[0], 2, partial_count, bin_count**2))
    arguments = HistogramArguments(
        pairs=pairs,
        texels=texels,
        weights=weights,
        displacement=displacement,
        scales=scales,
        histograms=histograms,
        interval_count=bin_count - EXTRA_BIN_COUNT,
    )
    backend.launch_kernel(
        Launch("histogram_partial", arguments, like=pairs, pass_count=2, element_count=partial_count)
    )
    histogram = allocate_tensor(pairs, (pairs.shape[0], 2, bin_count, bin_count))
    sum_arguments = HistogramSumArguments(
        histograms=histograms, histogram=histogram, partial_count=partial_count
    )
    backend.launch_kernel(Launch("histogram_sum", sum_arguments, like=histogram, pass_count=2))
    return histogram


@register_kernel("(Tensor histogram, Tensor factors) -> Tensor")
def compute_information_adjoint(backend: Backend, histogram: Tensor, factors: Tensor) -> Tensor:
    arguments = InformationArguments(
        histogram=histogram, factors=factors, grad_histogram=allocate_tensor(histogram, histogram.shape)
    )
    backend.launch_kernel(Launch("information_adjoint", arguments, like=histogram, pass_count=2))
    return arguments.grad_histogram


@register_kernel(f"({SAMPLE_SCHEMA}, Tensor grad_histogram) -> Tensor")
def compute_histogram_adjoint(
    backend: Backend,
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    scales: Tensor,
    grad_histogram: Tensor,
) -> Tensor:
    grad_displacement = allocate_tensor(pairs, displacement.shape)
    arguments = HistogramArguments(
        pairs=pairs,
        texels=texels,
        weights=weights,
        displacement=displacement,
        scales=scales,
        histograms=grad_histogram,
        grad_displacement=grad_displacement,
        interval_count=grad_histogram.shape[-1] - EXTRA_BIN_COUNT,
    )
    backend.launch_kernel(Launch("histogram_adjoint", arguments, like=pairs, pass_count=2))
    return grad_displacement
