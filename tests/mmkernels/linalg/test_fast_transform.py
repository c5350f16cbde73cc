import pytest
import torch

from mmkernels.backends import cpu
from mmkernels.linalg import spectral
from mmkernels.linalg.fast_transform import make_fast_transform
from mmkernels.linalg.separable import SeparableProduct

# Each unrolled radix, one and two other primes, Bluestein's algorithm, and lengths beyond the cached block.
CELL_COUNTS = [4, 6, 7, 35, 96, 13, 143, 251, 360, 502]


def apply_transform(transform, x, axis):
    grid = tuple(x.shape[2:])
    transforms = tuple(transform if k == axis else None for k in range(len(grid)))
    product = SeparableProduct(grid, grid, ((None,) * len(grid),), fast_transforms=(transforms,))
    out = torch.full_like(x, torch.nan)
    cpu.apply_product(product, x, out)
    return out


@pytest.mark.parametrize("parity", ["even", "odd", "inner"])
@pytest.mark.parametrize("cell_count", CELL_COUNTS)
def test_fast_transform_and_its_transpose_equal_matrix_along_each_axis(cell_count, parity):
    size = cell_count - 1 if parity == "inner" else cell_count + 1
    matrix = spectral.make_transform_matrix(parity, size)
    lines = torch.randn(2, 1, 3, 7, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for dtype, tolerance in (torch.float32, 5e-7), (torch.float64, 1e-14):
        transform = make_fast_transform(parity, size, dtype)
        for fast, expected in (transform, lines @ matrix.T), (transform.transposed, lines @ matrix):
            for axis in range(3):
                x = lines.movedim(-1, 2 + axis).to(dtype).contiguous()
                actual = apply_transform(fast, x, axis).movedim(2 + axis, -1)
                assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("cell_count", "uses_chirp"), [(143, False), (1023, False), (251, True), (502, True)]
)
def test_only_large_prime_factors_use_bluesteins_algorithm(cell_count, uses_chirp):
    assert (make_fast_transform("even", cell_count + 1, torch.float32).chirp is not None) == uses_chirp


@pytest.mark.parametrize("size", [13, 252])
def test_nan_stays_within_its_line(size):
    x = torch.ones(1, 1, 21, size)
    x[..., 5, 3] = torch.nan
    result = apply_transform(make_fast_transform("even", size, x.dtype), x, axis=1)
    assert result.isnan().any(-1).flatten().nonzero().tolist() == [[5]]
