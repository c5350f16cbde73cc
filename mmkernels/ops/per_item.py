"""The linear kernels on a padded batch, whose items differ in their grids and spacings."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mmkernels import backends
from mmkernels.backends.kernel_products import ProductTables
from mmkernels.backends.replay import allocate_tensor, make_contiguous, suspend_recording
from mmkernels.linalg import interpolation, spectral_systems
from mmkernels.linalg.separable import SeparableProduct, Shape
from mmkernels.runtime.padding import PerItem, upload_integers

Products = tuple[SeparableProduct, ...]  # applied in this order

_HOST = torch.device("cpu")


def apply_products(make_products: Callable[..., Products], x: Tensor, *parameters: Any) -> Tensor:
    """Apply `make_products(dtype, *parameters)` to each item of `x`, with its value of each `PerItem`."""
    batched = next(parameter for parameter in parameters if isinstance(parameter, PerItem))
    columns = (p.values if isinstance(p, PerItem) else [p] * len(batched.values) for p in parameters)
    backend = backends.get_backend(x)
    with backend.select_device(x):
        with suspend_recording():
            chain = _get_tables(make_products, x.dtype, x.device, tuple(zip(*columns, strict=True)))
        geometries = upload_integers(batched.indices, x.device)
        x = make_contiguous(x)
        for tables in chain:
            channel_count = x.shape[1] if tables.gains is None else tables.group_count
            out = allocate_tensor(x, (len(x), channel_count, *tables.target_shape))
            tables.launch_kernels(backend.launch_kernel, x, out, geometries)
            x = out
        backend.retain_plan((chain, geometries), x)
    return x


def make_resampling_products(
    dtype: torch.dtype, source: Shape, target: Shape, sigma: tuple[float, ...], is_adjoint: bool
) -> Products:
    product = interpolation.make_resampling_product(source, target, sigma, dtype, _HOST)
    return (product.transposed if is_adjoint else product,)


def make_series_products(dtype: torch.dtype, mode_counts: Shape, grid: Shape, is_adjoint: bool) -> Products:
    product = interpolation.make_series_product(mode_counts, grid, dtype, _HOST)
    return (product.transposed if is_adjoint else product,)


def make_div_curl_products(
    dtype: torch.dtype, grid: Shape, spacing: tuple[float, ...], boundary: str, is_adjoint: bool
) -> Products:
    if boundary != "slide":
        raise ValueError(f'boundary must be "slide" for a batch of several geometries, not {boundary!r}')
    system = spectral_systems.make_div_curl_system(grid, spacing, boundary)
    return spectral_systems.make_products(system, is_adjoint, dtype, _HOST)


@lru_cache(maxsize=128)
def _get_tables(
    make_products: Callable[..., Products],
    dtype: torch.dtype,
    device: torch.device,
    parameter_rows: tuple[tuple[Hashable, ...], ...],
) -> tuple[ProductTables, ...]:
    chains = [_get_products(make_products, dtype, *parameters) for parameters in parameter_rows]
    return tuple(ProductTables(products, dtype, device) for products in zip(*chains, strict=True))


@lru_cache(maxsize=2048)  # about 60 geometries, which recur in the batches of a cohort
def _get_products(make_products: Callable[..., Products], *parameters: Hashable) -> Products:
    return make_products(*parameters)
