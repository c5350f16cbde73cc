"""Fixtures shared by the tests and the benchmarks."""

import os
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="run only the tests that use the device fixture, on this device",
    )


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        available_devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        selected_device = metafunc.config.getoption("--device")
        devices = [selected_device] if selected_device else available_devices
        metafunc.parametrize("device", devices, indirect=True, scope="session")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device"):
        config.hook.pytest_deselected(items=[item for item in items if "device" not in item.fixturenames])
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture(scope="session")
def data_directory() -> Path:
    """The directory of real cardiac MRI, which is outside the repository. Skips the test if it is missing."""
    default_directory = Path(__file__).resolve().parents[1] / "shared" / "data"
    directory = Path(os.environ.get("MMREG_DATA") or default_directory)
    if not directory.is_dir():
        pytest.skip(f"no cardiac MRI at {directory}: set MMREG_DATA to its directory")
    return directory.resolve()


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> str:
    """Each available device type, or the one selected by --device."""
    return request.param


@pytest.fixture(scope="session")
def cuda_device(device: str) -> str:
    """`device`, for a test that needs a GPU. Skips the test on the CPU."""
    if device != "cuda":
        pytest.skip("needs a GPU")
    return device
