"""Checkpoints, from which an interrupted training resumes if its data and options are the same."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from torch import Tensor

from mmreg.config.settings import Preset, Settings
from mmreg.core.errors import InputError
from mmreg.models.tensor_file import compute_checksum, read_tensors, write_tensors
from mmreg.solver.resolve import resolve_settings
from mmreg.training.config import TrainingConfig, resolve_training_config
from mmreg.training.curve import ValidationRecord
from mmreg.training.trainer import BaseTrainer

CHECKPOINT_FORMAT = "mmreg-checkpoint"
REMEDY = "start again with --overwrite"

logger = logging.getLogger(__name__)


def describe_run(trainer: BaseTrainer) -> dict[str, Any]:
    """Return what the trained weights depend on, as JSON values. Nothing in it identifies a patient."""
    data = trainer.data
    examples = [*data.training, *data.validation]
    images = {str(index): trainer.get_checked_tensors(example) for index, example in enumerate(examples)}
    return _convert_to_json_values(
        {
            "recipe": asdict(trainer.config),
            "processes": trainer.process_count,
            "data": {
                "patients": data.patient_counts,
                "pairs": (len(data.training), len(data.validation)),
                "checksum": compute_checksum(images),
            },
            "dimension": trainer.dimension,
            **trainer.describe_task(),
        }
    )


def save_checkpoint(
    path: Path, trainer: BaseTrainer, run: dict[str, Any], curve: Sequence[ValidationRecord]
) -> None:
    """Write the state of `trainer` atomically, with its description `run` and the curve so far."""
    header = {"run": run, "curve": [astuple(record) for record in curve]}
    write_tensors(path, CHECKPOINT_FORMAT, trainer.get_state(), header)


def read_artifact_option(path: Path) -> bool:
    """Return the `detect_artifacts` of a checkpoint's data, which a resumed run must keep."""
    return _read_checkpoint(path)[1]["run"]["detect_artifacts"]


def restore_checkpoint(path: Path, trainer: BaseTrainer, run: dict[str, Any]) -> list[ValidationRecord]:
    """Load a checkpoint into `trainer`, whose description is `run`, and return the curve so far.

    Raises:
        InputError: The checkpoint is damaged, or belongs to another run.
    """
    state, header = _read_checkpoint(path)
    stored_run = header["run"]
    if "settings" in stored_run and "settings" in run:  # both train a network for registration
        stored_run = _fill_missing_options(stored_run, trainer.dimension, run["settings"]["preset"])
    if differing_keys := [key for key in run if stored_run.get(key) != run[key]]:
        raise InputError(
            f"{path} belongs to an unfinished run that differs in its {' and '.join(differing_keys)}; "
            f"repeat that run's command to finish it, or {REMEDY}"
        )
    curve = [ValidationRecord(*row) for row in header["curve"]]
    trainer.restore_state(state, curve[-1].update)
    logger.debug("resuming after update %d", trainer.update_count)
    return curve


def _read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        state, header = read_tensors(path, CHECKPOINT_FORMAT)
    except InputError as error:
        raise InputError(f"{error}; {REMEDY}") from error
    header["run"].setdefault("detect_artifacts", False)  # version 0.1.0 did not
    return state, header


def _fill_missing_options(run: dict[str, Any], dimension: int, preset: Preset | None) -> dict[str, Any]:
    """Return a stored `run` with the default of each option that was added after it was written."""
    registration = resolve_settings(Settings(method="unet", preset=preset), dimension, read_stored=False)
    config = resolve_training_config(TrainingConfig(), dimension, preset)
    defaults = _convert_to_json_values({"recipe": asdict(config), "settings": asdict(registration.settings)})
    return run | {key: values | run[key] for key, values in defaults.items()}


def _convert_to_json_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` as a header would hold them, with lists in place of tuples."""
    return json.loads(json.dumps(values))
