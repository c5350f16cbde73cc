"""A training run: validates the arguments, runs the updates, and writes the outputs after each validation."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Unpack

import torch

from mmreg.config.presets import apply_preset
from mmreg.config.registry import CUSTOM_LOSS, LOSSES
from mmreg.config.settings import GLOBAL_STAGE_FIELDS, Settings, check_no_global_stage, make_settings
from mmreg.core.device import convert_out_of_memory, use_standard_defaults
from mmreg.core.errors import InputError
from mmreg.core.validators import validate_dimension, validate_option_names
from mmreg.models.weights import LOCKED_SETTINGS, Weights
from mmreg.solver.resolve import resolve_settings
from mmreg.training.checkpoint import describe_run, read_artifact_option, restore_checkpoint
from mmreg.training.config import TrainingConfig, TrainingKeywords, resolve_training_config
from mmreg.training.curve import ValidationRecord
from mmreg.training.data import load_data
from mmreg.training.outputs import (
    check_outputs,
    finish_outputs,
    get_output_paths,
    lock_outputs,
    write_outputs,
)
from mmreg.training.process_group import choose_process_device, is_main_process, join_process_group
from mmreg.training.segmentation import SegmentationTrainer
from mmreg.training.slice_data import load_slices
from mmreg.training.trainer import BaseTrainer, Trainer

LOSS_MEASUREMENT_INTERVAL = 10  # updates; the loss's value takes a pass besides that of its gradient

logger = logging.getLogger(__name__)


@use_standard_defaults()
def train(
    data: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike,
    *,
    dimension: int = 2,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    init_method: str = "env://",
    progress: Callable[[float], object] | None = None,
    report: Callable[[ValidationRecord], object] | None = None,
    **options: Unpack[TrainingKeywords],
) -> list[ValidationRecord]:
    """Train a U-Net from random weights, for `register` with `method="unet"`, or for `segment`.

    Repeating the call resumes an interrupted run from its last validation. Under `torchrun`, only the
    process of rank 0 writes files and calls `progress` and `report`.

    Args:
        data: One or more paths. Each is a directory of patients in ACDC's layout, or a CSV file with the
            columns `fixed` and `moving`, optionally `patient`, and with a `label_weight` also `fixed_labels`
            and `moving_labels`. With `task="segmentation"` the columns are `image`, `labels` and `patient`.
        out: The weights file, which holds the weights with the lowest validation loss so far. The curve is
            written to `<out>.csv`, and the state of an unfinished run to `<out>.checkpoint`.
        dimension: 2 to train on slices, or 3 to train on volumes.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        overwrite: Whether to ignore any checkpoint, and replace the unmodified output of an earlier run.
        init_method: The URL at which the processes of `torchrun` initialise their process group.
        progress: Called after each update with the fraction done, from 0 to 1.
        report: Called with the record of each validation, once the files are written.
        **options: The fields of `TrainingConfig`, and those of `Settings` that apply to the U-Net, except
            `weights`. These settings become the defaults of a registration with the trained weights.
            `loss` must be the name of a loss, not a function.

    Returns:
        The training curve: the record of each validation, including those before an interruption.

    Raises:
        InputError: An argument, an option or a file's content is invalid, `out` exists without `overwrite`,
            another command is writing `out`, or the checkpoint belongs to a run with other data or options.
        OSError: A file cannot be opened or written, or an output is not as an earlier training wrote it.
        MemoryError: A batch does not fit the GPU.
        FloatingPointError: The loss or its gradient is not finite. `out` keeps the best weights so far.
    """
    validate_dimension(dimension)
    user_config, user_settings = _parse_options(options)
    config = resolve_training_config(user_config, dimension, user_settings.preset)
    if config.task == "segmentation":
        _check_segmentation_options(options, dimension)
    registration = resolve_settings(user_settings, dimension, read_stored=False)
    stored_settings = _select_stored_settings(apply_preset(user_settings, dimension), registration.settings)
    compute_device = choose_process_device(device)
    logger.debug("training on %s with %s and %s", compute_device, config, registration.settings)

    sources = [Path(data)] if isinstance(data, str | os.PathLike) else [Path(source) for source in data]
    paths = get_output_paths(out)
    is_writer = is_main_process()

    with ExitStack() as stack:
        if is_writer:
            stack.enter_context(lock_outputs(paths))
        is_resuming = paths.checkpoint.exists() and not overwrite
        check_outputs(paths, sources, may_exist=is_resuming or overwrite)
        make_trainer: Callable[[], BaseTrainer]
        if config.task == "segmentation":
            make_trainer = partial(SegmentationTrainer, load_slices(sources, config), config, compute_device)
        else:
            detect_artifacts = not is_resuming or read_artifact_option(paths.checkpoint)
            pairs = load_data(sources, dimension, config, detect_artifacts)
            make_trainer = partial(
                Trainer, pairs, dimension, config, registration, compute_device, stored_settings
            )

        remedy = "lower --batch or --crop"
        stack.enter_context(convert_out_of_memory(f"a batch of {config.batch}", compute_device, remedy))
        stack.enter_context(join_process_group(compute_device, init_method))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        trainer = make_trainer()
        run = describe_run(trainer)
        curve = restore_checkpoint(paths.checkpoint, trainer, run) if is_resuming else []
        last_record = curve[-1] if curve else None
        try:
            for record in _run_updates(trainer, last_record, progress if is_writer else None):
                curve.append(record)
                if is_writer:
                    best_weights = _make_best_weights(trainer, run, curve)
                    write_outputs(paths, trainer, run, curve, best_weights)
                    if report:
                        report(record)
        except FloatingPointError as error:
            outcome = (
                f"the best weights so far are in {paths.weights}" if curve else "no weights were written"
            )
            raise FloatingPointError(f"{error}; {outcome}. Try a lower learning rate") from None
        if is_writer:
            finish_outputs(paths, curve)
    return curve


def _parse_options(options: Mapping[str, Any]) -> tuple[TrainingConfig, Settings]:
    """Validate the keywords of `train`, and divide them between the training and the registration."""
    validate_option_names(options, TrainingConfig, Settings)
    loss = options.get("loss")
    if callable(loss) or loss == CUSTOM_LOSS:
        raise InputError(
            f"loss must be one of {tuple(LOSSES)} for training, not {loss!r}: "
            "a weights file cannot record a callable"
        )
    training_names = {field.name for field in fields(TrainingConfig)}
    config = TrainingConfig(**{name: value for name, value in options.items() if name in training_names})
    setting_values = {name: value for name, value in options.items() if name not in training_names}
    settings = make_settings({"method": "unet"} | setting_values)
    check_no_global_stage(settings, "training")
    if settings.method != "unet":
        raise InputError(f"only the U-Net is trained, so method must be 'unet', not {settings.method!r}")
    if settings.weights:
        raise InputError(f"training starts from random weights, so it takes no weights={settings.weights!r}")
    return config, settings


def _check_segmentation_options(options: Mapping[str, Any], dimension: int) -> None:
    """Raise `InputError` for an option that applies only to the task of registration."""
    if dimension != 2:
        raise InputError(f"task='segmentation' trains on slices, so dimension must be 2, not {dimension}")
    known_names = {field.name for field in fields(TrainingConfig)} - {"label_weight", "roughness_weight"}
    if names := [name for name, value in options.items() if name not in known_names and value is not None]:
        raise InputError(f"task='segmentation' takes no {' or '.join(names)}, which only registration uses")


def _select_stored_settings(user_settings: Settings, resolved_settings: Settings) -> dict[str, Any]:
    """Return the settings for the weights file: the user's, and those that the network's output depends on.

    The others are omitted, so that a registration takes them from the defaults of its version of mmreg.
    """
    user_names = {name for name, value in vars(user_settings).items() if value is not None}
    names = {*user_names, *LOCKED_SETTINGS, "wavelength"} - {"method", "slices", *GLOBAL_STAGE_FIELDS}
    return {name: getattr(resolved_settings, name) for name in sorted(names)}


def _run_updates(
    trainer: BaseTrainer, last_record: ValidationRecord | None, progress: Callable[[float], object] | None
) -> Iterator[ValidationRecord]:
    """Run the remaining updates, and yield each validation. The times continue those of `last_record`."""
    config = trainer.config
    start_time = time.perf_counter() - (last_record.seconds if last_record else 0)
    start_cpu_time = time.process_time() - (last_record.cpu_seconds if last_record else 0)
    training_losses = []
    for update in range(trainer.update_count + 1, config.updates + 1):
        is_validation_due = update % config.validate_every == 0 or update == config.updates
        loss = trainer.run_update(measure_loss=is_validation_due or update % LOSS_MEASUREMENT_INTERVAL == 0)
        if loss is not None:
            training_losses.append(loss)
        if progress:
            progress(update / config.updates)
        if is_validation_due:
            validation_loss = trainer.compute_validation_loss()
            if not math.isfinite(validation_loss):
                raise FloatingPointError(f"the validation loss is not finite at update {update}")
            yield ValidationRecord(
                update=update,
                training_loss=fmean(training_losses),
                validation_loss=validation_loss,
                seconds=time.perf_counter() - start_time,
                cpu_seconds=time.process_time() - start_cpu_time,
            )
            training_losses.clear()


def _make_best_weights(
    trainer: BaseTrainer, run: dict[str, Any], curve: Sequence[ValidationRecord]
) -> Weights | None:
    """Return the current weights if the last validation is the best so far, and otherwise None."""
    *earlier_records, record = curve
    if any(earlier.validation_loss <= record.validation_loss for earlier in earlier_records):
        return None
    provenance = {key: run[key] for key in ("recipe", "processes", "data")} | asdict(record)
    return trainer.make_weights(provenance)
