import os
import subprocess
import sys

import pytest
import torch

import mmreg
from mmreg.models.weights import load_weights
from mmreg.training.patches import Batch
from mmreg.training.trainer import Trainer

LOOPBACK_ENVIRONMENT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def run_in_two_processes(arguments, directory):
    """Run `mmreg` under torchrun on the loopback interface, with its rendezvous files in `directory`."""
    command = [
        *(sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node", "2"),
        *("--local-addr", "127.0.0.1", "--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"),
        *("--rdzv-endpoint", directory / "rendezvous"),
        *("-m", "mmreg", *arguments, "--init-method", (directory / "group").as_uri()),
    ]
    environment = os.environ | LOOPBACK_ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(
        command, env=environment, cwd=directory, capture_output=True, text=True, timeout=300
    )


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_match_one_process_with_both_batches(
    acdc_directory, fast_training_options, make_train_arguments, tmp_path, monkeypatch
):
    options = {"updates": 4, "validate_every": 2}
    process = run_in_two_processes(make_train_arguments(tmp_path / "two_processes", **options), tmp_path)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("update 4:") == 1

    sample_batch = Trainer.sample_batch

    def sample_both_batches(trainer, update, _):
        batches = [sample_batch(trainer, update, rank) for rank in (0, 1)]
        return Batch(
            images=torch.cat([batch.images for batch in batches]),
            weights=torch.cat([batch.weights for batch in batches]),
            masks=torch.cat([batch.masks for batch in batches]),
        )

    monkeypatch.setattr(Trainer, "sample_batch", sample_both_batches)
    mmreg.train(acdc_directory, tmp_path / "one_process", **fast_training_options, **options)
    actual = load_weights(tmp_path / "two_processes")
    expected = load_weights(tmp_path / "one_process")
    assert actual.training["processes"] == 2
    assert actual.training["validation_loss"] == pytest.approx(expected.training["validation_loss"], rel=1e-3)
    torch.testing.assert_close(actual.network.last.weight, expected.network.last.weight, rtol=0, atol=2e-5)
