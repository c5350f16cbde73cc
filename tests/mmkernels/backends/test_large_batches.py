"""Batches of over 2³¹ elements. All but the last item are zeros, which take no memory on a CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch

from mmkernels.lowlevel import resample

REQUIRED_BYTES = 12 * 2**30  # bytes on a CPU; a GPU holds the zeros too


@pytest.fixture
def append_to_zeros(device):
    """A function that puts an item after a batch of zeros: past 2³¹ elements, at `element_count` each."""
    if device == "cuda":
        torch.cuda.empty_cache()
        has_memory = torch.cuda.mem_get_info()[0] > 2 * REQUIRED_BYTES
    else:
        has_memory = get_available_bytes() > REQUIRED_BYTES
    if not has_memory:
        pytest.skip("a batch of over 2³¹ elements needs 12 GiB of free memory, or 24 GiB on a GPU")

    def make_batch(item, element_count):
        shape = 2**31 // element_count + 2, *item.shape[1:]
        x = torch.from_numpy(np.zeros(shape, np.float32)) if device == "cpu" else item.new_zeros(shape)
        x[-1:] = item
        return x

    return make_batch


def get_available_bytes():
    """Return the free memory within any container's limit, or 0 where the system does not report it."""

    def read_words(path):
        return Path(path).read_text().split() if Path(path).exists() else []

    meminfo = read_words("/proc/meminfo")
    limits = read_words("/sys/fs/cgroup/memory.max") + read_words(
        "/sys/fs/cgroup/memory/memory.limit_in_bytes"
    )
    free_bytes = 1024 * int(meminfo[meminfo.index("MemAvailable:") + 1]) if meminfo else 0
    return min([free_bytes, *(int(limit) for limit in limits if limit.isdigit())])


def test_kernels_index_past_two_to_31(
    device, append_to_zeros, operators, make_smooth_noise, assert_close_to_scale
):
    """One test, so that parallel runs never hold two such batches at once."""
    warp = operators["warp-linear"]
    flow = operators["flow-points"]
    image = make_smooth_noise((1, 64, 16, 15)).float().to(device)
    tensors = image, warp.make_arguments(device, image.shape[2:], 1)[1]
    assert_close_to_scale(warp(*(append_to_zeros(x, image.numel()) for x in tensors))[-1:], warp(*tensors))

    tensors = flow.make_arguments(device, (64, 64), 1)
    texel_element_count = 4 * 64 * 64
    assert_close_to_scale(
        flow(*(append_to_zeros(x, texel_element_count) for x in tensors))[-1:], flow(*tensors)
    )

    image = make_smooth_noise((1, 1, 128, 128)).float().to(device)
    grid_and_sigma = (16, 16), (0.5, 0.5)  # this runs the same product as the solves and `blur`
    assert_close_to_scale(
        resample(append_to_zeros(image, image.numel()), *grid_and_sigma)[-1:],
        resample(image, *grid_and_sigma),
    )
