"""Registers and scores every pair of a directory of labelled patients."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Unpack

import torch

from mmreg.config.settings import Settings, SolverKeywords
from mmreg.core.device import choose_device
from mmreg.core.errors import InputError
from mmreg.core.labels import LV
from mmreg.core.validators import validate_dimension
from mmreg.evaluation.result import DIRECTIONS, Evaluation, PairEvaluation
from mmreg.evaluation.scores import score_pair
from mmreg.io.datasets import LabeledPair, Patient, find_patients
from mmreg.losses.autograd import LossFunction
from mmreg.losses.penalty import PenaltyFunction
from mmreg.registration.groups import Progress, register_pairs
from mmreg.registration.result import Result
from mmreg.registration.stacks import read_pairs

GPU_GROUP_VOXELS = 2**23  # a GPU gets patients together, up to about this many fixed voxels

logger = logging.getLogger(__name__)


def evaluate(
    folder: str | os.PathLike,
    *,
    dimension: int = 2,
    method: str | None = None,
    loss: str | LossFunction | None = None,
    penalty: PenaltyFunction | None = None,
    settings: Settings | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
    **options: Unpack[SolverKeywords],
) -> Evaluation:
    """Register end systole to end diastole for each patient, and score the warped labels in both directions.

    Pairs are registered in batches, and without their labels. The first is registered twice, so that no
    timing includes the warm-up.

    Args:
        folder: A directory of patients in ACDC's layout, or the directory of one patient. A patient's has
            `Info.cfg` with the `ED` and `ES` frame numbers, and for each of those frames
            `NAME_frameNN.nii.gz` and its labels `NAME_frameNN_gt.nii.gz`.
        dimension: 2 to register each slice that has a left ventricle in both phases, 3 for whole volumes.
        method: As for `register`.
        loss: As for `register`: the name of a loss, or a differentiable function.
        penalty: As for `register`.
        settings: Settings to start from. `method`, `loss` and `options` override its fields.
        device: As for `register`.
        progress: Called after each pair with the fraction done, from 0 to 1.
        **options: The other fields of `Settings`.

    Returns:
        The scores of each pair before and after registration.

    Raises:
        InputError: An argument, a setting or a patient's files are invalid, or there is no pair to score.
        OSError: A file cannot be opened.
        MemoryError: A pair does not fit the GPU.
        FloatingPointError: The fields are not finite, as after a NaN gradient of `loss` or `penalty`.
    """

    def register_group(pairs: Sequence[LabeledPair]) -> list[Result]:
        return register_pairs(
            read_pairs([(pair.fixed, pair.moving, None, pair.spacing) for pair in pairs]),
            method=method,
            loss=loss,
            penalty=penalty,
            settings=settings,
            device=device,
            **options,
        )

    validate_dimension(dimension)
    patients = find_patients(folder)
    cases: list[PairEvaluation] = []
    group_voxel_count = GPU_GROUP_VOXELS if choose_device(device).type == "cuda" else 0
    for group in _read_groups(patients, dimension, group_voxel_count):
        all_pairs = [pair for pairs in group.values() for pair in pairs]
        if not cases:
            register_group(all_pairs[:1])  # warm-up
        results = iter(register_group(all_pairs))
        for patient_index, pairs in group.items():
            for pair_index, pair in enumerate(pairs):
                result = next(results)
                cases.append(_score_result(pair, result))
                if progress:
                    progress((patient_index + (pair_index + 1) / len(pairs)) / len(patients))
            if progress and not pairs:
                progress((patient_index + 1) / len(patients))
    if not cases:
        raise InputError(f"no slice in {folder} has a left ventricle (label {LV}) in both phases")
    return Evaluation(dimension, result.device, asdict(result.settings), tuple(cases))


def _read_groups(
    patients: Sequence[Patient], dimension: int, min_voxel_count: int
) -> Iterator[dict[int, list[LabeledPair]]]:
    """Yield the pairs of consecutive patients by patient index, whenever they have `min_voxel_count`."""
    group: dict[int, list[LabeledPair]] = {}
    voxel_count = 0
    for index, patient in enumerate(patients):
        group[index] = patient.read_pairs(dimension)
        logger.debug("patient %d of %d has %d pair(s)", index + 1, len(patients), len(group[index]))
        voxel_count += sum(pair.fixed.size for pair in group[index])
        if voxel_count >= min_voxel_count or index + 1 == len(patients):
            yield group
            group = {}
            voxel_count = 0


def _score_result(pair: LabeledPair, result: Result) -> PairEvaluation:
    """Score `pair` in each direction, without and with that direction's field."""
    pairs = {"forward": pair, "inverse": pair.swap_images()}
    fields = {"forward": result.forward, "inverse": result.inverse}
    return PairEvaluation(
        patient=pair.patient,
        slice=pair.slice_index,
        seconds=result.seconds,
        repaired=result.repair is not None,
        before={direction: score_pair(pairs[direction]) for direction in DIRECTIONS},
        after={direction: score_pair(pairs[direction], fields[direction]) for direction in DIRECTIONS},
    )
