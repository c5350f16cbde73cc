"""Dice against time for every method and baseline, timed alternately on the same pairs and one thread."""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from matplotlib.figure import Figure

import mmreg
from mmreg.diagnostics.timing import measure_seconds
from mmreg.evaluation import score_pair, summarize_scores

from .test_registration import load_scan_pairs, parametrize_datasets

os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"  # ANTs and elastix read it when they are imported
pytestmark = pytest.mark.long

FIGURE_PATH = Path("build/baselines.png")
MARKERS = "osD^vPX*"  # one for each method


class Measurement(NamedTuple):
    """The mean time of a pair, and the result of `summarize_scores`, for one method on one data set."""

    milliseconds: float
    scores: dict


def register_with_mmreg(fixed, moving, spacing, **keywords):
    return mmreg.register(fixed, moving, spacing, **keywords).forward.cpu()


def get_methods(register_with_demons, device, dimension):
    """Return, by name, each function `(fixed, moving, spacing)` that returns a forward displacement."""
    for module_name in "ants", "itk", "fireants":
        pytest.importorskip(module_name, reason="`make bench-all` installs the baselines")
    from . import baselines

    register = partial(register_with_mmreg, device=device)
    methods = {
        "mmreg direct": register,
        "demons": register_with_demons,
        "ANTs SyN": baselines.register_with_ants,
        "elastix": baselines.register_with_elastix,
    }
    if dimension == 2:  # the shipped weights are 2D, and FireANTs fails on stacks of so few slices
        methods |= {
            "FireANTs": baselines.register_with_fireants,
            "mmreg U-Net": partial(register, method="unet"),
            "mmreg U-Net, one pass": partial(register, method="unet", refine=0),
            "mmreg SIREN": partial(register, method="siren"),
        }
    return methods


def benchmark_methods(methods, pairs, device):
    """Return the `Measurement` of each of `methods` by name."""
    fields = {name: [] for name in methods}
    seconds = {name: [] for name in methods}

    def register_pair(name, pair):
        fields[name].append(methods[name](pair.fixed, pair.moving, pair.spacing))

    for register in methods.values():  # warm-up
        register(pairs[0].fixed, pairs[0].moving, pairs[0].spacing)
    for pair in pairs:
        for name in methods:
            seconds[name].append(measure_seconds(partial(register_pair, name, pair), device))
    return {
        name: Measurement(
            1e3 * np.mean(seconds[name]), summarize_scores([*map(score_pair, pairs, fields[name])])
        )
        for name in methods
    }


@pytest.fixture(scope="module")
def measurements_by_dataset():
    """A dictionary for the tests to fill, which is plotted after the last one."""
    measurements = {}
    yield measurements
    if measurements:
        save_figure(measurements)


def save_figure(measurements_by_dataset):
    """Write a scatter plot of Dice against time for each data set to `FIGURE_PATH`."""
    panel_count = len(measurements_by_dataset)
    figure = Figure(figsize=(4.6 * panel_count, 4), layout="constrained")
    (panels,) = figure.subplots(1, panel_count, squeeze=False)
    for axes, (title, measurements) in zip(panels, measurements_by_dataset.items(), strict=True):
        for (name, (milliseconds, scores)), marker in zip(measurements.items(), MARKERS, strict=False):
            label = f"{name}, {scores['folded']:.0%} folded" if scores["folded"] else name
            color = "tab:red" if name.startswith("mmreg") else "tab:gray"
            axes.scatter(milliseconds, scores["dice"], 70, color, marker=marker, label=label)
        axes.set(title=title, xscale="log", xlabel="milliseconds a pair, one thread", ylabel="Dice")
        axes.legend(fontsize=8, loc="lower left")
        axes.grid(alpha=0.3)
    FIGURE_PATH.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE_PATH, dpi=90)


@parametrize_datasets
def test_baselines(
    harness, register_with_demons, measurements_by_dataset, data_directory, pytestconfig, dataset, dimension
):
    methods = get_methods(register_with_demons, harness.device, dimension)
    title, pairs = load_scan_pairs(data_directory, pytestconfig, dataset, dimension)
    title += f", {len(pairs)} pairs"
    measurements = harness.benchmark.pedantic(benchmark_methods, (methods, pairs, harness.device))
    measurements_by_dataset[title] = measurements
    demons_ms = measurements["demons"].milliseconds
    for name, (method_ms, scores) in measurements.items():
        note = "Dice {dice:.4f}, HD {hausdorff_mm:.1f} mm, folded {folded:.0%}".format(**scores)
        harness.record_row(
            f"{name} against demons, {title}", "ms", method_ms, demons_ms, demons_ms / method_ms, note
        )
