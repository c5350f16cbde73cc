import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from mmkernels import lowlevel
from mmkernels.backends import cpu
from mmkernels.lowlevel import make_replayable, run_and_record
from mmkernels.ops import fields
from mmkernels.runtime.plans import get_plan

UNREPLAYABLE_OPERATIONS = {
    "multiply": lambda x: x * 1.0,
    "in-place": lambda x: x.mul_(2),
    "out": lambda x: torch.neg(x, out=x),
    "clone": lambda x: x.clone(),
    "zeros": lambda x: x.new_zeros(x.shape),
    "item": lambda x: x[0, 0, 0, 0].item(),
    "numpy": lambda x: torch.from_numpy(2 * x.numpy()),
    "copying-contiguous": lambda x: x.mT.contiguous(),
    "copying-reshape": lambda x: x.mT.reshape(-1),
    "copying-flatten": lambda x: x.mT.flatten(),
    "copying-to": lambda x: x.to(torch.float64),
    "advanced-index": lambda x: x[:, [1, 0]],
}


@pytest.fixture(params=[False, True], ids=["grad-mode", "inference-mode"], autouse=True)
def inference_mode(request):
    """In inference mode, composite operations reach a dispatch mode undecomposed."""
    with torch.inference_mode(request.param):
        yield


@pytest.fixture
def images():
    return list(torch.rand(3, 1, 2, 6, 7, generator=torch.Generator().manual_seed(0)))


def shrink_image(x):
    return lowlevel.resample(x, (4, 5), (1.0, 1.0))


def assert_replays_equal_calls(function, images):
    replayed = make_replayable(function)
    for x in images:
        assert torch.equal(replayed(x.clone()), function(x))


def test_replay_runs_python_once_and_reuses_result_tensor(images):
    calls = []
    replayed = make_replayable(lambda x: calls.append(x) or shrink_image(x))
    first_result = replayed(images[0])
    assert replayed(images[1]) is first_result
    assert torch.equal(first_result, shrink_image(images[1]))
    assert len(calls) == 1


@pytest.mark.parametrize("operation", UNREPLAYABLE_OPERATIONS)
def test_recording_raises_on_unreplayable_operation(operation, images):
    replayed = make_replayable(lambda x: UNREPLAYABLE_OPERATIONS[operation](shrink_image(x)))
    with pytest.raises(RuntimeError, match=r"cannot replay aten\.\w+"):
        replayed(images[0])


def test_recording_raises_on_unreplayable_operation_inside_kernel(images, monkeypatch):
    monkeypatch.setattr(fields, "allocate_tensor", torch.Tensor.new_zeros)
    with pytest.raises(RuntimeError, match=r"cannot replay aten\.new_zeros"):
        make_replayable(lowlevel.mark_folds)(images[0])


def test_recording_raises_on_kernel_called_through_dispatcher(images):
    with pytest.raises(RuntimeError, match=r"cannot replay mmkernels\.mark_folds"):
        make_replayable(torch.ops.mmkernels.mark_folds)(images[0])


def test_recording_raises_on_result_that_requires_grad():
    with torch.inference_mode(False), pytest.raises(RuntimeError, match="cannot replay autograd"):
        make_replayable(shrink_image)(torch.ones(1, 1, 6, 7, requires_grad=True))


def test_replay_raises_on_changed_shape(images):
    replayed = make_replayable(shrink_image)
    replayed(images[0])
    with pytest.raises(ValueError, match=r"recorded shape \(1, 2, 6, 7\), not \(1, 1, 6, 7\)"):
        replayed(images[1][:, :1])


def test_views_allocations_and_recorded_steps_are_replayed(images):
    def compute_difference(x):
        first, second = shrink_image(x).contiguous().to(torch.float32).reshape(2, 20).chunk(2)
        difference = torch.empty_like(first)
        run_and_record(torch.sub, first, second, out=difference)
        run_and_record(difference[:, ::2].mul_, 3)
        return difference.mT

    assert_replays_equal_calls(compute_difference, images)


@pytest.mark.parametrize("is_contiguous", [True, False], ids=["contiguous", "strided"])
@pytest.mark.parametrize("use_fft", [False, True], ids=["product", "fft"])
def test_every_kernel_replays_with_new_values(
    use_fft, is_contiguous, grid, make_kernel_calls, monkeypatch, request
):
    monkeypatch.setattr(cpu, "should_use_fft", lambda *_: use_fft)
    request.addfinalizer(get_plan.cache_clear)

    def copy_tensor(x):
        return (
            x.clone(memory_format=torch.contiguous_format)
            if is_contiguous
            else torch.stack([x, x], -1)[..., 0]
        )

    def check_kernel(kernel, arguments):
        arguments = [copy_tensor(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        recorded = SimpleNamespace()

        def call_kernel(x):
            recorded.results = kernel(*arguments)
            return x

        get_plan.cache_clear()  # so that the plan is made while recording
        replayed = make_replayable(call_kernel)
        replayed(arguments[0])
        for x in arguments:
            if isinstance(x, torch.Tensor):
                x.mul_(0.5)
        replayed(arguments[0])
        torch.testing.assert_close(recorded.results, kernel(*arguments), rtol=0, atol=0)

    for kernel, argument_lists in make_kernel_calls("cpu", grid).items():
        for arguments in argument_lists:
            check_kernel(kernel, arguments)


def test_nested_replayable_joins_outer_recording(images):
    inner = make_replayable(shrink_image)
    inner(images[2].clone())
    assert_replays_equal_calls(lambda x: lowlevel.resample(inner(x), (3, 3)), images)


def test_failed_recording_leaves_no_steps(images):
    total = torch.zeros(())
    errors = [KeyError("the first call fails")]

    def increment_total(x):
        run_and_record(total.add_, 1)
        if errors:
            raise errors.pop()
        return x

    replayed = make_replayable(increment_total)
    with pytest.raises(KeyError):
        replayed(images[0])
    for x in images:
        replayed(x)
    assert total.item() == len(images)


def test_overlapping_recordings_in_threads_are_independent():
    barrier = threading.Barrier(2, timeout=60)

    def record_and_replay(value):
        def wait_then_shrink(x):
            barrier.wait()
            result = shrink_image(x)
            barrier.wait()
            return result

        replayed = make_replayable(wait_then_shrink)
        replayed(torch.zeros(1, 1, 6, 7))
        return replayed(torch.full((1, 1, 6, 7), value)).mean().item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(record_and_replay, [1.0, 2.0])) == pytest.approx([1, 2])
    assert not is_in_torch_dispatch_mode()


def test_meta_tensors_call_function_every_time():
    replayed = make_replayable(lambda x: shrink_image(x) * 2)
    assert [replayed(torch.empty(n, 1, 6, 7, device="meta")).shape[0] for n in (1, 2)] == [1, 2]
