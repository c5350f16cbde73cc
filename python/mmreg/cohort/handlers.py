"""How each type of case is read, fitted and saved: the part of a `CaseType` that needs torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmreg.cine.long_axis.sources import list_view_sources, read_path_and_views
from mmreg.cine.tracking import Tracking, track
from mmreg.cohort.job import Job
from mmreg.io import result_store
from mmreg.io.manifest import CINE, GUIDE_COLUMNS, PAIR, SERIES, Case, list_case_views
from mmreg.io.readers import stream_series
from mmreg.io.sources import TensorImage
from mmreg.registration.groups import register_pairs
from mmreg.registration.guides import GuideSources, read_guided_pair
from mmreg.registration.initial_transform import attach_initial_transform
from mmreg.registration.result import Result
from mmreg.series.corrected_series import MotionCorrection
from mmreg.series.correction import correct_motion

PAIR_MEASURES = (
    "loss_before",
    "loss_after",
    "jacobian_min",
    "jacobian_max",
    "inverse_consistency_mean_mm",
    "inverse_consistency_max_mm",
    "non_finite_voxels",
    "similarity_before",
    "similarity_after",
)

ResultWriter = Callable[[Path], dict[str, Any]]  # Writes a result directory, and returns its measures.


@dataclass(frozen=True)
class CaseInputs:
    """A case in memory: the number of voxels read, and the arguments of its fit."""

    voxel_count: int
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CaseHandler:
    """The worker's functions for one type of case.

    Attributes:
        read_case: Reads the files of one case.
        fit_cases: Fits several cases, and returns a writer for each.
        supports_batching: Whether one call of `fit_cases` is faster than a call for each case.
    """

    read_case: Callable[[Case, Job], CaseInputs]
    fit_cases: Callable[[Sequence[CaseInputs], Job, torch.device], list[ResultWriter]]
    supports_batching: bool


def _read_pair(case: Case, job: Job) -> CaseInputs:
    files = job.get_input_paths(case)
    sources = GuideSources._make([*map(files.get, GUIDE_COLUMNS), job.options.get("channel_axis")])
    pair = read_guided_pair(
        files["fixed"], files["moving"], files.get("mask"), job.options.get("spacing"), sources
    )
    pair = attach_initial_transform(pair, files.get("initial_transform"))
    labels = pair.attach_moving_labels(files["labels"]) if "labels" in files else None
    images = [pair.fixed.data, pair.moving.data, pair.mask, labels and labels.data]
    voxel_count = sum(image.numel() for image in images if image is not None)
    if pair.guides:
        voxel_count += 2 * sum(pair.guides.count_channels()) * pair.fixed.data.numel()
    return CaseInputs(voxel_count, {"pair": pair, "labels": labels})


def _register_pairs(batch: Sequence[CaseInputs], job: Job, device: torch.device) -> list[ResultWriter]:
    keywords: dict[str, Any] = job.options | job.shared_files
    for name in PAIR.option_names:  # `_read_pair` applied them
        keywords.pop(name, None)
    results = register_pairs([inputs.arguments["pair"] for inputs in batch], device=device, **keywords)
    return [
        partial(_save_pair, result, inputs.arguments["labels"], job)
        for result, inputs in zip(results, batch, strict=True)
    ]


def _save_pair(result: Result, labels: TensorImage | None, job: Job, directory: Path) -> dict[str, Any]:
    result.save(directory, labels=labels, outputs=job.outputs, compress=job.compress)
    record = result_store.read_record(directory)
    measures = {name: record[name] for name in PAIR_MEASURES}
    return measures | {"repairs": len(record["repairs"]), "flags": " ".join(result.flags)}


def _read_study(case: Case, job: Job) -> CaseInputs:
    options = job.options | case.options
    labels = case.files.get("labels")
    view_sources = list_view_sources(list_case_views(case, options.pop("long_axis", None)))
    cine, views = read_path_and_views(case.files["study"], options.pop("series", None), view_sources)
    default_labels = options.pop("labels", None)
    if labels is None:
        options.pop("structures", None)  # `track` rejects structures without labels.
    if labels is None and default_labels is None:
        options["segmentation_weights"] = job.shared_files.get("segmentation_weights")
    return CaseInputs(
        cine.data.size, {"study": cine, "labels": labels or default_labels, "long_axis": views, **options}
    )


def _track_studies(batch: Sequence[CaseInputs], job: Job, device: torch.device) -> list[ResultWriter]:
    return [partial(_save_tracking, track(**inputs.arguments, device=device), job) for inputs in batch]


def _save_tracking(tracking: Tracking, job: Job, directory: Path) -> dict[str, Any]:
    tracking.save(directory, outputs=job.outputs, compress=job.compress)
    return {name: value for name, value in tracking.summary().items() if name != "seconds"}


def _open_series(case: Case, job: Job) -> CaseInputs:
    options = job.options | case.options
    stream = stream_series(case.files["series"], series=options.pop("dicom_series", None))
    voxel_count = stream.header.frame_count * math.prod(stream.header.grid.shape)
    return CaseInputs(voxel_count, {"series": stream, **options})


def _correct_series(batch: Sequence[CaseInputs], job: Job, device: torch.device) -> list[ResultWriter]:
    return [partial(_save_correction, correct_motion(**x.arguments, device=device), job) for x in batch]


def _save_correction(correction: MotionCorrection, job: Job, directory: Path) -> dict[str, Any]:
    correction.save(directory, outputs=job.outputs, compress=job.compress)
    return {name: value for name, value in correction.summary().items() if name != "seconds"}


HANDLERS = {
    PAIR.name: CaseHandler(_read_pair, _register_pairs, supports_batching=True),
    CINE.name: CaseHandler(_read_study, _track_studies, supports_batching=False),
    SERIES.name: CaseHandler(_open_series, _correct_series, supports_batching=False),
}
