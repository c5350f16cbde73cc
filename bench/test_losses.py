"""Other contrasts, labels, channels and an incompressible myocardium, beside the baselines on one thread."""

from functools import partial

import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.diagnostics.timing import measure_seconds
from mmreg.evaluation import score_pair, summarize_scores

from .test_baselines import register_with_mmreg  # importing it also limits ITK to one thread
from .test_registration import load_scan_pairs

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("register_with_demons")]

NULL_INTENSITY = 0.4  # of the 99th percentile, which is between those of the myocardium and of blood
CONTRASTS = {
    "inverted": lambda image: image.max() - image,
    "near-null": lambda image: np.abs(image - NULL_INTENSITY * np.quantile(image, 0.99)),
}


@pytest.fixture
def baselines():
    for module_name in "ants", "itk":
        pytest.importorskip(module_name, reason="`make bench-all` installs the baselines")
    from . import loss_baselines

    return loss_baselines


@pytest.fixture
def compare_methods(harness, data_directory, pytestconfig):
    """A function that adds a row for each of some functions from a pair to a field, against the first."""

    def run_methods(methods, pairs):
        outcomes = {name: ([], []) for name in methods}
        for register in methods.values():  # warm-up
            register(pairs[0])
        for pair in pairs:
            for name, (fields, seconds) in outcomes.items():
                run = partial(append_field, fields, methods[name], pair)
                seconds.append(measure_seconds(run, harness.device))
        return outcomes

    def compare_methods(case, dimension, methods):
        title, pairs = load_scan_pairs(data_directory, pytestconfig, "acdc", dimension)
        outcomes = harness.benchmark.pedantic(run_methods, (methods, pairs))
        our_ms = 1e3 * np.mean(next(iter(outcomes.values()))[1])
        for name, (fields, seconds) in outcomes.items():
            scores = summarize_scores([*map(score_pair, pairs, fields)])
            deviation = np.mean([*map(compute_jacobian_deviation, pairs, fields)])
            note = f"Dice {scores['dice']:.3f}, folded {scores['folded']:.0%}, Jacobian sd {deviation:.2f}"
            method_ms = 1e3 * np.mean(seconds)
            row_name = f"{case}, {name}, {len(pairs)} of {title}"
            harness.record_row(row_name, "ms", our_ms, method_ms, method_ms / our_ms, note)

    return compare_methods


def append_field(fields, register, pair):
    fields.append(register(pair))


def compute_jacobian_deviation(pair, field):
    """Return the standard deviation of the Jacobian determinant in the fixed image's myocardium."""
    determinants = mmkernels.jacobian_determinant(torch.as_tensor(np.float32(field))[None])
    return determinants.reshape(pair.fixed.shape).numpy()[pair.fixed_labels == MYOCARDIUM].std()


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("contrast", CONTRASTS)
def test_other_contrast(compare_methods, baselines, device, contrast, dimension):
    from .baselines import register_with_elastix

    register = partial(register_with_mmreg, device=device)
    functions = {
        "mmreg": register,
        **{f"mmreg {loss}": partial(register, loss=loss) for loss in ("mi+mind", "mi", "mind")},
        "elastix": register_with_elastix,
        "ANTs SyN": partial(baselines.register_with_ants_syn, metric="mattes"),
    }
    if dimension == 2:  # its pyramid would shrink across thick slices too
        functions["SimpleITK B-spline"] = baselines.register_with_sitk_bspline

    def register_pair(function, pair):
        return function(pair.fixed, CONTRASTS[contrast](np.float32(pair.moving)), pair.spacing)

    methods = {name: partial(register_pair, function) for name, function in functions.items()}
    methods["mmreg, one contrast"] = lambda pair: register(pair.fixed, pair.moving, pair.spacing)
    compare_methods(contrast, dimension, methods)


@pytest.mark.parametrize("dimension", [2, 3])
def test_labels(compare_methods, baselines, device, dimension):
    def run_mmreg(pair):
        labels = {"fixed_labels": pair.fixed_labels, "moving_labels": pair.moving_labels}
        return register_with_mmreg(pair.fixed, pair.moving, pair.spacing, device=device, **labels)

    def run_ants(pair):
        masks = [(pair.fixed_labels == label, pair.moving_labels == label) for label in (RV, MYOCARDIUM, LV)]
        return baselines.register_with_ants_syn(pair.fixed, pair.moving, pair.spacing, "meansquares", masks)

    compare_methods("labels", dimension, {"mmreg": run_mmreg, "ANTs SyN": run_ants})


def test_channels(compare_methods, baselines, device):
    """The first channel has the intensities below the null, and the second those above it."""

    def split_channels(image):
        intensities = (image / np.quantile(image, 0.99)).clip(max=1)
        return np.stack([intensities.clip(max=NULL_INTENSITY), (intensities - NULL_INTENSITY).clip(min=0)])

    def run_mmreg(pair):
        images = map(split_channels, (pair.fixed, pair.moving))
        return mmreg.register(*images, pair.spacing, channel_axis=0, device=device).forward.cpu()

    def run_ants(pair):
        first, second = zip(split_channels(pair.fixed), split_channels(pair.moving), strict=True)
        extra_pairs = [baselines.normalize_intensities(*second)]
        return baselines.register_with_ants_syn(*first, pair.spacing, "meansquares", extra_pairs)

    compare_methods("two channels", 2, {"mmreg": run_mmreg, "ANTs SyN": run_ants})


def test_incompressible(compare_methods, baselines, device):
    """No baseline prescribes the Jacobian, so SyN runs without a constraint."""
    register = partial(register_with_mmreg, device=device)
    methods = {
        "mmreg": lambda x: register(
            x.fixed, x.moving, x.spacing, incompressible=x.fixed_labels == MYOCARDIUM
        ),
        "mmreg, unconstrained": lambda x: register(x.fixed, x.moving, x.spacing),
        "ANTs SyN": lambda x: baselines.register_with_ants_syn(x.fixed, x.moving, x.spacing, "meansquares"),
    }
    compare_methods("incompressible", 3, methods)
