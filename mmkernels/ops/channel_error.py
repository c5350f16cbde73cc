"""The gradient of a squared error over several channels. `mmkernels.lowlevel` documents its arguments."""

from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.runtime.dispatch import register_kernel

SAMPLE_SCHEMA = "Tensor pairs, Tensor texels, Tensor weights, Tensor displacement, Tensor scales"


class ChannelErrorArguments(KernelArguments):
    pairs: Tensor
    texels: Tensor
    weights: Tensor
    displacement: Tensor
    scales: Tensor
    grad_displacement: Tensor
    channel_count: int


@register_kernel(f"({SAMPLE_SCHEMA}) -> Tensor")
def compute_channel_error_adjoint(
    backend: Backend, pairs: Tensor, texels: Tensor, weights: Tensor, displacement: Tensor, scales: Tensor
) -> Tensor:
    arguments = ChannelErrorArguments(
        pairs=pairs,
        texels=texels,
        weights=weights,
        displacement=displacement,
        scales=scales,
        grad_displacement=allocate_tensor(pairs, displacement.shape),
        channel_count=pairs.shape[1] // 2,
    )
    backend.launch_kernel(Launch("channel_error_adjoint", arguments, like=pairs, pass_count=2))
    return arguments.grad_displacement
