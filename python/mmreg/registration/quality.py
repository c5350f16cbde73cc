"""The verdict on a registration. Its thresholds were set on training patients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mmreg.config.registry import CROSS_CONTRAST_LOSSES
from mmreg.registration.inputs import Pair

MIN_SIMILARITY = 0.8
MIN_CROSS_CONTRAST_SIMILARITY = 0.7  # one contrast lacks edges that the other has
MIN_IMPROVEMENT = 0.03  # of the dissimilarity, 1 − similarity
MATCHED_SIMILARITY = 0.98  # images that start above it need no improvement

FLAG_CAUSES = {
    "poor_match": f"the warped image does not match the fixed one (expected: {MIN_SIMILARITY} or more, "
    f"or {MIN_CROSS_CONTRAST_SIMILARITY} across contrasts)",
    "no_improvement": "the match is no better than before",
}


class Verdict(NamedTuple):
    """The fields of `Result` that say whether its fit succeeded."""

    similarity_before: float
    similarity_after: float
    flags: tuple[str, ...]


def assess_similarity(terms: Sequence[float], pair: Pair, loss: str | None) -> Verdict:
    """Return the verdict on `pair`, from its `PairFit.similarity_terms` or their sums over its slices."""
    before_numerator, before_denominator, after_numerator, after_denominator = terms
    before = _compute_similarity(before_numerator, before_denominator, pair)
    after = _compute_similarity(after_numerator, after_denominator, pair)
    return Verdict(before, after, find_flags(before, after, loss))


def find_flags(before: float, after: float, loss: str | None) -> tuple[str, ...]:
    """Return the names of the checks that these similarities fail, after a fit with `loss`."""
    min_similarity = MIN_CROSS_CONTRAST_SIMILARITY if loss in CROSS_CONTRAST_LOSSES else MIN_SIMILARITY
    flags = ("poor_match",) if after < min_similarity else ()
    if before < MATCHED_SIMILARITY and after - before < MIN_IMPROVEMENT * (1 - before):
        return (*flags, "no_improvement")
    return flags


def describe_flags(flags: Sequence[str], before: float | None, after: float | None) -> str:
    """Return a warning that explains `flags`, or an empty string if there are none."""
    if not flags:
        return ""
    causes = "; ".join(f"{name}: {FLAG_CAUSES[name]}" for name in flags)
    return (
        f"The registration has probably failed, with a similarity of {before:.2f} before and {after:.2f} "
        f"after ({causes}). Check that the images show the same anatomy, position and contrast."
    )


def _compute_similarity(numerator: float, denominator: float, pair: Pair) -> float:
    if denominator == 0:  # an image is constant
        return float(torch.equal(pair.fixed.data, pair.moving_on_fixed_grid.to(pair.fixed.data.device)))
    return min(numerator / denominator, 1.0)
