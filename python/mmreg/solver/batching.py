"""Chooses which pairs are fitted at once, and splits a batch that runs out of GPU memory."""

import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from mmkernels.lowlevel import release_graph_memory, skip_dispatcher
from mmreg.core.device import GpuMemoryError, convert_out_of_memory
from mmreg.core.lattice import Lattice
from mmreg.solver.stage import Stage

CPU_VOXELS_PER_THREAD = 2**16  # as many as one thread keeps in its caches
MAX_GPU_VOXELS = 2**24  # a larger batch is no faster for each pair
MAX_MIXED_VOXELS = 2**21  # one larger pair occupies a GPU
MAX_MIXED_AXIS_SIZE = 512  # nodes; a padded batch has no solve by FFT
MAX_PADDING_FACTOR = 1.6
# A fit that needs more than this fraction of a GPU's memory does not keep its graphs' pool for the next fit.
MAX_RETAINED_FRACTION = 1 / 8

logger = logging.getLogger(__name__)


def partition_geometries(lattices: Sequence[Lattice], item_counts: Sequence[int]) -> list[list[int]]:
    """Return the indices of `lattices` in groups that are worth padding to one batch.

    The work on the native grid follows the shape, and that on the pyramid the physical size. Padding may
    multiply each by at most `MAX_PADDING_FACTOR`.
    """
    sizes = np.array([[x.shape, x.lengths] for x in lattices])  # (lattices, 2, D)
    volumes = sizes.prod(2)
    counts = np.array(item_counts)
    groups: list[list[int]] = []
    for index in np.argsort(-volumes[:, 1], kind="stable").tolist():
        for group in groups:
            members = [*group, index]
            padded_volumes = counts[members].sum() * sizes[members].max(0).prod(1)
            if (padded_volumes <= MAX_PADDING_FACTOR * counts[members] @ volumes[members]).all():
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def should_mix_geometries(lattice: Lattice, device: torch.device) -> bool:
    """Return whether images on `lattice` gain from sharing a batch with other geometries.

    A CPU is as fast on a few pairs as on many, so padding would only add work.
    """
    is_small = math.prod(lattice.shape) <= MAX_MIXED_VOXELS and max(lattice.shape) <= MAX_MIXED_AXIS_SIZE
    return device.type == "cuda" and is_small


def run_in_batches(
    fit_batch: Callable[[range, range], None],
    pair_count: int,
    lattice: Lattice,
    stages: Sequence[Stage],
    device: torch.device,
) -> None:
    """Call `fit_batch` with consecutive parts of `range(pair_count)`, each small enough for `device`.

    Its second argument is the part that is expected next, which is empty at the end.
    A call that runs out of GPU memory is repeated with half as many pairs, so it must have had no effect.

    Raises:
        GpuMemoryError: A single pair does not fit.
    """
    pair_bytes = max(stage.estimate_pair_bytes(lattice) for stage in stages) if device.type == "cuda" else 0
    batch_size = min(_choose_batch_size(math.prod(lattice.shape), pair_bytes, device), pair_count)
    task = f"one pair of {'×'.join(map(str, lattice.shape))} voxels"
    start = 0
    is_retry = False
    while start < pair_count:
        stop = min(start + batch_size, pair_count)
        try:
            with (
                convert_out_of_memory(task, device, "free some of its memory, or use --device cpu"),
                skip_dispatcher(),
            ):
                fit_batch(range(start, stop), range(stop, min(stop + batch_size, pair_count)))
        except GpuMemoryError:
            if stop - start == 1 and is_retry:
                raise
            batch_size = math.ceil((stop - start) / 2)
            is_retry = True
            logger.debug("%s is out of memory; trying %d pair(s) at once", device, batch_size)
        else:
            start = stop
            is_retry = False
        if is_retry:  # not in the handler, where the traceback still references the failed call's tensors
            release_graph_memory(device)
    if pair_bytes and batch_size * pair_bytes > MAX_RETAINED_FRACTION * _get_total_bytes(device):
        release_graph_memory(device)


def _choose_batch_size(voxel_count: int, pair_bytes: int, device: torch.device) -> int:
    if device.type != "cuda":
        return max(CPU_VOXELS_PER_THREAD * torch.get_num_threads() // voxel_count, 1)
    return max(min(_get_available_bytes(device) // pair_bytes, MAX_GPU_VOXELS // voxel_count), 1)


def _get_available_bytes(device: torch.device) -> int:
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def _get_total_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
