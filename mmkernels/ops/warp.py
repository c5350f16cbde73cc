"""Resampling of an image at displaced positions."""

import math
from typing import Any

import torch
from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor, run_and_record
from mmkernels.ops.validation import (
    MODES,
    promote_tensors,
    validate_choice,
    validate_field,
    validate_vector_field,
)
from mmkernels.runtime.dispatch import apply_operator, register_kernel
from mmkernels.runtime.operator import Operator, call_once_differentiable


def warp(image: Tensor, displacement: Tensor, *, mode: str = "linear") -> Tensor:
    """Sample `image` at x + `displacement`(x). Beyond the grid the edge repeats.

    Where the displacement is zero, the result is the image bit for bit. The gradient cannot be differentiated
    again.

    Args:
        image: `(B, C, *grid)`.
        displacement: In voxels, `(B, D, *grid)`.
        mode: `"linear"`, or `"nearest"`, which sends ties to the even node.

    Returns:
        The warped image, with the shape of `image`. With `"nearest"` an integer image keeps its type, and has
            0 where the displacement is NaN.

    Raises:
        ValueError: The shapes or devices disagree, or `mode` is unknown.
    """
    validate_field("image", image)
    validate_vector_field("displacement", displacement, like=image)
    validate_choice("mode", mode, MODES)
    if mode == "nearest" and not image.is_floating_point():
        return _warp_integers(image, displacement)
    return apply_operator(SampleImage, *promote_tensors(image, displacement), mode == "nearest")


def _warp_integers(image: Tensor, displacement: Tensor) -> Tensor:
    """Warp the nodes' indices and gather from those, since no floating type holds every integer."""
    batch_size, channel_count, *grid = image.shape
    indices = torch.arange(math.prod(grid), dtype=torch.float64, device=image.device).view(grid)
    source_indices = warp(
        indices.expand(batch_size, 1, *grid), displacement.detach(), mode="nearest"
    ).flatten(2)
    values = (
        image.long().flatten(2).gather(2, source_indices.nan_to_num().long().expand(-1, channel_count, -1))
    )
    return values.masked_fill_(source_indices.isnan(), 0).unflatten(2, grid).to(image.dtype)


class SampleImage(Operator):
    @staticmethod
    def forward(image: Tensor, displacement: Tensor, is_nearest: bool) -> Tensor:
        return sample_image(image, displacement, is_nearest)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        image, displacement, ctx.is_nearest = inputs
        ctx.save_for_backward(image, displacement)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        needs_image_grad = ctx.needs_input_grad[0]
        grad_image, grad_displacement = call_once_differentiable(
            sample_image_adjoint, grad, *ctx.saved_tensors, ctx.is_nearest, needs_image_grad
        )
        return grad_image if needs_image_grad else None, grad_displacement, None


class WarpArguments(KernelArguments):
    image: Tensor
    displacement: Tensor
    warped: Tensor
    grad_displacement: Tensor | None = None
    channel_count: int
    is_nearest: bool


_SAMPLE_SCHEMA = "Tensor image, Tensor displacement, bool is_nearest"


@register_kernel(f"({_SAMPLE_SCHEMA}) -> Tensor")
def sample_image(backend: Backend, image: Tensor, displacement: Tensor, is_nearest: bool) -> Tensor:
    warped = allocate_tensor(image, image.shape)
    arguments = WarpArguments(
        image=image,
        displacement=displacement,
        warped=warped,
        channel_count=image.shape[1],
        is_nearest=is_nearest,
    )
    backend.launch_kernel(Launch("warp", arguments, like=image))
    return warped


@register_kernel(f"(Tensor grad, {_SAMPLE_SCHEMA}, bool needs_image_grad) -> (Tensor, Tensor)")
def sample_image_adjoint(
    backend: Backend,
    grad: Tensor,
    image: Tensor,
    displacement: Tensor,
    is_nearest: bool,
    needs_image_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `image`, which is empty unless it is needed, and of `displacement`."""
    if needs_image_grad:
        grad_image = allocate_tensor(image, image.shape)
        run_and_record(grad_image.zero_)
    else:
        grad_image = allocate_tensor(image, (image.shape[0], 0))
    grad_displacement = allocate_tensor(image, displacement.shape)
    arguments = WarpArguments(
        image=image,
        displacement=displacement,
        warped=grad,
        grad_displacement=grad_displacement,
        channel_count=image.shape[1],
        is_nearest=is_nearest,
    )
    accumulator = grad_image if needs_image_grad else None
    backend.launch_kernel(Launch("warp_adjoint", arguments, like=image, accumulator=accumulator))
    return grad_image, grad_displacement
