"""Writes and reads the result directory of a pair, as plain data. `Result.save` and `load` call it."""

import logging
import os
from collections.abc import Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmreg.config.resolved import ThickSliceConfig
from mmreg.config.settings import Settings
from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.core.slices import find_stack_axis
from mmreg.core.transforms import (
    Transform,
    split_affine,
)
from mmreg.io import result_store
from mmreg.io.layouts import AFFINE_FILE, OVERVIEW_FIGURE, PAIR_RECORD
from mmreg.io.writers import write_cine
from mmreg.registration.deformation import Deformation
from mmreg.registration.inputs import Pair
from mmreg.registration.stored_transform import parse_affine, read_transform, write_transform
from mmreg.solver.fold_repair import Repair

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResultContents:
    """What a result directory can hold. Every array lies on `grid`, and one that is None is not written."""

    record: dict[str, Any]
    grid: Grid
    transform: Transform
    jacobian: np.ndarray
    labels: np.ndarray | None
    warped: np.ndarray | None
    warped_channels: np.ndarray | None  # stored in place of `warped`, their first principal component
    pair: Pair | None


def write_result(
    directory: str | os.PathLike,
    contents: ResultContents,
    selected_outputs: Set[str],
    *,
    compress: bool,
    overwrite: bool,
) -> None:
    """Write the record and the `selected_outputs` of `contents` atomically."""
    images = {"jacobian": contents.jacobian, "labels": contents.labels, "warped": contents.warped}
    with result_store.write_result_directory(directory, overwrite=overwrite, compress=compress) as staged:
        if "fields" in selected_outputs:
            write_transform(staged, contents.transform, contents.grid)
        if contents.warped_channels is not None:
            write_cine(staged.get_path("warped.nii"), contents.warped_channels, contents.grid, None)
            del images["warped"]
        for name, data in images.items():
            if name in selected_outputs and data is not None:
                staged.add_image(name, Image(data, contents.grid))
        if "picture" in selected_outputs and contents.pair is not None and contents.warped is not None:
            _add_overview(staged, contents, contents.pair, contents.warped)
        staged.add_record(contents.record)
    logger.debug("saved a result with the outputs %s", sorted(selected_outputs))


def read_result(directory: str | os.PathLike) -> dict[str, Any]:
    """Return the keyword arguments of the `Result` that `directory` holds."""
    record = result_store.read_record(directory)
    with prefix_read_errors(Path(directory, PAIR_RECORD)):
        try:
            metadata = parse_record(record)
            grid = metadata["fixed_grid"]
            affine = parse_affine(record, grid) if AFFINE_FILE in record.get("files", ()) else None
        except (KeyError, TypeError, IndexError) as error:
            raise InputError(f"it is not the record of a registration ({error!r})") from error
    read_field = partial(result_store.read_field, directory, grid=grid)
    warped_names = [name for name in result_store.list_recorded_files(directory) if name.startswith("warped")]
    return {
        "transform": read_transform(read_field, affine, grid, metadata["settings"].slices),
        "warped_path": Path(directory, warped_names[0]).absolute() if warped_names else None,
        **metadata,
    }


def _add_overview(
    staged: result_store.StagedDirectory, contents: ResultContents, pair: Pair, warped: np.ndarray
) -> None:
    """Write the figure. It starts from any global alignment, before which the images need not overlap."""
    from mmreg.registration.plotting import save_overview  # Pillow is slow to import

    deformation, affine = split_affine(contents.transform)
    moving = pair.moving_on_fixed_grid
    if affine is not None:
        alignment = Deformation(transform=affine, fixed_grid=contents.grid, moving_grid=pair.moving.grid)
        moving = alignment.warp(pair.moving, fill_value=torch.nan)
    save_overview(
        pair.fixed.data.numpy(force=True),
        moving.numpy(force=True),
        warped,
        deformation.compute_displacement()[0].numpy(force=True),
        contents.jacobian,
        contents.grid.spacing,
        staged.get_path(OVERVIEW_FIGURE),
        is_aligned=affine is not None,
    )


def parse_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `Result` that `Result.summary` recorded."""
    settings = Settings(**record["settings"])
    fixed_grid = Grid(**record["fixed_grid"])
    stack_axis = find_stack_axis(fixed_grid, settings.slices)
    repairs: list[Repair | None] = [None] * (1 if stack_axis is None else fixed_grid.shape[stack_axis])
    for entry in record["repairs"]:
        repairs[entry["slice"] or 0] = Repair(entry["blur_mm"], entry["scale"], entry["local"])
    thick_slices = record.get("thick_slices")  # version 0.1.0 lacks the keys that are read with get
    return {
        "fixed_grid": fixed_grid,
        "moving_grid": Grid(**record["moving_grid"]),
        "settings": settings,
        "alignment": record.get("alignment", "none"),
        "schedules": tuple(record.get("schedules", ())),
        "thick_slices": None if thick_slices is None else ThickSliceConfig(**thick_slices),
        "contrast_evidence": record.get("contrast_evidence"),
        "has_penalty": record.get("has_penalty", False),
        "loss_before": record["loss_before"],
        "loss_after": record["loss_after"],
        "similarity_before": record.get("similarity_before"),
        "similarity_after": record.get("similarity_after"),
        "flags": tuple(record.get("flags", ())),
        "repairs": tuple(repairs),
        "non_finite_voxels": record["non_finite_voxels"],
        "seconds": record["seconds"],
        "device": record["device"],
    }
