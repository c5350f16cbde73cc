"""Kernels for the registration loss and its gradient. `mmkernels.lowlevel` documents their arguments."""

from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.runtime.dispatch import register_kernel


class MomentArguments(KernelArguments):
    pairs: Tensor
    texels: Tensor
    weights: Tensor
    displacement: Tensor
    factors: Tensor
    moments: Tensor
    grad_displacement: Tensor | None = None


class CorrelationArguments(KernelArguments):
    moments: Tensor
    windows: Tensor
    result: Tensor


class WarpedMomentArguments(KernelArguments):
    warped: Tensor
    pairs: Tensor
    weights: Tensor
    moments: Tensor
    squared_errors: Tensor


class WindowArguments(KernelArguments):
    moments: Tensor
    weights: Tensor
    factors: Tensor
    windows: Tensor


class ImageTexelArguments(KernelArguments):
    images: Tensor
    texels: Tensor
    slice_axis: int


_MOMENT_SCHEMA = "Tensor pairs, Tensor texels, Tensor weights, Tensor displacement, Tensor factors"


@register_kernel(f"({_MOMENT_SCHEMA}) -> Tensor")
def compute_moments(
    backend: Backend, pairs: Tensor, texels: Tensor, weights: Tensor, displacement: Tensor, factors: Tensor
) -> Tensor:
    moments = allocate_tensor(pairs, (pairs.shape[0], 6, *pairs.shape[2:]))
    arguments = MomentArguments(
        pairs=pairs,
        texels=texels,
        weights=weights,
        displacement=displacement,
        factors=factors,
        moments=moments,
    )
    backend.launch_kernel(Launch("moments", arguments, like=pairs, pass_count=2))
    return moments


@register_kernel("(Tensor moments, Tensor windows) -> Tensor")
def compute_correlation_adjoint(backend: Backend, moments: Tensor, windows: Tensor) -> Tensor:
    grad_moments = allocate_tensor(moments, moments.shape)
    arguments = CorrelationArguments(moments=moments, windows=windows, result=grad_moments)
    backend.launch_kernel(Launch("correlation_adjoint", arguments, like=moments, pass_count=2))
    return grad_moments


@register_kernel(f"({_MOMENT_SCHEMA}, Tensor grad_moments) -> Tensor")
def compute_moments_adjoint(
    backend: Backend,
    pairs: Tensor,
    texels: Tensor,
    weights: Tensor,
    displacement: Tensor,
    factors: Tensor,
    grad_moments: Tensor,
) -> Tensor:
    grad_displacement = allocate_tensor(pairs, displacement.shape)
    arguments = MomentArguments(
        pairs=pairs,
        texels=texels,
        weights=weights,
        displacement=displacement,
        factors=factors,
        moments=grad_moments,
        grad_displacement=grad_displacement,
    )
    backend.launch_kernel(Launch("moments_adjoint", arguments, like=pairs, pass_count=2))
    return grad_displacement


@register_kernel("(Tensor warped, Tensor pairs, Tensor weights) -> (Tensor, Tensor)")
def compute_warped_moments(
    backend: Backend, warped: Tensor, pairs: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    arguments = WarpedMomentArguments(
        warped=warped,
        pairs=pairs,
        weights=weights,
        moments=allocate_tensor(pairs, (pairs.shape[0], 6, *pairs.shape[2:])),
        squared_errors=allocate_tensor(pairs, pairs.shape),
    )
    backend.launch_kernel(Launch("warped_moments", arguments, like=pairs, pass_count=2))
    return arguments.moments, arguments.squared_errors


@register_kernel("(Tensor moments, Tensor weights, Tensor factors) -> Tensor")
def make_windows(backend: Backend, moments: Tensor, weights: Tensor, factors: Tensor) -> Tensor:
    windows = allocate_tensor(moments, (moments.shape[0], 2, 4, *moments.shape[2:]))
    arguments = WindowArguments(moments=moments, weights=weights, factors=factors, windows=windows)
    backend.launch_kernel(Launch("windows", arguments, like=moments, pass_count=2))
    return windows


@register_kernel("(Tensor moments, Tensor windows) -> Tensor")
def compute_correlation(backend: Backend, moments: Tensor, windows: Tensor) -> Tensor:
    terms = allocate_tensor(moments, (moments.shape[0], 2, *moments.shape[2:]))
    arguments = CorrelationArguments(moments=moments, windows=windows, result=terms)
    backend.launch_kernel(Launch("correlation", arguments, like=moments, pass_count=2))
    return terms


@register_kernel("(Tensor images, int? slice_axis) -> Tensor")
def make_image_texels(backend: Backend, images: Tensor, slice_axis: int | None) -> Tensor:
    texels = allocate_tensor(images, (*images.shape, 4))
    arguments = ImageTexelArguments(
        images=images, texels=texels, slice_axis=-1 if slice_axis is None else slice_axis
    )
    backend.launch_kernel(Launch("image_texels", arguments, like=images, pass_count=images.shape[1]))
    return texels
