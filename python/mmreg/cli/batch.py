"""The `batch` command, which processes a cohort."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mmreg.cli import cine, correct_motion
from mmreg.cli.common import (
    ChannelAxis,
    Device,
    FixedLabels,
    Incompressible,
    InitialTransform,
    MovingLabels,
    PixelSize,
    parse_outputs,
    parse_spacing,
)
from mmreg.cli.options import with_settings
from mmreg.config.settings import Settings
from mmreg.core.errors import InputError
from mmreg.io.atomic import check_inputs_not_overwritten
from mmreg.io.manifest import GUIDE_COLUMNS, NO_LABELS, VIEW_SEPARATOR, is_view_path

if TYPE_CHECKING:
    from mmreg.io.manifest import CaseType


@with_settings()
def batch(
    manifest: Annotated[
        Path,
        Argument(
            help="A CSV file with the columns id,fixed,moving[,labels,mask,initial_transform,"
            "fixed_labels,moving_labels,incompressible], id,study[,labels] or id,series."
        ),
    ],
    *,
    out: Annotated[Path, Option(help="The directory for summary.csv and a subdirectory for each case.")],
    outputs: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="The outputs to write. Pairs: fields, warped, jacobian, labels, picture. "
            "Cines: cine, labels, fields, tables, surfaces, report. Series: corrected, fields, picture.  "
            "[default: all]",
        ),
    ] = None,
    no_picture: Annotated[
        bool, Option("--no-picture", help="Do not write overview.png or profiles.png.")
    ] = False,
    uncompressed: Annotated[bool, Option("--uncompressed", help="Write .nii, not .nii.gz.")] = False,
    spacing: PixelSize = None,
    fixed_labels: FixedLabels = None,
    moving_labels: MovingLabels = None,
    incompressible: Incompressible = None,
    channel_axis: ChannelAxis = None,
    initial_transform: InitialTransform = None,
    frame: Annotated[
        int | None, Option(min=0, help="Cines: the labelled frame, unless the frame column has a value.")
    ] = None,
    labels: Annotated[
        str | None,
        Option(
            metavar="none", help="Cines: only track those without labels.  [default: the model segments them]"
        ),
    ] = None,
    segmentation_weights: cine.SegmentationWeightsOption = None,
    structures: cine.StructuresOption = None,
    view: cine.ViewOption = "auto",
    long_axis: Annotated[
        list[str] | None,
        Option(
            metavar="SERIES|none",
            help="Cines: a long-axis series to use, unless the long_axis column has a value. Repeat it for "
            "several.  [default: those of each DICOM study]",
        ),
    ] = None,
    whole_image: cine.WholeImageOption = False,
    reference_frame: correct_motion.ReferenceFrameOption = None,
    interpolation: correct_motion.InterpolationOption = None,
    workers: Annotated[
        int | None, Option(min=1, help="Local worker processes.  [default: 1 per core, up to 4 per GPU]")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Use this Dask cluster, which shares the file system.")
    ] = None,
    device: Device = "auto",
    **settings: Any,
) -> None:
    """Register, track or correct every case of MANIFEST. Run it again to resume."""
    from mmreg.cohort.job import Job
    from mmreg.cohort.run import run_cohort
    from mmreg.io.manifest import SUMMARY_FILE, read_manifest

    if scheduler is not None and workers is not None:
        raise InputError("--workers sets the size of a local cluster, and cannot be used with --scheduler")
    if labels not in (None, NO_LABELS):
        raise InputError(
            f"--labels must be {NO_LABELS}, not {labels!r}; list label files in the column labels"
        )
    if labels and segmentation_weights:
        raise InputError(f"--segmentation-weights does not apply with --labels {NO_LABELS}")
    check_inputs_not_overwritten([manifest], [out / SUMMARY_FILE])
    cohort = read_manifest(manifest)
    selected_outputs = cohort.case_type.layout.select_outputs(parse_outputs(outputs))
    if no_picture:
        selected_outputs -= {"picture"}
    # Options at their defaults are None, and so stay out of each case's configuration hash.
    case_options = {
        "spacing": parse_spacing(spacing),
        "initial_transform": initial_transform,
        "fixed_labels": fixed_labels,
        "moving_labels": moving_labels,
        "incompressible": incompressible,
        "channel_axis": channel_axis,
        "frame": frame,
        "labels": labels,
        "segmentation_weights": segmentation_weights,
        "structures": cine.parse_structures(structures),
        "view": None if view == "auto" else view,
        "long_axis": _join_view_series(long_axis or []),
        "whole_image": whole_image or None,
        "reference_frame": reference_frame,
        "interpolation": correct_motion.validate_interpolation(interpolation),
    }
    options = _merge_options(cohort.case_type, case_options, settings)
    path_names = "weights", "segmentation_weights", "initial_transform", *GUIDE_COLUMNS
    paths = {name: options.pop(name) for name in path_names if name in options}
    job = Job(
        case_type=cohort.case_type,
        options=options,
        shared_files={name: os.path.abspath(path) for name, path in paths.items()},
        outputs=sorted(selected_outputs),
        compress=not uncompressed,
        device=device,
    )
    counts = run_cohort(cohort.cases, job, out, scheduler_address=scheduler, worker_count=workers)
    print(f"{counts.ok:,} ok ({counts.skipped:,} skipped), {counts.failed:,} failed.")
    if counts.flagged:
        print(f"{counts.flagged:,} flagged for review: see the column flags.")
    print(f"Wrote {out / SUMMARY_FILE}")
    if counts.failed:
        sys.exit(1)


def _join_view_series(values: list[str]) -> str | None:
    """Return the values of `--long-axis` as a cell of the manifest's column, or None for the default."""
    if any(map(is_view_path, values)):
        raise InputError(
            "--long-axis must be a series or none; list each study's files in the column long_axis"
        )
    return None if values in ([], ["auto"]) else VIEW_SEPARATOR.join(values)


def _merge_options(
    case_type: "CaseType", case_options: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the options and settings that the user set, after checking that they apply to `case_type`."""
    from mmreg.io.manifest import CINE, SERIES

    validated_settings = asdict(Settings(**settings))
    options = {name: value for name, value in case_options.items() if value is not None}
    options |= {name: validated_settings[name] for name in settings}
    settings_by_type = {CINE.name: cine.TRACKING_SETTINGS, SERIES.name: correct_motion.CORRECTION_SETTINGS}
    setting_names = settings_by_type.get(case_type.name, validated_settings.keys())
    if unsupported_names := options.keys() - {*case_type.option_names, *setting_names}:
        flag = "--" + min(unsupported_names).replace("_", "-")
        raise InputError(f"{flag} does not apply to a manifest of {case_type.name.removesuffix('s')}s")
    return options
