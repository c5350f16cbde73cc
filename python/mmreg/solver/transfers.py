"""Overlaps the copies between the host and a GPU with the computation of another batch."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

Submit = Callable[[Callable[[], Any]], Future]


@contextmanager
def open_transfer_queue(host_device: torch.device, device: torch.device) -> Iterator[Submit]:
    """Yield a function that queues a task of blocking copies between the two devices.

    Between a CPU and a GPU, the tasks run in another thread and on another stream, each after the work that
    was on the current stream when it was queued. Otherwise they run at once.
    """
    if (host_device.type, device.type) != ("cpu", "cuda"):
        yield _run_task
        return
    stream = torch.cuda.Stream(device, priority=-1)  # not from the pool that graphs are captured on

    def run_after_event(task: Callable[[], Any], event: torch.cuda.Event) -> Any:
        event.synchronize()
        with torch.cuda.stream(stream):
            return task()

    with ThreadPoolExecutor(1) as thread:
        yield lambda task: thread.submit(
            run_after_event, task, torch.cuda.current_stream(device).record_event()
        )


def _run_task(task: Callable[[], Any]) -> Future:
    future: Future = Future()
    future.set_result(task())
    return future
