"""Each fused operator against its reference implementation in `mmkernels.reference`, on the same tensors."""

import pytest

import mmkernels
from mmkernels import reference
from mmkernels.testing import format_size, make_arguments, make_call

from .memory import measure_saved_megabytes

# (batch, *grid), by name and device type.
SIZES = {
    "2d-small": {"cpu": (1, 128, 128), "cuda": (1, 128, 128)},
    "2d-large": {"cpu": (8, 128, 128), "cuda": (64, 128, 128)},
    "3d-small": {"cpu": (1, 10, 48, 48), "cuda": (1, 10, 48, 48)},
    "3d-large": {"cpu": (1, 12, 128, 128), "cuda": (8, 12, 128, 128)},
}
POISSON_SIZES = [
    (16, 64, 64),
    (16, 128, 128),
    (16, 256, 256),
    (64, 128, 128),
    (1, 10, 48, 48),
    (4, 24, 96, 96),
]
DIFFERENTIABLE_OPERATORS = ["solve_div_curl", "flow", "moving_mesh", "warp", "lncc"]
PASS_NAMES = {False: "forward", True: "forward+backward"}  # by the value of `backward`

parametrize_backward = pytest.mark.parametrize("backward", PASS_NAMES, ids=PASS_NAMES.get)


def format_size_id(size):
    return "x".join(map(str, size))


def compare_with_reference(harness, operator, size, backward):
    tensors, options = make_arguments(operator, size, harness.device)
    harness.time_repeatedly(
        f"{operator}, {PASS_NAMES[backward]}, {format_size(size)}",
        make_call(getattr(mmkernels, operator), tensors, options, backward),
        make_call(getattr(reference, operator), tensors, options, backward),
    )


@pytest.mark.parametrize("size", POISSON_SIZES, ids=format_size_id)
@parametrize_backward
def test_solve_poisson(harness, size, backward):
    compare_with_reference(harness, "solve_poisson", size, backward)


@pytest.mark.parametrize("size_name", SIZES)
@parametrize_backward
@pytest.mark.parametrize("operator", DIFFERENTIABLE_OPERATORS)
def test_operator(harness, operator, size_name, backward):
    compare_with_reference(harness, operator, SIZES[size_name][harness.device], backward)


@pytest.mark.parametrize("size_name", SIZES)
def test_count_folds(harness, size_name):
    compare_with_reference(harness, "count_folds", SIZES[size_name][harness.device], backward=False)


@pytest.mark.parametrize("size_name", SIZES)
def test_moving_mesh_memory(harness, size_name):
    size = SIZES[size_name][harness.device]
    tensors, options = make_arguments("moving_mesh", size, harness.device)
    our_mb = harness.benchmark.pedantic(measure_saved_megabytes, (mmkernels.moving_mesh, tensors, options))
    baseline_mb = measure_saved_megabytes(reference.moving_mesh, tensors, options)
    name = f"moving_mesh, kept for backward, {format_size(size)}"
    harness.record_row(name, "MB", our_mb, baseline_mb, baseline_mb / our_mb)
