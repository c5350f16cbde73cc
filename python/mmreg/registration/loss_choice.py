"""Fits the pairs with evidence of different contrasts again, and chooses between their two fits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from mmreg.config.registry import CHOSEN_CROSS_CONTRAST_LOSS
from mmreg.registration.inputs import Pair
from mmreg.registration.quality import MIN_SIMILARITY
from mmreg.registration.result import Result

# Images of different patients have some evidence too, but rarely reach either of these.
CONCLUSIVE_EVIDENCE = 0.5
MIN_INITIAL_SIMILARITY = 0.6


class RegisterFunction(Protocol):
    """Fits `pairs` without a global stage, under the caller's settings with `overrides`."""

    def __call__(self, pairs: Sequence[Pair], **overrides: Any) -> list[Result]: ...


def choose_losses(results: Sequence[Result], register: RegisterFunction) -> list[Result]:
    """Return `results`, with the fit of a loss for different contrasts wherever that is confirmed."""
    chosen = list(results)
    pairs = {i: x.pair for i, x in enumerate(results) if (x.contrast_evidence or 0) > 0 and x.pair}
    refits = register(list(pairs.values()), loss=CHOSEN_CROSS_CONTRAST_LOSS)
    for index, refit in zip(pairs, refits, strict=True):
        chosen[index] = _choose_result(results[index], refit)
    return chosen


def _choose_result(same_contrast: Result, cross_contrast: Result) -> Result:
    """Return the second if the evidence is conclusive, or if it finds the same anatomy in both images."""
    evidence = same_contrast.contrast_evidence
    assert evidence is not None
    assert cross_contrast.similarity_before is not None
    assert cross_contrast.similarity_after is not None
    is_confirmed = (
        evidence > CONCLUSIVE_EVIDENCE
        or cross_contrast.similarity_before > MIN_INITIAL_SIMILARITY
        or cross_contrast.similarity_after > MIN_SIMILARITY
    )
    return replace(
        cross_contrast if is_confirmed else same_contrast,
        contrast_evidence=evidence,
        seconds=same_contrast.seconds + cross_contrast.seconds,
    )
