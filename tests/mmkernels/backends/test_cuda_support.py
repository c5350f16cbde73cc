import sys
from unittest.mock import MagicMock

import pytest
import torch

from mmkernels.lowlevel import check_gpu_supported, find_supported_gpus


@pytest.fixture(autouse=True)
def mock_gpus(monkeypatch):
    """Three GPUs, of which the second is too old."""
    capabilities = [(8, 0), (7, 5), (9, 0)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Mock GPU")
    for package in "cupy", "triton":
        monkeypatch.setitem(sys.modules, package, MagicMock())
    find_supported_gpus.cache_clear()
    yield
    find_supported_gpus.cache_clear()


def test_find_supported_gpus_skips_old_gpus():
    assert find_supported_gpus() == (0, 2)


def test_check_gpu_supported_raises_only_for_old_gpu():
    check_gpu_supported(2)
    with pytest.raises(NotImplementedError, match=r"8\.0 or later, but cuda:1 \(Mock GPU\) has 7\.5"):
        check_gpu_supported(1)
