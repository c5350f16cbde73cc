"""The `mmreg cine` command."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mmreg
from mmreg.cine.defaults import TRACKING_DEFAULTS
from mmreg.cli.cine_summary import print_tracking
from mmreg.cli.common import Device, Overwrite, Series, parse_outputs, parse_spacing, show_progress
from mmreg.cli.options import with_options
from mmreg.config.defaults import DIMENSION_DEFAULTS
from mmreg.config.settings import Settings
from mmreg.core.errors import InputError
from mmreg.io.atomic import check_inputs_not_overwritten
from mmreg.io.manifest import NO_LABELS, is_view_path
from mmreg.io.output_lock import lock_output

TRACKING_SETTINGS = {
    "slices",
    "loss",
    "steps",
    "bounds",
    *DIMENSION_DEFAULTS[2],
}  # the fields that have a flag
StructuresOption = Annotated[
    str | None,
    Option(
        metavar="lv=N,myocardium=N,rv=N",
        help="The label value of each structure.  [default: identified by shape]",
    ),
]
ViewOption = Annotated[
    str, Option(metavar="auto|short|long", help="Whether a single slice is a short-axis or a long-axis view.")
]
SegmentationWeightsOption = Annotated[
    Path | None,
    Option(
        help="A file from train --task segmentation, for a cine without labels.  [default: the shipped one]"
    ),
]
WholeImageOption = Annotated[
    bool, Option("--whole-image", help="Track the whole image, not only the region around the labels.")
]


@with_options(
    Settings,
    lambda name, dimension: TRACKING_DEFAULTS[dimension].get(name),
    without=tuple(field.name for field in fields(Settings) if field.name not in TRACKING_SETTINGS),
)
def cine(
    study: Annotated[
        Path, Argument(help="A DICOM directory or zip archive, or a 4D NIfTI, NRRD, MetaImage or TIFF file.")
    ],
    *,
    output_directory: Annotated[Path | None, Option("--out", help="The output directory.")] = None,
    label_paths: Annotated[
        list[Path] | None,
        Option(
            "--labels",
            help="A label image, a directory of Sunnybrook contours, or none to only track. "
            "Repeat it with --frame for several frames.  [default: the model's labels]",
        ),
    ] = None,
    frames: Annotated[
        list[int] | None,
        Option(
            "--frame",
            help="The index of the labelled frame, from 0. For contours or 4D labels, a frame to use.  "
            "[default: the frame that the labels fit, or all]",
        ),
    ] = None,
    structures: StructuresOption = None,
    list_series: Annotated[
        bool, Option("--list", help="List the series in a DICOM directory, and exit.")
    ] = False,
    series: Series = None,
    spacing: Annotated[
        str | None,
        Option(metavar="Z,Y,X|Y,X", help="The voxel size in millimetres, for a file that has none."),
    ] = None,
    view: ViewOption = "auto",
    long_axis: Annotated[
        list[str] | None,
        Option(
            metavar="SERIES|FILE|none",
            help="A long-axis cine to use with the labelled stack. Repeat it for several.  "
            "[default: those of a DICOM study]",
        ),
    ] = None,
    systole_slices: Annotated[
        tuple[int, int] | None,
        Option(metavar="FIRST LAST", help="The slices that contain the ventricle at end systole, from 0."),
    ] = None,
    whole_image: WholeImageOption = False,
    segmentation_weights: SegmentationWeightsOption = None,
    outputs: Annotated[
        str | None,
        Option(
            metavar="NAME,...", help="Any of cine, labels, fields, tables, surfaces, report.  [default: all]"
        ),
    ] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    **settings: Any,
) -> None:
    """Segment and track a cine, and measure volumes, ejection fraction and strain."""
    from mmreg.cine.corrections import choose_kept_path, find_result_labels
    from mmreg.io import result_store
    from mmreg.io.layouts import CINE_LAYOUT

    if list_series:
        _print_series(study)
        return
    if output_directory is None:
        raise InputError("--out is required, unless --list is used to list the series")
    Settings(**settings)  # validate them before torch is imported
    voxel_size = parse_spacing(spacing)
    selected_outputs = CINE_LAYOUT.select_outputs(parse_outputs(outputs))
    label_paths = label_paths or []
    output_paths = [output_directory / name for name in CINE_LAYOUT.file_names]
    view_paths = [Path(text) for text in long_axis or [] if is_view_path(text)]
    label_arguments = _make_label_arguments(label_paths, frames or [])
    corrected_path = find_result_labels(label_arguments["labels"], output_directory)
    input_paths = [study, *([] if corrected_path else label_paths), *view_paths, segmentation_weights]
    check_inputs_not_overwritten(input_paths, output_paths)

    if label_arguments["labels"] == NO_LABELS:
        selected_outputs -= {"labels", "tables", "surfaces"}
    with lock_output(output_directory):
        result_store.check_output_directory(
            output_directory,
            CINE_LAYOUT,
            overwrite=overwrite,
            outputs=selected_outputs,
            moved_name=corrected_path.name if corrected_path else None,
        )
        kept_path = choose_kept_path(corrected_path) if corrected_path else None
        with show_progress("Tracking") as progress:
            tracking = mmreg.track(
                study,
                **label_arguments,
                structures=parse_structures(structures),
                series=series,
                spacing=voxel_size,
                view=view,  # type: ignore[arg-type]
                long_axis=long_axis or "auto",
                systole_slices=systole_slices,
                whole_image=whole_image,
                segmentation_weights=segmentation_weights,
                device=device,
                progress=progress,
                **settings,
            )
            tracking.save(output_directory, outputs=selected_outputs, overwrite=overwrite)
    print_tracking(tracking)
    if kept_path:
        print(f"The input labels are kept as {kept_path}")
    print(f"Wrote {output_directory}")


def parse_structures(text: str | None) -> dict[str, int] | None:
    """Parse the value of `--structures`."""
    if text is None:
        return None
    assignments = [assignment.split("=") for assignment in text.split(",")]
    try:
        return {name.strip().lower(): int(value) for name, value in assignments}
    except ValueError:
        raise InputError(f"--structures must look like lv=3,myocardium=2,rv=1, not {text!r}") from None


def _make_label_arguments(label_paths: list[Path], frames: list[int]) -> dict[str, Any]:
    """Return the `labels` and `frame` arguments of `track` for the repeated `--labels` and `--frame`."""
    if label_paths == [Path(NO_LABELS)]:
        return {"labels": NO_LABELS, "frame": frames or None}
    if len(label_paths) <= 1:
        return {"labels": label_paths[0] if label_paths else None, "frame": frames or None}
    if len(frames) != len(label_paths) or len(set(frames)) != len(frames):
        raise InputError(
            f"pass a different --frame for each of the {len(label_paths)} --labels, in the same order; "
            f"got the frames {frames}"
        )
    return {"labels": dict(zip(frames, label_paths, strict=True))}


def _print_series(study: Path) -> None:
    from mmreg.core.text_table import format_table
    from mmreg.io import readers

    rows = readers.list_series(study)
    print(*format_table(rows, "<" * len(rows[0])), sep="\n")
