"""Whole registrations, from arrays in memory to the final fields."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import mmreg
from mmkernels.testing import format_size
from mmreg.diagnostics.demo import PHANTOM_SHAPES, make_phantom_pair
from mmreg.evaluation import score_pair, summarize_scores
from mmreg.io.datasets import find_patients
from mmreg.phantom import Heart, Phantom

PHANTOM_COUNTS = {2: 16, 3: 3}  # by dimension
BATCH_SIZES = {"cpu": {2: 16, 3: 2}, "cuda": {2: 256, 3: 16}}  # by device type and dimension

parametrize_datasets = pytest.mark.parametrize(
    ("dataset", "dimension"), [("acdc", 2), ("sunnybrook", 2), ("acdc", 3)]
)
parametrize_batch_methods = pytest.mark.parametrize(
    ("name", "dimension", "settings"),
    [
        ("direct", 2, {}),
        ("direct", 3, {}),
        ("U-Net in one pass", 2, {"method": "unet", "refine": 0}),
        ("U-Net refined", 2, {"method": "unet"}),
    ],
)


@cache
def make_phantom_pairs(dimension, count):
    """Return `count` phantom pairs with different textures, and ejection fractions from 0.7 down to 0.3."""
    hearts = [Heart(ejection_fraction=fraction) for fraction in np.linspace(0.7, 0.3, count)]
    return [
        make_phantom_pair(Phantom(PHANTOM_SHAPES[dimension], noise=0.02, seed=seed, heart=heart))
        for seed, heart in enumerate(hearts)
    ]


def load_scan_pairs(data_directory, pytestconfig, dataset, dimension):
    """Return a title for the table, and the pairs of `dataset` that --split and --pairs select."""
    pytest.importorskip("nibabel", reason="reading the scans needs nibabel")
    split = pytestconfig.getoption("--split", "validation")
    max_pair_count = pytestconfig.getoption("--pairs", None)
    patients = find_patients(data_directory / dataset / split)
    pairs = [pair for patient in patients for pair in patient.read_pairs(dimension)]
    if max_pair_count and max_pair_count < len(pairs):
        pairs = [pairs[int((index + 0.5) * len(pairs) / max_pair_count)] for index in range(max_pair_count)]
    return f"{dataset} {split} {dimension}D", pairs


def compare_with_demons(harness, register_with_demons, title, pairs, **settings):
    """Add a row that compares `register` under `settings` with demons on `pairs`, in time and accuracy."""
    results = []
    baseline_fields = []

    def run_mmreg(pair):
        results.append(
            mmreg.register(pair.fixed, pair.moving, pair.spacing, device=harness.device, **settings)
        )

    def run_demons(pair):
        baseline_fields.append(register_with_demons(pair.fixed, pair.moving, pair.spacing))

    run_mmreg(pairs[0])  # warm-up
    run_demons(pairs[0])
    results.clear()
    baseline_fields.clear()
    row = harness.time_each(
        f"register against demons, {title}, {len(pairs)} pairs",
        [partial(run_mmreg, pair) for pair in pairs],
        [partial(run_demons, pair) for pair in pairs],
    )
    fields = [result.forward for result in results]
    scores = summarize_scores([*map(score_pair, pairs, fields)])
    baseline_scores = summarize_scores([*map(score_pair, pairs, baseline_fields)])
    # The literature also warps the end-diastolic labels onto end systole.
    reversed_pairs = [
        replace(x, fixed=x.moving, moving=x.fixed, fixed_labels=x.moving_labels, moving_labels=x.fixed_labels)
        for x in pairs
    ]
    inverse_scores = summarize_scores([*map(score_pair, reversed_pairs, (x.inverse for x in results))])
    repaired_fraction = np.mean([result.repair is not None for result in results])
    row.note = (
        f"Dice {scores['dice']:.4f} / {baseline_scores['dice']:.4f}, "
        f"inverse Dice {inverse_scores['dice']:.4f}, "
        f"folded {scores['folded']:.0%} / {baseline_scores['folded']:.0%}, "
        f"repaired {repaired_fraction:.0%} / 0%"
    )
    harness.benchmark.extra_info.update(
        scores=scores,
        inverse_scores=inverse_scores,
        baseline_scores=baseline_scores,
        repaired=repaired_fraction,
    )


def make_batch_call(device, dimension, settings):
    """Return a call of `register_batch` on stacked phantoms, and the shape of the stack."""
    batch_size = BATCH_SIZES[device][dimension]
    distinct_pairs = make_phantom_pairs(dimension, min(batch_size, PHANTOM_COUNTS[dimension]))
    pairs = [distinct_pairs[index % len(distinct_pairs)] for index in range(batch_size)]
    fixed = np.stack([pair.fixed for pair in pairs])
    moving = np.stack([pair.moving for pair in pairs])
    register = partial(mmreg.register_batch, fixed, moving, pairs[0].spacing, device=device, **settings)
    return register, fixed.shape


def measure_throughput(harness, title, register, pair_count):
    row = harness.time_repeatedly(f"register_batch, {title}", register)
    pairs_per_second = 1e3 * pair_count / row.ours
    row.note = f"{pairs_per_second:.1f} pairs a second"
    harness.benchmark.extra_info.update(pairs_per_second=pairs_per_second)


@parametrize_datasets
def test_register_scans(harness, register_with_demons, data_directory, pytestconfig, dataset, dimension):
    title, pairs = load_scan_pairs(data_directory, pytestconfig, dataset, dimension)
    compare_with_demons(harness, register_with_demons, title, pairs)


@pytest.mark.parametrize("dimension", [2, 3])
def test_register_phantom(harness, register_with_demons, dimension):
    pairs = make_phantom_pairs(dimension, PHANTOM_COUNTS[dimension])
    compare_with_demons(harness, register_with_demons, f"phantom {dimension}D", pairs)


@parametrize_batch_methods
def test_register_batch(harness, name, dimension, settings):
    register, shape = make_batch_call(harness.device, dimension, settings)
    measure_throughput(harness, f"{name}, {format_size(shape)}", register, shape[0])


@parametrize_batch_methods
def test_register_batch_scans(harness, data_directory, pytestconfig, name, dimension, settings):
    """Each patient has its own spacing, so a GPU gets batches of mixed geometry."""
    title, pairs = load_scan_pairs(data_directory, pytestconfig, "acdc", dimension)
    fixed = [pair.fixed for pair in pairs]
    moving = [pair.moving for pair in pairs]
    spacing = [pair.spacing for pair in pairs]
    register = partial(mmreg.register_batch, fixed, moving, spacing, device=harness.device, **settings)
    measure_throughput(harness, f"{name}, {title}, {len(pairs)} pairs", register, len(pairs))


@pytest.mark.parametrize(("method", "dimension"), [("direct", 2), ("direct", 3), ("unet", 2), ("siren", 2)])
def test_register_latency(harness, method, dimension):
    (pair,) = make_phantom_pairs(dimension, 1)
    register = partial(
        mmreg.register, pair.fixed, pair.moving, pair.spacing, method=method, device=harness.device
    )
    harness.time_repeatedly(f"register, {method}, {format_size((1, *pair.fixed.shape))}", register)
