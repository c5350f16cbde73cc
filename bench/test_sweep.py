"""Sizes for which nothing was tuned: odd, non-square, very small, very large, and next to a power of two."""

import math
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import mmkernels
import mmreg
from mmkernels import reference
from mmkernels.testing import format_size, make_arguments, make_call
from mmreg.diagnostics.demo import make_phantom_pair
from mmreg.phantom import Phantom

from .test_operators import DIFFERENTIABLE_OPERATORS, PASS_NAMES, format_size_id, parametrize_backward

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("thread_count")]

SIZES = [  # (batch, *grid)
    (1, 48, 48),
    (64, 48, 48),
    (4, 127, 127),  # 127 and 129 nodes give the reference's sine and cosine transforms a fast FFT length
    (4, 129, 129),
    (2, 217, 255),
    (1, 1024, 1024),
    (1, 24, 96, 96),
    (1, 160, 192, 224),
]
COMPILED_SIZES = [(4, 129, 129), (1, 24, 96, 96)]
GRID_SHAPES = list(dict.fromkeys(size[1:] for size in SIZES))
# Above this, flows take one time step, because for ten the reference saves 3 kB for each node.
MAX_MULTISTEP_NODE_COUNT = 5e5


@pytest.fixture(params=[1, 2], ids=["1thread", "2threads"])
def thread_count(request, device):
    """Each number of CPU threads, which torch uses during the test."""
    if device == "cuda" and request.param > 1:
        pytest.skip("the number of CPU threads does not matter on a GPU")
    previous_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(previous_count)


def measure_peak_megabytes(function, device):
    """Return the peak memory of torch's tensors during a call, beyond what was allocated before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0)) / 1e6


def compare_with_reference(harness, operator, size, backward, compile_reference=False, single_step=False):
    tensors, options = make_arguments(operator, size, harness.device)
    name = f"{operator}, {PASS_NAMES[backward]}"
    node_count = math.prod(size)
    if "steps" in options and (single_step or node_count > MAX_MULTISTEP_NODE_COUNT):
        name += ", 1 step"
        options = options | {"steps": 1}
    reference_function = getattr(reference, operator)
    if compile_reference:
        name += ", compiled reference"
        torch.compiler.reset()
        compile_options = {"layout_optimization": not backward}  # it breaks the gradient of `lncc`'s padding
        reference_function = torch.compile(reference_function, dynamic=False, options=compile_options)
    call_fused = make_call(getattr(mmkernels, operator), tensors, options, backward)
    call_reference = make_call(reference_function, tensors, options, backward)
    if compile_reference:
        call_reference()  # compiles it, which the harness would take for the duration of a call
    row = harness.time_repeatedly(f"{name}, {format_size(size)}", call_fused, call_reference)
    peak_mb = measure_peak_megabytes(call_fused, harness.device)
    row.note = f"{1e6 * row.ours / node_count:.3g} ns a node, peak {peak_mb:.3g} MB"


@pytest.mark.parametrize("size", SIZES, ids=format_size_id)
@parametrize_backward
@pytest.mark.parametrize("operator", ["solve_poisson", *DIFFERENTIABLE_OPERATORS])
def test_eager(harness, operator, size, backward):
    compare_with_reference(harness, operator, size, backward)


@pytest.mark.parametrize("size", SIZES, ids=format_size_id)
def test_count_folds(harness, size):
    compare_with_reference(harness, "count_folds", size, backward=False)


@pytest.mark.parametrize("size", COMPILED_SIZES, ids=format_size_id)
@parametrize_backward
@pytest.mark.parametrize("operator", ["solve_poisson", *DIFFERENTIABLE_OPERATORS])
def test_compiled(harness, operator, size, backward):
    """Flows take one time step, because compiling the reference for ten takes minutes."""
    compare_with_reference(harness, operator, size, backward, compile_reference=True, single_step=True)


def test_compiled_in_ten_steps(harness):
    compare_with_reference(harness, "moving_mesh", COMPILED_SIZES[0], backward=True, compile_reference=True)


@pytest.mark.parametrize("shape", GRID_SHAPES, ids=format_size_id)
def test_register(harness, shape):
    """The voxels are 1.5 mm for every shape, so that the meshes grow with the image."""
    pair = make_phantom_pair(Phantom(shape, (1.5,) * len(shape), noise=0.02))
    register = partial(mmreg.register, pair.fixed, pair.moving, pair.spacing, device=harness.device)
    row = harness.time_repeatedly(f"register, {format_size((1, *shape))}", register)
    peak_mb = measure_peak_megabytes(register, harness.device)
    row.note = f"{1e3 * row.ours / math.prod(shape):.3g} µs a voxel, peak {peak_mb:.3g} MB"
