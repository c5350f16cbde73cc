"""Training in several processes under `torchrun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed

from mmreg.core.device import choose_device
from mmreg.core.errors import InputError


def choose_process_device(device: str | torch.device) -> torch.device:
    """Return this process's device. Under `torchrun`, each process takes the GPU of its local rank."""
    compute_device = choose_device(device)
    if compute_device.type != "cuda" or not _must_join_group():
        return compute_device
    local_rank = int(os.environ["LOCAL_RANK"])
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    gpu_count = torch.cuda.device_count()
    if process_count > gpu_count:
        raise InputError(
            f"torchrun started {process_count} processes on a machine with {gpu_count} GPU(s): "
            f"use --nproc-per-node {gpu_count}, or --device cpu"
        )
    return choose_device(f"cuda:{local_rank}")


@contextmanager
def join_process_group(device: torch.device, init_method: str) -> Iterator[None]:
    """Join the other processes for the duration of the block, if `torchrun` started several."""
    if not _must_join_group():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, init_method, world_size=int(os.environ["WORLD_SIZE"]), rank=int(os.environ["RANK"])
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


def is_main_process() -> bool:
    """Return whether this process has rank 0, before or after it joins the group."""
    if distributed.is_initialized():
        return distributed.get_rank() == 0
    return not _must_join_group() or int(os.environ["RANK"]) == 0


def _must_join_group() -> bool:
    """Return whether `torchrun` started several processes, and the caller has not joined them yet."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
