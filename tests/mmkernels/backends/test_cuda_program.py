"""Recorded chains of kernels on the emulated GPU."""

import pytest
import torch

from mmkernels import backends, lowlevel
from mmkernels.backends import cpu


def run_chain(sources):
    grid = sources.shape[2:]
    v = lowlevel.solve_div_curl(sources, [1.0, 2.0, 1.5][: len(grid)], "slide")
    return lowlevel.resample(lowlevel.sample_image(sources, v), [3] * len(grid), [0.7] * len(grid))


def make_sources(batch_size, grid, seed):
    return torch.randn(batch_size, 2 * len(grid) - 2, *grid, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def assert_matches_cpu(monkeypatch):
    def compare_with_cpu(replayed, sources):
        actual = replayed(sources.clone())
        with monkeypatch.context() as patch:
            patch.setattr(backends, "get_backend", lambda x: cpu)
            torch.testing.assert_close(actual, run_chain(sources))

    return compare_with_cpu


def test_small_2d_chain_is_one_launch_without_graph(emulated_gpu, assert_matches_cpu):
    replayed = lowlevel.make_replayable(run_chain)
    assert_matches_cpu(replayed, make_sources(2, (6, 9), seed=0))
    emulated_gpu.launches.clear()
    assert_matches_cpu(replayed, make_sources(2, (6, 9), seed=1))
    assert [launch.symbol for launch in emulated_gpu.launches] == ["program"]
    assert emulated_gpu.capture_count == 0


def test_large_2d_chain_is_graph_unless_batch_fills_gpu(emulated_gpu, assert_matches_cpu, monkeypatch):
    monkeypatch.setattr("mmkernels.backends.cuda_program.MAX_FUSED_ELEMENTS", 10)
    assert_matches_cpu(lowlevel.make_replayable(run_chain), make_sources(132, (3, 4), seed=0))
    assert emulated_gpu.capture_count == 0
    assert_matches_cpu(lowlevel.make_replayable(run_chain), make_sources(2, (3, 4), seed=0))
    assert emulated_gpu.capture_count == 1


def test_one_graph_serves_other_tensors_and_similar_sizes(emulated_gpu, assert_matches_cpu):
    first, second = (lowlevel.make_replayable(run_chain) for _ in range(2))
    for seed in range(2):
        assert_matches_cpu(first, make_sources(4, (4, 5, 6), seed))
        assert_matches_cpu(second, make_sources(3, (3, 5, 7), seed))
    assert emulated_gpu.capture_count == 1


def test_program_joins_enclosing_capture(emulated_gpu, assert_matches_cpu):
    replayed = lowlevel.make_replayable(run_chain)
    replayed(make_sources(1, (3, 4, 5), seed=0))
    emulated_gpu.is_capturing = True
    assert_matches_cpu(replayed, make_sources(1, (3, 4, 5), seed=1))
    assert emulated_gpu.capture_count == 1


@pytest.mark.parametrize("grid", [(40, 56), (6, 20, 24)], ids=str)
def test_replay_equals_direct_call(device, grid):
    replayed = lowlevel.make_replayable(run_chain)
    for seed in range(3):
        sources = make_sources(5, grid, seed).to(device)
        torch.testing.assert_close(replayed(sources.clone()), run_chain(sources), rtol=1e-4, atol=1e-4)
