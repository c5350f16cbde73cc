"""The self-test at the first use of each GPU kernel on a device: a small case, compared with the CPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmkernels.backends import cpu, triton_separable
from mmkernels.backends.kernel_arguments import Launch
from mmkernels.linalg.separable import Matrix, SeparableProduct

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-11}  # of the largest value; plain TF32 does not pass
BATCH_SIZE = 2
GRID = 4, 5, 6
CHANNEL_COUNT = 128  # of every buffer, which is more than any kernel accesses
MAX_INTEGER = 2  # of a count of steps or channels

RunLaunch = Callable[[Launch], None]
ApplyProduct = Callable[[SeparableProduct, Tensor, Tensor], None]
RunCase = Callable[[np.random.Generator], list[Tensor]]  # returns the buffers to compare


class SelfTestError(RuntimeError):
    """A GPU kernel's result differs from the CPU's."""


def verify_cuda_kernel(run_on_gpu: RunLaunch, launch: Launch) -> None:
    """Run a small launch with the null pointers and flags of `launch`, and compare every buffer."""
    run_actual = partial(_run_launch_case, launch, run_on_gpu, launch.like.device)
    run_expected = partial(_run_launch_case, launch, cpu.launch_kernel, torch.device("cpu"))
    _compare_with_cpu(launch.symbol, run_actual, run_expected, launch.like.device)


def verify_triton_variant(variant: triton_separable.Variant, precision: str, device: torch.device) -> None:
    """Run a product that takes `variant` of the Triton kernel, with a partial tile along every side."""

    def apply_on_gpu(product: SeparableProduct, x: Tensor, out: Tensor) -> None:
        triton_separable.run_passes(
            triton_separable.make_passes(product, device, lambda _: precision), x, out
        )

    run_actual = partial(_run_product_case, variant, apply_on_gpu, device)
    run_expected = partial(_run_product_case, variant, cpu.apply_product, torch.device("cpu"))
    _compare_with_cpu(f"multiply_axis, {variant}", run_actual, run_expected, device)


def _run_launch_case(
    launch: Launch, run_launch: RunLaunch, device: torch.device, generator: np.random.Generator
) -> list[Tensor]:
    grid = GRID[: launch.like.ndim - 2]
    buffer_shape = BATCH_SIZE, CHANNEL_COUNT, *grid

    def shrink_argument(value: Tensor | int | None) -> Any:
        if isinstance(value, int):
            return min(value, MAX_INTEGER)
        if value is None or not value.numel():
            return None
        if value.dtype == torch.int32:  # indices, or the ends of ranges
            return torch.from_numpy(generator.integers(0, MAX_INTEGER + 1, buffer_shape)).to(
                device, value.dtype
            )
        return (1 + _draw_uniform(generator, *buffer_shape) / 2).to(device, value.dtype)

    values = {name: shrink_argument(value) for name, value in vars(launch.arguments).items()}
    like = launch.like.new_empty(BATCH_SIZE, 0, *grid, device=device)
    accumulator = None if launch.accumulator is None else like.new_zeros(buffer_shape)
    arguments = replace(launch.arguments, **{**values, **launch.arguments.self_test_integers})
    run_launch(Launch(launch.kernel, arguments, like, accumulator, launch.pass_count))
    return [x for x in (*values.values(), accumulator) if isinstance(x, Tensor) and x.is_floating_point()]


def _run_product_case(
    variant: triton_separable.Variant,
    apply_product: ApplyProduct,
    device: torch.device,
    generator: np.random.Generator,
) -> list[Tensor]:
    tile, term_count, alignment = variant
    group_count = 2
    row_count = tile.rows + alignment
    n = tile.depth + alignment
    m = 1 + (tile.columns if tile == triton_separable.WIDE_TILE else 2 * tile.columns)

    def draw_on_device(*shape: int, mean: float = 0) -> Tensor:
        return (mean + _draw_uniform(generator, *shape)).to(device, torch.float32)

    matrices = tuple(
        (None, Matrix.from_values(_draw_uniform(generator, m, n), torch.float32, device))
        for _ in range(group_count)
    )
    sizes = (row_count, n) if term_count else ()
    gains = tuple(draw_on_device(group_count, term_count, size) for size in sizes)
    eigenvalues = tuple(draw_on_device(size, mean=2) for size in sizes)
    x = draw_on_device(BATCH_SIZE, term_count or group_count, row_count, n)
    out = x.new_zeros(BATCH_SIZE, group_count, row_count, m)
    apply_product(SeparableProduct((row_count, n), (row_count, m), matrices, gains, eigenvalues), x, out)
    return [out]


def _compare_with_cpu(kernel: str, run_actual: RunCase, run_expected: RunCase, device: torch.device) -> None:
    # Rounding can put a particle into the next cell, where the gradient differs, so a second seed is allowed.
    for seed in range(2):
        actual = run_actual(np.random.default_rng(seed))
        expected = run_expected(np.random.default_rng(seed))
        if all(
            (x.cpu() - y).abs().max() <= TOLERANCE[y.dtype] * y.abs().max()
            for x, y in zip(actual, expected, strict=True)
        ):
            return
    raise SelfTestError(
        f"The kernel {kernel} gives different results on {device} and on the CPU, so it is not used. "
        "Please report this, with the output of `mmreg check`"
    )


def _draw_uniform(generator: np.random.Generator, *shape: int) -> Tensor:
    """Return float64 values between −1 and 1, without touching torch's random state."""
    return torch.from_numpy(generator.uniform(-1, 1, shape))
