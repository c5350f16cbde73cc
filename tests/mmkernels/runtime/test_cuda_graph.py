from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from mmkernels.runtime import cuda_graph


def test_graph_is_captured_after_one_eager_call_then_replayed_with_each_argument(monkeypatch):
    """With mocks of torch.cuda, under which a capture runs nothing."""
    pytest.importorskip("cupy")
    calls = []
    capturing_graphs = []
    pools = []

    class MockCudaTensor(torch.Tensor):
        is_cuda = True

    class MockGraph:
        def capture_begin(self, pool, capture_error_mode):
            capturing_graphs.append(self)
            pools.append(pool)

        def capture_end(self):
            capturing_graphs.clear()

        def pool(self):
            return self

        def replay(self):
            calls.append(("replay", self.argument.item()))

    def run_iteration(x):
        if capturing_graphs:
            capturing_graphs[0].argument = x
        else:
            calls.append(("eager", x.item()))

    monkeypatch.setattr(cuda_graph, "_states", {})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr("mmkernels.backends.cuda.kept_by", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", MockGraph)
    for name in "device", "stream", "Stream":
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=lambda: None))
    for _ in range(2):
        run_in_graph = cuda_graph.wrap_in_cuda_graph(run_iteration)
        for x in 1, 2, 3:
            run_in_graph(torch.tensor(x).as_subclass(MockCudaTensor))
    assert calls == [("eager", 1), ("replay", 2), ("replay", 3)] * 2
    assert pools[0] is None
    assert isinstance(pools[1], MockGraph)


def test_wrap_in_cuda_graph_calls_iteration_directly_on_cpu():
    arguments = []
    run_iteration = cuda_graph.wrap_in_cuda_graph(arguments.append)
    for x in torch.arange(3):
        run_iteration(x)
        assert arguments[-1] is x


def test_release_graph_memory_drops_latest_graph_of_gpu_only(monkeypatch):
    state = cuda_graph._DeviceState(latest_graph="graph")
    graphs_at_release = []
    monkeypatch.setattr(cuda_graph, "_states", {0: state})
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: graphs_at_release.append(state.latest_graph))
    cuda_graph.release_graph_memory(torch.device("cpu"))
    assert state.latest_graph == "graph"
    cuda_graph.release_graph_memory(torch.device("cuda", 0))
    assert graphs_at_release == [None]
