"""`solve_div_curl` by matrix products against the FFT, which sets each backend's `should_use_fft`."""

import pytest
import torch

import mmkernels
from mmkernels import backends
from mmkernels.runtime.plans import get_plan
from mmkernels.testing import format_size

# An axis of 2ᵏ + 1 nodes is the FFT's best case, and one of 2ᵏ the size that users have most often.
SIDES = {
    "cpu": [64, 65, 128, 129, 256, 257, 384, 512, 513],
    "cuda": [256, 257, 512, 513, 1024, 1025, 2048, 2049],
}
NODE_COUNT = {"cpu": 2**18, "cuda": 2**22}


@pytest.mark.parametrize("side", sorted({*SIDES["cpu"], *SIDES["cuda"]}))
def test_products_against_fft(harness, monkeypatch, side):
    if side not in SIDES[harness.device]:
        pytest.skip("far from this device's threshold")
    size = max(round(NODE_COUNT[harness.device] / side**2), 1), side, side
    mu, gamma = torch.rand(2, size[0], 1, side, side, device=harness.device)

    def make_call(use_fft, spacing):
        """Plans are cached by spacing, so each method keeps a separate one."""
        monkeypatch.setattr(backends.get_backend(mu), "should_use_fft", lambda *_: use_fft)
        mmkernels.solve_div_curl(mu, gamma, spacing=spacing)
        return lambda: mmkernels.solve_div_curl(mu, gamma, spacing=spacing)

    get_plan.cache_clear()
    harness.time_repeatedly(
        f"solve_div_curl by products against FFT, {format_size(size)}",
        make_call(use_fft=False, spacing=1),
        make_call(use_fft=True, spacing=2),
    )
    get_plan.cache_clear()
