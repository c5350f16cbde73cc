import inspect
import math

import pytest
import torch

import mmkernels
from mmkernels import lowlevel, reference, testing
from mmkernels.ops import similarity

CPU = torch.device("cpu")


def test_cases_cover_every_operator_with_reference():
    public_names = {*mmkernels.__all__, *lowlevel.__all__}
    reference_names = {
        name
        for name, function in inspect.getmembers(reference, inspect.isfunction)
        if function.__module__.startswith(reference.__name__)
    }
    assert reference_names <= public_names
    assert {operator for operator, _ in testing.CASES} == reference_names


@pytest.mark.parametrize("dtype", testing.TOLERANCE, ids=str)
@pytest.mark.parametrize("size", [(2, 13, 20), (2, 5, 7, 9)], ids=testing.format_size)
@pytest.mark.parametrize(("operator", "options"), testing.CASES, ids=str)
def test_every_case_is_within_tolerance(operator, options, size, dtype, device):
    errors = testing.measure_errors(operator, options, size, dtype, torch.device(device))
    assert errors.is_acceptable(dtype), errors


@pytest.mark.parametrize("factor", [1.001, math.nan])
@pytest.mark.parametrize("kernel", testing.LOSS_KERNELS)
def test_measure_errors_detects_incorrect_loss_kernel(kernel, factor, monkeypatch):
    def compute_incorrectly(*tensors):
        results = getattr(reference, kernel)(*tensors)
        return tuple(factor * x for x in results) if isinstance(results, tuple) else factor * results

    monkeypatch.setattr(similarity, kernel, compute_incorrectly)
    assert not testing.measure_errors(kernel, {}, (1, 9, 11), torch.float32, CPU).is_acceptable(torch.float32)


def test_loss_arguments_sample_inside_near_and_far_beyond_grid():
    (_, _, _, displacement, factors), _ = testing.make_arguments("compute_moments", (2, 67, 72), CPU)
    rows = torch.arange(67)[:, None] + factors[:, 0, None, None] * displacement[:, 0]
    overshoot = (rows - rows.clamp(0, 66)).abs()
    assert set(overshoot.ceil().clamp(max=2).unique().tolist()) == {0, 1, 2}
