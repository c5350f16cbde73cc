"""Records a chain of kernels once, and replays it without the Python code that launched them.

On a small grid a kernel takes less time than Python needs to allocate its result and pack its arguments.
A replay repeats only kernels and the calls of `run_and_record`. Any other computation would keep its first
result, so a dispatch mode rejects it while recording.

torch has no public API for such a mode. This module alone uses `TorchDispatchMode`, which its documentation
on extending torch imports from the same private module, and the two functions behind its stack.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# `with mode:` also saves and restores process-wide flags, which concurrent threads can leave set, and which
# would then disable torch.compile. These two change only the calling thread's stack, and are faster.
_push_mode = torch._C._push_on_torch_dispatch_stack
_pop_mode = partial(torch._C._pop_torch_dispatch_stack, None)

_ALLOCATIONS = {
    torch.ops.aten.empty.memory_format,
    torch.ops.aten.empty_like.default,
    torch.ops.aten.empty_strided.default,
    torch.ops.aten.new_empty.default,
    torch.ops.aten.new_empty_strided.default,
}


Replay = Callable[[], None]


class _Recorder(TorchDispatchMode):
    """Collects the steps of a replay, and rejects every torch operation that computes outside them."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Callable[[list[Any]], Replay], Any]] = []  # the arguments of `record_step`

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first dispatch imports torch._dynamo, which takes about a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _ALLOCATIONS:
            return op(*args, **kwargs or {})
        # `lift_fresh` wraps data from Python or NumPy, such as a result computed from `x.numpy()`.
        if op.is_view and op is not torch.ops.aten.lift_fresh.default:
            result = op(*args, **kwargs or {})
            # In inference mode `reshape`, `contiguous` and `to` arrive as view operations, but may copy.
            if _is_view(result, args[0]):
                return result
        raise RuntimeError(
            f"make_replayable cannot replay {op}, whose result would keep its first value. Write into an "
            "existing tensor through run_and_record, or compute it before the recorded function"
        )


def _is_view(result: Tensor | list[Tensor], base: Tensor) -> bool:
    address = base.untyped_storage().data_ptr()
    views = [result] if isinstance(result, Tensor) else result
    return all(view.untyped_storage().data_ptr() == address for view in views)


class _ThreadState(threading.local):
    recorder: _Recorder | None = None


_thread = _ThreadState()


def is_recording() -> bool:
    return _thread.recorder is not None


def _start_recording(recorder: _Recorder) -> None:
    _push_mode(recorder)
    _thread.recorder = recorder


def _stop_recording() -> None:
    _thread.recorder = None
    _pop_mode()


@contextmanager
def suspend_recording() -> Iterator[None]:
    """Neither record nor check this block, which computes constants such as the tables of a plan."""
    recorder = _thread.recorder
    if recorder is None:
        yield
        return
    _stop_recording()
    try:
        yield
    finally:
        _start_recording(recorder)


def record_step[T](join_steps: Callable[[list[T]], Replay], step: T) -> None:
    """Add `step` to the current recording. Consecutive steps with one `join_steps` are replayed together."""
    assert _thread.recorder is not None
    _thread.recorder.steps.append((join_steps, step))


def run_and_record(step: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """Call `step` in every run of the function that is being recorded, or at once if there is none.

    Args:
        step: A function that writes into tensors that exist already, such as `torch.add` with `out` or a
            bound in-place method. Its return value is discarded.
        *arguments: The positional arguments of `step`. A replay passes the same objects.
        **options: Its keyword arguments, likewise.
    """
    if is_recording():
        record_step(_join_calls, partial(step, *arguments, **options))
    else:
        step(*arguments, **options)


def _join_calls(calls: Sequence[Callable[[], Any]]) -> Replay:
    def run_calls() -> None:
        for call in calls:
            call()

    return run_calls


def allocate_tensor(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `like.new_empty(shape)`, without the recorder's check, which is slower than the allocation."""
    recorder = _thread.recorder
    if recorder is None:
        return like.new_empty(shape)
    _pop_mode()
    try:
        return like.new_empty(shape)
    finally:
        _push_mode(recorder)


def make_contiguous(x: Tensor) -> Tensor:
    """Return `x.contiguous()`, by a copy that a replay repeats."""
    if x.is_contiguous():
        return x
    copy = allocate_tensor(x, x.shape)
    run_and_record(copy.copy_, x)
    return copy


def make_replayable[R: Tensor | None](function: Callable[[Tensor], R]) -> Callable[[Tensor], R]:
    """Return a faster `function` for tensors of one shape, type and device.

    The first call records the kernels that `function` launches, and then runs them. Each later call copies
    its argument into the first call's, runs those kernels again, and returns the first call's result tensor
    with new values. So clone whatever must outlive the next call. Python code in `function` runs only once.

    On a GPU, consecutive kernels become one launch or one CUDA graph. If their batch sizes are equal, each
    item must depend on the same item of the earlier results alone.

    Args:
        function: A function of one tensor, which returns a tensor or None. It may call the kernels of
            `mmkernels.lowlevel` and `run_and_record`, allocate with `torch.empty` or `new_empty`, and take
            views.

    Returns:
        The function to call in its place.

    Raises:
        RuntimeError: At the first call of the result, if `function` performs any other torch operation or
            returns a tensor that requires a gradient.
        ValueError: At a later call, if the shape of the argument has changed.
    """
    recording: _Recording[R] | None = None

    def replay_function(x: Tensor) -> R:
        nonlocal recording
        if x.is_meta or is_recording():  # a nested call joins the outer recording
            return function(x)
        recording = recording or _Recording(function, x)
        recording.replay_steps(x)
        return recording.result

    return replay_function


class _Recording[R]:
    """The steps of one call of `function`, with the tensors that they read and write."""

    def __init__(self, function: Callable[[Tensor], R], argument: Tensor) -> None:
        recorder = _Recorder()
        _start_recording(recorder)
        try:
            self.result = function(argument)
        finally:
            _stop_recording()
        if isinstance(self.result, Tensor) and self.result.requires_grad:
            raise RuntimeError("make_replayable cannot replay autograd's graph: detach the function's inputs")
        self.argument = argument
        runs = groupby(recorder.steps, itemgetter(0))
        self.run_steps = _join_calls([join_steps([step for _, step in run]) for join_steps, run in runs])

    def replay_steps(self, x: Tensor) -> None:
        if x is not self.argument:
            if x.shape != self.argument.shape:
                raise ValueError(
                    f"x must have the recorded shape {tuple(self.argument.shape)}, not {tuple(x.shape)}"
                )
            self.argument.copy_(x)
        self.run_steps()
