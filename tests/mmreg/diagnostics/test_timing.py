import torch

from mmreg.diagnostics import timing


def test_measure_seconds_synchronizes_gpu_before_each_clock_read(monkeypatch):
    events = []

    def read_clock():
        events.append("clock")
        return len(events)

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append(str(device)))
    monkeypatch.setattr(timing.time, "perf_counter", read_clock)
    assert timing.measure_seconds(lambda: events.append("call"), "cuda:1") == 3
    assert events == ["cuda:1", "clock", "call", "cuda:1", "clock"]
