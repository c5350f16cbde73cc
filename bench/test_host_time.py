"""The time that Python spends on each pair of a stacked batch, which limits the throughput of any GPU."""

import numpy as np
import torch

import mmreg
from mmreg.core.transforms import DisplacementTransform
from mmreg.registration import alignment, groups
from mmreg.solver import batching, moving_mesh_stage, pipeline
from mmreg.solver.stage import StageResult

PAIR_COUNT = 2000
SHAPE = 8, 8  # so small that copying the voxels takes no time


def skip_stage(stage, pairs, initial_parameters, report_iteration):
    zeros = torch.zeros(len(pairs.images))
    return StageResult(
        transform=DisplacementTransform(pairs.images, pairs.images),
        loss_before=zeros,
        loss_after=zeros,
        repairs=[None] * len(zeros),
        parameters=zeros[:, None],
    )


def test_python_time_for_each_pair(harness, monkeypatch):
    """The steps that a GPU would run on the whole batch are replaced by constants."""
    monkeypatch.setattr(moving_mesh_stage.MovingMeshStage, "run", skip_stage)
    monkeypatch.setattr(batching, "_choose_batch_size", lambda *_: PAIR_COUNT)
    monkeypatch.setattr(pipeline, "normalize_pairs", lambda *x: (torch.stack(x[:2], 1), x[0][:, None]))
    monkeypatch.setattr(pipeline, "compute_contrast_evidence", lambda terms: torch.zeros(len(terms)))
    monkeypatch.setattr(groups, "measure_similarity", lambda _, x, **options: torch.ones(len(x), 2, 2))
    monkeypatch.setattr(alignment, "may_be_misaligned", lambda x: torch.zeros(len(x.frames), dtype=bool))
    images = np.random.default_rng(0).random((PAIR_COUNT, *SHAPE), np.float32)
    row = harness.time_repeatedly(
        f"register_batch of {PAIR_COUNT} pairs without a fit",
        lambda: mmreg.register_batch(images, images, (15.0, 15.0), device="cpu"),
    )
    harness.record_row("Python time for each pair", "µs", 1e3 * row.ours / PAIR_COUNT)
