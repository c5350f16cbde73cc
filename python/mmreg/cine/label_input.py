"""Resolves the `labels` argument of `track`: the user's labels, corrected ones, the model's, or none."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from mmreg.cine.corrections import Correction, read_correction
from mmreg.cine.model_labels import ModelLabels, segment_study
from mmreg.cine.segmentation import LabelSource, Segmentation, read_segmentation
from mmreg.cine.study import Study
from mmreg.core.errors import InputError
from mmreg.io.manifest import NO_LABELS
from mmreg.models.weights import load_segmentation_weights
from mmreg.segmentation.stack import NO_HEART_NOTE


@dataclass(frozen=True, eq=False)
class LabelInput:
    """The labels that a tracking starts from.

    Attributes:
        segmentation: The labels, or None to only track.
        notes: Warnings about the labels, or the reason that the model gave none.
        model_labels: The details of `segmentation` if the model drew it.
        correction: The file of `segmentation` if it belongs to an earlier result.
    """

    segmentation: Segmentation | None = None
    notes: tuple[str, ...] = ()
    model_labels: ModelLabels | None = None
    correction: Correction | None = None


def resolve_labels(
    labels: LabelSource | None,
    study: Study,
    frames: list[int],
    structures: Mapping[str, int] | None,
    *,
    is_long_axis: bool,
    weights: str | os.PathLike | None,
    device: torch.device,
) -> LabelInput:
    """Validate the arguments of `track` that concern labels, and read or draw the labels."""
    if weights is not None and labels is not None:
        raise InputError("segmentation_weights applies only if labels is omitted")
    if labels is not None and not (isinstance(labels, str) and labels == NO_LABELS):
        return _read_labels(labels, study, frames, structures)
    if structures is not None or len(frames) > 1:
        raise InputError(
            "labels is required with structures or more than one frame; "
            f"got structures={structures!r}, frame={frames!r}"
        )
    if labels is not None:
        return LabelInput()
    if is_long_axis:
        return LabelInput(notes=("The model segments only short-axis views, so nothing was measured.",))
    model_labels = segment_study(
        study, frames[0] if frames else None, load_segmentation_weights(weights, device)
    )
    if model_labels is None:
        return LabelInput(
            notes=(f"{NO_HEART_NOTE}, so the whole image was tracked and nothing was measured.",)
        )
    return LabelInput(model_labels.segmentation, model_labels=model_labels)


def _read_labels(
    labels: LabelSource, study: Study, frames: list[int], structures: Mapping[str, int] | None
) -> LabelInput:
    """Read the user's labels. Of an earlier result's file, the frames that were only tracked are omitted."""
    correction = read_correction(labels)
    notes: tuple[str, ...] = ()
    if correction and frames:
        correction = replace(correction, checksums=[])  # a later run must not inherit `frames`
    elif correction:
        frames = list(correction.labeled_frames)
        if correction.edited_frames:
            notes = (
                f"The labels were edited on the frames {list(correction.edited_frames)}, "
                f"so the frames {frames} are the labelled ones.",
            )
    segmentation = read_segmentation(labels, study, frames, structures)
    if correction:
        segmentation = replace(segmentation, source=correction.source)
    return LabelInput(segmentation, notes + segmentation.notes, correction=correction)
