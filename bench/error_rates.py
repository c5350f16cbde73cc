"""Prints how often the flags and the test for flipped labels fire, on good and on corrupted real scans.

Usage: python bench/error_rates.py DATA_DIRECTORY [train|validation]
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

import mmreg
from mmreg.core.label_fit import find_better_orientation
from mmreg.io.datasets import LabeledPair, find_patients
from mmreg.io.labels import LABEL_LIMITS

DATA_SETS = ("acdc", 2), ("sunnybrook", 2), ("acdc", 3)
CORRUPTION_STRIDE = 4  # every pair is registered as it is, and every fourth also with each corruption


def corrupt_pair(
    pair: LabeledPair, pairs: list[LabeledPair], generator: np.random.Generator
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name of each corruption, with its fixed and moving image."""
    fixed, moving = pair.fixed.astype(float), pair.moving.astype(float)
    noise = generator.normal(0, 0.08 * np.percentile(fixed, 98), (2, *fixed.shape))
    yield "good: with 8% noise", fixed + noise[0], moving + noise[1]
    yield "good: shaded by ±40%", fixed, moving * np.linspace(0.6, 1.4, moving.shape[-1])
    yield "good: inverted contrast", fixed, -moving
    yield "failed: mirrored", fixed, moving[..., ::-1, :]
    yield "failed: a random texture", fixed, ndimage.gaussian_filter(noise[0], 2)
    if others := [x for x in pairs if x.patient != pair.patient and x.moving.shape == fixed.shape]:
        yield "failed: another patient", fixed, others[generator.integers(len(others))].moving


def is_rejected(labels: np.ndarray, pair: LabeledPair) -> bool:
    """Return whether `labels` with a blank header would be rejected on the fixed image of `pair`."""
    limits = LABEL_LIMITS.min_alignment, LABEL_LIMITS.min_z_score
    return find_better_orientation(labels, pair.fixed[None], pair.spacing, *limits) is not None


def main(data_directory: str, split: str = "validation") -> None:
    warnings.simplefilter("ignore")
    generator = np.random.default_rng(0)
    outcomes = defaultdict(list)
    for name, dimension in DATA_SETS:
        patients = find_patients(Path(data_directory, name, split))
        pairs = [pair for patient in patients for pair in patient.read_pairs(dimension)]
        for index, pair in enumerate(pairs):
            cases = [("good: as scanned", pair.fixed, pair.moving)]
            if index % CORRUPTION_STRIDE == 0:
                cases += corrupt_pair(pair, pairs, generator)
            for case, fixed, moving in cases:
                outcomes[case, dimension].append(bool(mmreg.register(fixed, moving, pair.spacing).flags))
            outcomes["labels: as drawn", dimension].append(is_rejected(pair.fixed_labels, pair))
            for axis in range(dimension):
                flipped = np.flip(pair.fixed_labels, axis)
                outcomes["labels: flipped", dimension].append(is_rejected(flipped, pair))
    for (case, dimension), values in sorted(outcomes.items()):
        print(f"{case}, {dimension}D: {sum(values)} of {len(values)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
