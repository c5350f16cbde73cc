"""The Dice of the default settings where the moving image has a simulated contrast."""

import numpy as np
import pytest
from scipy import ndimage

import mmreg
from mmreg.core.labels import MYOCARDIUM
from mmreg.evaluation import score_pair, summarize_scores

from .test_registration import load_scan_pairs

SLICE_STRIDE = 3
NOISE = 0.02  # of the largest proton density


def scale_to_unit(image):
    return np.clip(image / np.quantile(image, 0.99), 0, 1.3)


def recover_uniformly(image):
    """Inversion recovery at 650 ms, with a T1 from 300 to 1600 ms in proportion to the intensity."""
    return np.abs(1 - 2 * np.exp(-650 / (300 + 1300 * scale_to_unit(image).clip(0, 1))))


def recover_by_tissue(pair, inversion_ms, generator):
    """Noisy inversion recovery in which myocardium has a T1 of 1000 ms, blood of 1600 and fat of 280."""
    unit = scale_to_unit(pair.moving)
    is_myocardium = pair.moving_labels == MYOCARDIUM
    heart = ndimage.gaussian_filter(np.float64(pair.moving_labels > 0), 0.7)
    myocardium = unit[is_myocardium].mean() if is_myocardium.any() else 0.25
    heart_t1 = 1000 + 600 * np.clip((unit - myocardium) / 0.45, 0, 1)
    other_t1 = np.interp(unit, [0, 0.25, 0.5, 0.9], [1000, 900, 600, 280])
    density = heart * (0.8 + 0.2 * unit) + (1 - heart) * np.clip(unit / 0.25, 0, 1) * (0.7 + 0.3 * unit)
    decay = heart * np.exp(-inversion_ms / heart_t1) + (1 - heart) * np.exp(-inversion_ms / other_t1)
    real_noise, imaginary_noise = generator.normal(0, NOISE, (2, *unit.shape))
    return np.hypot(density * (1 - 1.9 * decay) + real_noise, imaginary_noise)


CONTRASTS = {
    "as scanned": lambda pair, _: pair.moving,
    "inverted": lambda pair, _: pair.moving.max() - pair.moving,
    "null between myocardium and blood": lambda pair, _: np.abs(scale_to_unit(pair.moving) - 0.4),
    "T1 by intensity": lambda pair, _: recover_uniformly(pair.moving),
    "myocardium nulled": lambda pair, generator: recover_by_tissue(pair, 650, generator),
    "blood nulled": lambda pair, generator: recover_by_tissue(pair, 1050, generator),
}


@pytest.mark.filterwarnings("ignore:.*probably failed")
@pytest.mark.parametrize("contrast", CONTRASTS)
def test_default_dice_across_contrasts(harness, data_directory, pytestconfig, contrast):
    title, pairs = load_scan_pairs(data_directory, pytestconfig, "acdc", 2)
    pairs = pairs[::SLICE_STRIDE]
    generator = np.random.default_rng(0)
    fixed, moving, spacings = zip(
        *((x.fixed, CONTRASTS[contrast](x, generator), x.spacing) for x in pairs), strict=True
    )
    results = harness.benchmark.pedantic(
        mmreg.register_batch, (fixed, moving, spacings), {"device": harness.device}
    )
    scores = summarize_scores(
        [score_pair(x, result.forward) for x, result in zip(pairs, results, strict=True)]
    )
    switched_count = sum(result.settings.loss != "mse+lncc" for result in results)
    note = f"Dice {scores['dice']:.3f}, folded {scores['folded']:.0%}, {switched_count} switched loss"
    harness.record_row(f"{contrast}, {title}", "ms", 1e3 * np.mean([x.seconds for x in results]), note=note)
