"""The operators on the CUDA backend: entry points on the host under sanitizers, Triton in its interpreter."""

import ctypes
import math
from functools import partial

import pytest
import torch

import mmkernels
import mmreg
from mmkernels import backends, lowlevel, reference, testing
from mmkernels.backends import cpu
from mmkernels.backends.kernel_arguments import Launch
from mmkernels.testing import CASES, measure_errors
from mmreg.config.settings import Level
from mmreg.phantom import Phantom

CPU = torch.device("cpu")
INDEX_FIELDS = {"bands", "matrix_indices", "geometries"}  # pointers to integers
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def make_noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


@each_dtype
@pytest.mark.parametrize("size", [(2, 13, 20), (2, 5, 7, 9)], ids=testing.format_size)
@pytest.mark.parametrize(("operator", "options"), CASES, ids=str)
def test_operators_match_reference(emulated_gpu, cuda, operator, options, size, dtype):
    actual = measure_errors(operator, options, size, dtype, CPU)
    assert actual.is_acceptable(dtype), actual
    assert emulated_gpu.launches or cuda._recent_plans


@pytest.mark.parametrize("size", [(1, 67, 72), (1, 68, 33), (1, 50, 3, 4)], ids=testing.format_size)
@pytest.mark.parametrize("operator", ["solve_poisson", "solve_div_curl", "blur"])
def test_products_with_partial_tiles_match_reference(emulated_gpu, cuda, operator, size):
    assert max(measure_errors(operator, {}, size, torch.float32, CPU)) < 5e-6
    assert cuda._product_passes


@each_dtype
@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize(
    ("channel_count", "source_grid", "target_grid", "sigma"),
    [
        (4, (1, 9), (20, 70), None),
        (4, (2, 5, 1), (3, 9, 8), None),
        (1, (9, 150), (17, 76), (0.0, 1.0)),
        (3, (9, 11), (9, 11), (1.0, 0.0)),
        (3, (9, 11), (9, 11), (0.0, 1.0)),
        (2, (3, 9, 11), (3, 5, 6), (0.0, 1.0, 1.0)),
        (2, (4, 5, 6), (4, 5, 6), (1.0, 0.0, 1.0)),
        (2, (4, 5, 6), (4, 5, 6), (1.0, 0.0, 0.0)),
    ],
    ids=str,
)
def test_series_and_resampling_match_cpu(
    emulated_gpu, monkeypatch, channel_count, source_grid, target_grid, sigma, adjoint, dtype
):
    if sigma is None:
        function = lowlevel.evaluate_series_adjoint if adjoint else lowlevel.evaluate_series
    else:
        function = partial(lowlevel.resample_adjoint if adjoint else lowlevel.resample, sigma=sigma)
    if adjoint:
        source_grid, target_grid = target_grid, source_grid
    x = make_noise(2, channel_count, *source_grid, dtype=dtype)
    actual = function(x, target_grid)
    monkeypatch.setattr(backends, "get_backend", lambda x: cpu)
    torch.testing.assert_close(actual, function(x, target_grid))


def test_blur_skips_tiles_outside_its_band(emulated_gpu, cuda):
    mmkernels.blur(make_noise(1, 1, 3, 320), (0, 1))
    ((first, _),) = cuda._product_passes.values()
    assert first.arguments[1].tolist() == [[[0, 5], [3, 9], [7, 13], [11, 17], [15, 20]]]


def test_long_axes_and_float64_use_fft(emulated_gpu, cuda):
    for f in make_noise(1, 1, 3, cuda.MAX_PRODUCT_LENGTH + 1), make_noise(1, 1, 5, 6, dtype=torch.float64):
        torch.testing.assert_close(mmkernels.solve_poisson(f), reference.solve_poisson(f))
    assert not cuda._product_passes


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_passes_its_self_test(emulated_gpu, cuda, kernel_argument_types, capability):
    emulated_gpu.capability = capability
    for symbol, argument_type in kernel_argument_types.items():
        kernel, scalar, dimension = symbol.rsplit("_", 2)
        like = torch.ones(1, 1, *[3] * int(dimension[0]), dtype=getattr(torch, scalar))
        fields = argument_type.struct._fields_
        arguments = argument_type(
            **{name: like if c_type is ctypes.c_void_p else 2 for name, c_type in fields}
        )
        for name in INDEX_FIELDS & vars(arguments).keys():
            setattr(arguments, name, like.int())
        with emulated_gpu.select_device(-1):
            cuda.get_kernel(Launch(kernel, arguments, like, accumulator=like, pass_count=2))
    assert [launch.symbol for launch in emulated_gpu.launches] == list(
        kernel_argument_types
    )  # each at the first attempt


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("point_count", [1, 128, 129])
def test_points_and_their_gradients_match_reference(emulated_gpu, capability, point_count):
    emulated_gpu.capability = capability
    tensors = [*testing.make_arguments("flow", (3, 9, 8), CPU)[0], 4 + 3 * make_noise(3, point_count, 2)]

    def run_flow(module):
        return testing.make_call(lambda v, mu, x: module.flow(v, mu, points=x, steps=3), tensors, {}, True)()

    torch.testing.assert_close(run_flow(mmkernels), run_flow(reference), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("capability", "grid", "atomics_per_particle"),
    [(90, (5, 6), 4), (80, (5, 6), 12), (90, (4, 5, 6), 8), (80, (4, 5, 6), 32)],
)
def test_flow_adjoint_flushes_once_for_particle_that_stays_in_its_cell(
    emulated_gpu, capability, grid, atomics_per_particle
):
    emulated_gpu.capability = capability
    v = torch.full((1, len(grid), *grid), 0.5, requires_grad=True)
    mmkernels.flow(v, torch.ones(1, 1, *grid)).sum().backward()
    adjoint = [launch for launch in emulated_gpu.launches if "adjoint" in launch.symbol][-1]
    assert adjoint.atomic_count == atomics_per_particle * v[0, 0].numel()


@pytest.mark.parametrize("grid", [(5, 6), (3, 4, 5)], ids=str)
@pytest.mark.parametrize("extreme_value", [torch.nan, torch.inf, -torch.inf, 3e38, -1e10])
def test_extreme_values_cause_no_invalid_access_and_nan_propagates(emulated_gpu, extreme_value, grid):
    v = make_noise(1, len(grid), *grid)
    mu = make_noise(1, 1, *grid)  # partly negative
    v.view(-1)[::7] = extreme_value
    v.requires_grad_()
    mu.requires_grad_()
    outputs = [
        mmkernels.flow(v, mu, steps=2),
        *(mmkernels.warp(mu, v, mode=m) for m in ("linear", "nearest")),
    ]
    sum(output.sum() for output in outputs).backward()
    assert mmkernels.count_folds(v).item() > 0
    if math.isnan(extreme_value):
        assert all(output.view(-1)[0].isnan() for output in outputs)


def test_zero_displacement_returns_image_bit_for_bit(emulated_gpu):
    image = make_noise(2, 3, 9, 20)
    assert torch.equal(mmkernels.warp(image, torch.zeros(2, 2, 9, 20)), image)


@pytest.mark.parametrize("grid", [(24, 20), (4, 12, 13)], ids=str)
def test_registration_matches_cpu(emulated_gpu, monkeypatch, grid):
    phantom = Phantom(grid)
    pair = phantom.image(0), phantom.image(phantom.es_frame), phantom.spacing
    options = {"levels": (Level(20, 3, 2, 10),), "steps": 2, "device": "cpu"}
    actual = mmreg.register(*pair, **options).forward
    assert any(launch.symbol.endswith(("program", "_step")) for launch in emulated_gpu.launches)
    monkeypatch.setattr(backends, "get_backend", lambda x: cpu)
    difference = actual - mmreg.register(*pair, **options).forward
    assert difference.square().mean().sqrt() < 1e-4 < 0.1 < actual.abs().max()  # voxels
