"""What a registration costs the host and the GPU's front end, counted on the emulated backend."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

import mmreg
from mmreg.phantom import Phantom
from mmreg.registration import groups

pytestmark = pytest.mark.filterwarnings("ignore:.*probably failed")

WAITS = {"item", "tolist", "numpy", "nonzero", "cpu", "equal", "__bool__", "__int__", "__float__"}


class TorchCallCounter(TorchFunctionMode):
    """Counts the calls of torch by name, except for reads of a tensor's attributes."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ != "__get__":
            self.counts[function.__name__] += 1
        return function(*arguments, **options or {})


def register_phantoms(grid, spacings, iteration_count=2):
    """Register one stacked pair for each spacing, with one level."""
    phantom = Phantom(grid)
    fixed, moving = (torch.tensor(phantom.image(k)).expand(len(spacings), *grid) for k in (0, 2))
    levels = [(20, iteration_count, 1, 12)]
    return mmreg.register_batch(fixed, moving, spacings, levels=levels, steps=1, device="cpu")


def test_2d_iteration_is_one_launch(emulated_gpu):
    launch_counts = []
    for iteration_count in 1, 1, 4:  # the first call also runs the self-tests
        emulated_gpu.launches.clear()
        register_phantoms((20, 24), [(6.0, 6.0)], iteration_count)
        launch_counts.append(len(emulated_gpu.launches))
    assert launch_counts[2] - launch_counts[1] == 3
    assert emulated_gpu.capture_count == 0


def test_second_call_of_same_size_captures_no_graph(emulated_gpu):
    for _ in range(2):
        register_phantoms((3, 10, 12), [(25.0, 10.0, 10.0)], iteration_count=1)
        assert emulated_gpu.capture_count == 1


@pytest.mark.parametrize("spacings", [[(6.0, 6.0)], [(6.0, 6.0), (6.5, 6.5)]], ids=["one", "mixed"])
def test_launches_waits_and_host_operations_do_not_grow_with_batch(
    emulated_gpu, monkeypatch, disable_numpy_formulas, spacings
):
    disable_numpy_formulas()
    monkeypatch.setattr(groups, "should_mix_geometries", lambda lattice, device: True)
    costs = []
    for repeat_count in 2, 2, 5, 5:  # a size's first call also uploads tables
        emulated_gpu.launches.clear()
        with TorchCallCounter() as counter:
            register_phantoms((16, 20), spacings * repeat_count)
        costs.append((len(emulated_gpu.launches), counter.counts))
    assert costs[1] == costs[3]
    assert 0 < sum(costs[3][1][name] for name in WAITS) < 30
    assert emulated_gpu.synchronize_count == 0
