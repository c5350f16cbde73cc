import json
import sys
from types import SimpleNamespace

import pytest
import torch

import mmreg
from mmkernels import backends
from mmreg import cli
from mmreg.core.device import GpuMemoryError, choose_device, convert_out_of_memory
from mmreg.training.trainer import Trainer

# For each reason why the CUDA backend cannot load: a part of its message, and the error of `mmkernels`.
BACKEND_FAILURES = {
    "no-cupy": ("pip install cupy-cuda13x triton", ImportError),
    "no-triton-on-cuda-12": ("pip install cupy-cuda12x triton", ImportError),
    "no-nvrtc": ("uninstall it, then pip install cupy-cuda13x", ImportError),
    "no-c-compiler": ("install a C compiler", ImportError),
    "rocm": ("not ROCm", NotImplementedError),
    "old-gpu": ("need compute capability 8.0 or later, but cuda:0 (Mock GPU) has 7.5", NotImplementedError),
}


@pytest.fixture(params=BACKEND_FAILURES)
def unusable_gpu(request, mock_gpus, monkeypatch):
    """A GPU on which the CUDA backend cannot load."""
    mock_gpus((7, 5) if request.param == "old-gpu" else (9, 0))
    match request.param:
        case "no-cupy":
            monkeypatch.setitem(sys.modules, "cupy", None)
        case "no-triton-on-cuda-12":
            monkeypatch.setitem(sys.modules, "triton", None)
            monkeypatch.setattr(torch.version, "cuda", "12.8")
        case "no-nvrtc":
            sys.modules["cupy"].cuda.nvrtc.getVersion.side_effect = RuntimeError("libnvrtc.so.12")
        case "no-c-compiler":
            sys.modules["triton"].runtime.driver = None
        case "rocm":
            monkeypatch.setattr(torch.version, "hip", "7.0")
    message, error_type = BACKEND_FAILURES[request.param]
    return SimpleNamespace(message=message, error_type=error_type)


def run_command(capsys, *arguments):
    """Return the exit status and the lines of standard error."""
    with pytest.raises(SystemExit) as raised:
        cli.main(list(map(str, arguments)))
    return raised.value.code, capsys.readouterr().err.splitlines()


@pytest.mark.filterwarnings("always")
def test_auto_runs_on_the_cpu_and_warns_once(unusable_gpu, make_heart_pair, recwarn):
    pair = make_heart_pair()
    results = [mmreg.register(pair.fixed, pair.moving, pair.spacing) for _ in range(2)]
    assert [result.device for result in results] == ["cpu", "cpu"]
    (warning,) = recwarn
    assert str(warning.message).startswith("running on the CPU")
    assert unusable_gpu.message in str(warning.message)


@pytest.mark.parametrize("command", ["demo --device cuda", "demo --device cuda:0", "check"])
def test_explicit_cuda_and_the_self_check_are_one_line_errors(unusable_gpu, capsys, command):
    status, (line,) = run_command(capsys, *command.split())
    assert status == 1
    assert unusable_gpu.message in line


def test_cuda_tensor_is_an_error_in_mmkernels(unusable_gpu):
    with pytest.raises(unusable_gpu.error_type) as raised:
        backends._load_backend.__wrapped__(torch.device("cuda", 0))
    assert unusable_gpu.message in str(raised.value)


@pytest.mark.parametrize(
    ("capabilities", "expected"), [([(8, 0), (9, 0)], "cuda"), ([(6, 1), (8, 6)], "cuda:1")]
)
def test_auto_chooses_a_supported_gpu(mock_gpus, capabilities, expected):
    mock_gpus(*capabilities)
    assert choose_device("auto") == torch.device(expected)


def test_batch_command_runs_on_the_cpu_and_warns_once(acdc_directory, tmp_path, capfd):
    dask = pytest.importorskip("dask")
    pytest.importorskip("distributed")
    rocm_script = "import torch\ntorch.cuda.is_available = lambda: True\ntorch.version.hip = '7.0'"
    rows = [
        ",".join(map(str, [case.name, *sorted(case.glob("*[0-9].nii.gz"))]))
        for case in acdc_directory.iterdir()
    ]
    (tmp_path / "cases.csv").write_text("\n".join(["id,fixed,moving", *rows]))
    options = "--out", tmp_path / "results", "--outputs", "fields", "--workers", 2
    with dask.config.set({"distributed.worker.preload": [rocm_script]}):
        status, lines = run_command(capfd, "batch", tmp_path / "cases.csv", *options)
    assert status == 0
    assert sum("running on the CPU" in line for line in lines) == 1
    records = [json.loads(path.read_text()) for path in tmp_path.glob("results/*/result.json")]
    assert {record["device"] for record in records} == {"cpu"}


@pytest.mark.parametrize("local_rank", ["0", "2"])
def test_more_torchrun_processes_than_gpus_is_a_one_line_error(mock_gpus, monkeypatch, capsys, local_rank):
    mock_gpus((9, 0), (9, 0))
    for name, value in {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "LOCAL_RANK": local_rank}.items():
        monkeypatch.setenv(name, value)
    status, (line,) = run_command(capsys, "train", "patients", "--out", "weights")
    assert status == 1
    assert "torchrun started 3 processes on a machine with 2 GPU(s): use --nproc-per-node 2" in line


def test_allocation_failure_is_converted_only_on_a_gpu():
    error = RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory")
    with (
        pytest.raises(GpuMemoryError, match="cuda:1 is out of memory for the task: the remedy"),
        convert_out_of_memory("the task", torch.device("cuda:1"), "the remedy"),
    ):
        raise error
    with (
        pytest.raises(RuntimeError) as raised,
        convert_out_of_memory("the task", torch.device("cpu"), "the remedy"),
    ):
        raise error
    assert raised.value is error


def test_out_of_memory_in_training_names_the_remedy(
    acdc_directory, fast_training_options, tmp_path, monkeypatch
):
    def raise_out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "run_update", raise_out_of_memory)
    monkeypatch.setattr("mmreg.core.device._is_gpu", lambda device: True)
    with pytest.raises(MemoryError, match="out of memory for a batch of 2: lower --batch"):
        mmreg.train(acdc_directory, tmp_path / "weights", **fast_training_options)


@pytest.mark.filterwarnings("ignore:running on the CPU")
def test_cuda_tensors_are_registered_and_warped_without_cupy(
    cuda_device, mock_gpus, make_heart_pair, monkeypatch
):
    pair = make_heart_pair()
    fixed, moving = (torch.tensor(x, device=cuda_device) for x in (pair.fixed, pair.moving))
    mock_gpus((9, 0))
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(backends, "_load_backend", backends._load_backend.__wrapped__)
    result = mmreg.register(fixed, moving, pair.spacing)
    assert result.device == "cpu"
    assert (result.warp(moving) - fixed).square().mean() < (moving - fixed).square().mean() / 4


@pytest.mark.parametrize("name", ["gpu", "cpu:", "cuda:01", "cuda:-1", "cpu:99999999999"])
def test_malformed_device_is_an_input_error(name):
    with pytest.raises(mmreg.InputError, match="device must be auto, cpu, cuda or cuda:N"):
        choose_device(name)


def test_failed_host_allocation_is_a_memory_error():
    conversion = convert_out_of_memory("a test", torch.device("cpu"), "")
    with pytest.raises(MemoryError, match="the host is out of memory for a test"), conversion:
        torch.empty(2**60, dtype=torch.uint8)
