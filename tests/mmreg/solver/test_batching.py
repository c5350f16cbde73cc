import gc
import weakref
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import mmreg
from mmreg import cli
from mmreg.config.presets import FULL_RESOLUTION
from mmreg.config.settings import Settings
from mmreg.solver import batching, moving_mesh_stage, pipeline
from mmreg.solver.resolve import resolve_settings

MEMORY_CASES = {
    "direct-2d": ((128, 128), (1.5, 1.5), {}),
    "direct-2d-coarse": ((64, 64), (4.0, 4.0), {}),
    "direct-3d": ((10, 96, 96), (10.0, 1.5, 1.5), {}),
    "direct-3d-isotropic": ((40, 48, 56), (2.0, 2.0, 2.0), {}),
    "direct-native": ((96, 96), (1.5, 1.5), {"levels": [(FULL_RESOLUTION, 3, 20, FULL_RESOLUTION)]}),
    "unet": ((128, 128), (1.5, 1.5), {"method": "unet"}),
    "unet-upsampling": ((64, 64), (5.0, 5.0), {"method": "unet", "refine": 0}),
    "siren": ((128, 128), (1.5, 1.5), {"method": "siren", "levels": [(4, 3, 2, 1.5)]}),
    "siren-thesis": (
        (64, 64),
        (1.5, 1.5),
        {"method": "siren", "preset": "thesis", "levels": [(FULL_RESOLUTION, 3, 10, FULL_RESOLUTION)]},
    ),
}


def measure_peak_bytes(function, device):
    """Return the peak reserved memory on a GPU, graph pools included, or that of live tensors on a CPU."""
    if device == "cuda":
        function()  # uploads the tables, and allocates the libraries' workspaces
        batching.release_graph_memory(torch.device(device))
        torch.cuda.reset_peak_memory_stats()
        reserved = torch.cuda.memory_reserved()
        function()
        return torch.cuda.max_memory_reserved() - reserved
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(("shape", "spacing", "options"), MEMORY_CASES.values(), ids=MEMORY_CASES)
def test_memory_estimate_bounds_the_peak(record_property, device, make_heart_pair, shape, spacing, options):
    pair = make_heart_pair(shape, spacing)
    config = resolve_settings(Settings(**options), len(shape))
    lattice = config.make_lattice(shape, spacing)
    stages = config.make_stages()
    estimate = max(stage.estimate_pair_bytes(lattice) for stage in stages)
    # The allocator's blocks of 2 and 20 MB would dominate a small batch on a GPU.
    pair_count = max(2**30 // estimate, 1) if device == "cuda" else 1
    fixed, moving = (torch.tensor(x).expand(pair_count, *shape) for x in (pair.fixed, pair.moving))
    peak = measure_peak_bytes(
        lambda: pipeline.register_tensors(fixed, moving, lattice, stages, device=torch.device(device)),
        device,
    )
    record_property("peak_over_estimate", peak / (pair_count * estimate))
    assert 0.15 < peak / (pair_count * estimate) < 1


@pytest.fixture
def limit_batch_size(monkeypatch):
    """A function that makes larger batches raise `make_error()` midway. It returns the sizes tried."""
    monkeypatch.setattr("mmreg.core.device._is_gpu", lambda device: True)

    def install(max_batch_size, make_error):
        batch_sizes = []
        earlier_inputs = []
        integrate = moving_mesh_stage._integrate_without_folds

        def integrate_or_fail(problem, fields):
            assert not any(reference() is not None for reference in earlier_inputs)
            batch_sizes.append(len(fields))
            if len(fields) > max_batch_size:
                earlier_inputs.append(weakref.ref(problem.pairs.images))
                raise make_error()
            return integrate(problem, fields)

        monkeypatch.setattr(moving_mesh_stage, "_integrate_without_folds", integrate_or_fail)
        return batch_sizes

    gc.disable()  # a failed attempt's tensors must be freed without it
    yield install
    gc.enable()


@pytest.mark.parametrize(
    "make_error",
    [
        lambda: torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        lambda: RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
        lambda: RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    ],
    ids=["torch", "driver", "cufft"],
)
def test_out_of_memory_halves_the_batch(make_heart_pair, limit_batch_size, make_error):
    pair = make_heart_pair()
    moving = [torch.tensor(pair.moving).roll(shift, 0) for shift in range(7)]
    options = {"spacing": pair.spacing, "device": "cpu", "refit": "never", "alignment": "none"}
    expected = mmreg.register_batch([pair.fixed] * 7, moving, **options)
    batch_sizes = limit_batch_size(2, make_error)
    fractions = []
    actual = mmreg.register_batch([pair.fixed] * 7, moving, progress=fractions.append, **options)
    assert batch_sizes == [7, 4, 2, 2, 2, 1]
    for result, unsplit in zip(actual, expected, strict=True):
        assert (result.forward - unsplit.forward).square().mean().sqrt() < 0.01
        assert result.loss_after == pytest.approx(unsplit.loss_after, abs=1e-4)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_out_of_memory_for_one_pair_is_a_one_line_error(limit_batch_size, tmp_path, capsys):
    limit_batch_size(0, lambda: torch.OutOfMemoryError("Tried to allocate\n2.00 GiB"))
    with pytest.raises(SystemExit, match="1"):
        cli.main(["demo", "--device", "cpu", "--out", str(tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory for one pair of 128×128 voxels" in line
    assert line.endswith("use --device cpu")


def test_other_errors_are_not_retried(make_heart_pair, limit_batch_size):
    pair = make_heart_pair()
    batch_sizes = limit_batch_size(0, lambda: RuntimeError("illegal memory access"))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        mmreg.register_batch([pair.fixed] * 2, [pair.moving] * 2, device="cpu")
    assert batch_sizes == [2]


@pytest.fixture
def limit_gpu_memory(cuda_device):
    """A function that lets torch's allocator reserve at most `byte_count` more bytes."""

    def install(byte_count):
        batching.release_graph_memory(torch.device(cuda_device))
        limit = torch.cuda.memory_reserved() + byte_count
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])

    yield install
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("megabytes", [60, 100, 140, 180, 220])  # some run out during a capture
def test_batch_larger_than_gpu_memory_is_split(make_heart_pair, limit_gpu_memory, megabytes):
    pair = make_heart_pair((128, 128), (1.5, 1.5))
    expected = mmreg.register(pair.fixed, pair.moving, pair.spacing, device="cuda").forward
    limit_gpu_memory(megabytes * 2**20)
    results = mmreg.register_batch([pair.fixed] * 64, [pair.moving] * 64, pair.spacing, device="cuda")
    assert max((result.forward - expected).square().mean().sqrt() for result in results) < 0.05


def test_pair_larger_than_gpu_memory_raises_and_leaves_the_gpu_usable(make_heart_pair, limit_gpu_memory):
    limit_gpu_memory(100 * 2**20)
    with pytest.raises(MemoryError, match="out of memory for one pair of 160×192×224 voxels"):
        mmreg.register(*torch.rand(2, 160, 192, 224), device="cuda")
    pair = make_heart_pair()
    result = mmreg.register(pair.fixed, pair.moving, pair.spacing, device="cuda")
    assert result.loss_after < result.loss_before
