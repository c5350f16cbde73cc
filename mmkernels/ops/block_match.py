"""The kernel of a global alignment. `mmkernels.lowlevel` documents its arguments."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from mmkernels.backends import Backend
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.backends.replay import allocate_tensor
from mmkernels.runtime.dispatch import register_kernel


class BlockMatchArguments(KernelArguments):
    fixed: Tensor
    moving: Tensor
    matrices: Tensor
    terms: Tensor
    block_size: int
    fixed_depth: int
    fixed_height: int
    fixed_width: int
    moving_depth: int
    moving_height: int
    moving_width: int

    # The self-test's matrices have entries from 0.5 to 1.5, so most samples fall inside such a moving image.
    self_test_integers: ClassVar[Mapping[str, int]] = {
        "block_size": 3,
        "fixed_depth": 4,
        "fixed_height": 5,
        "fixed_width": 6,
        "moving_depth": 11,
        "moving_height": 12,
        "moving_width": 13,
    }


@register_kernel(
    "(Tensor fixed, Tensor moving, Tensor matrices, int block_size, SymInt[] block_counts) -> Tensor"
)
def match_blocks(
    backend: Backend,
    fixed: Tensor,
    moving: Tensor,
    matrices: Tensor,
    block_size: int,
    block_counts: Sequence[int],
) -> Tensor:
    dimension = len(block_counts)
    terms = allocate_tensor(fixed, (fixed.shape[0], 2 + dimension + dimension**2, *block_counts))
    # In 2D the depth is the number of channels.
    arguments = BlockMatchArguments(
        fixed=fixed,
        moving=moving,
        matrices=matrices,
        terms=terms,
        block_size=block_size,
        fixed_depth=fixed.shape[-3],
        fixed_height=fixed.shape[-2],
        fixed_width=fixed.shape[-1],
        moving_depth=moving.shape[-3],
        moving_height=moving.shape[-2],
        moving_width=moving.shape[-1],
    )
    backend.launch_kernel(Launch("block_match", arguments, like=terms))
    return terms
