"""The `mmreg correct-motion` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mmreg
from mmreg.cli.common import Device, Overwrite, PixelSize, parse_outputs, parse_spacing, show_progress
from mmreg.core.errors import InputError
from mmreg.core.validators import validate_choice
from mmreg.io.atomic import check_inputs_not_overwritten
from mmreg.io.layouts import SERIES_LAYOUT
from mmreg.io.output_lock import lock_output

CORRECTION_SETTINGS = {"slices", "deformable", "smoothness"}  # the fields of `Settings` that apply
ReferenceFrameOption = Annotated[
    int | None,
    Option(
        min=0,
        help="The frame of a series whose position the output takes, from 0.  [default: the mean position]",
    ),
]
InterpolationOption = Annotated[
    str | None,
    Option(metavar="linear|cubic", help="How to interpolate a corrected series.  [default: linear]"),
]


def correct_motion(
    series: Annotated[
        Path, Argument(help="A DICOM directory or zip archive, or a 4D NIfTI, NRRD, MetaImage or TIFF file.")
    ],
    *,
    output_directory: Annotated[Path | None, Option("--out", help="The output directory.")] = None,
    reference_frame: ReferenceFrameOption = None,
    list_series: Annotated[
        bool, Option("--list", help="List the series in a DICOM directory, and exit.")
    ] = False,
    dicom_series: Annotated[
        str | None,
        Option("--series", "--dicom-series", help="The series of a DICOM directory, as --list names it."),
    ] = None,
    spacing: PixelSize = None,
    slices: Annotated[
        bool | None,
        Option(help="Move each slice by itself, in its plane.  [default: if the slices are thick or few]"),
    ] = None,
    deformable: Annotated[bool, Option(help="Fit a deformation after each frame's translation.")] = True,
    smoothness: Annotated[
        float | None,
        Option(help="The length in millimetres below which deformation is damped.  [default: 20]"),
    ] = None,
    interpolation: InterpolationOption = None,
    outputs: Annotated[
        str | None, Option(metavar="NAME,...", help="Any of corrected, fields, picture.  [default: all]")
    ] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Align the frames of a T1-mapping or perfusion series."""
    from mmreg.core.text_table import format_table
    from mmreg.io import readers, result_store

    if list_series:
        rows = readers.list_series(series, is_dynamic=True)
        print(*format_table(rows, "<" * len(rows[0])), sep="\n")
        return
    if output_directory is None:
        raise InputError("--out is required, unless --list is used to list the series")
    voxel_size = parse_spacing(spacing)
    selected_outputs = SERIES_LAYOUT.select_outputs(parse_outputs(outputs))
    check_inputs_not_overwritten([series], [output_directory / name for name in SERIES_LAYOUT.file_names])
    with lock_output(output_directory):
        result_store.check_output_directory(
            output_directory, SERIES_LAYOUT, overwrite=overwrite, outputs=selected_outputs
        )
        with show_progress("Correcting") as progress:
            correction = mmreg.correct_motion(
                series,
                reference_frame=reference_frame,
                spacing=voxel_size,
                dicom_series=dicom_series,
                slices=slices,
                deformable=deformable,
                smoothness=smoothness,
                interpolation=validate_interpolation(interpolation) or "linear",
                device=device,
                progress=progress,
            )
            correction.save(output_directory, outputs=selected_outputs, overwrite=overwrite)
    summary = correction.summary()
    print(
        f"Corrected {summary['frames']} frames in {summary['seconds']:.1f} s, without folds: "
        f"displacement {summary['displacement_mean_mm']:.1f} mm on average and "
        f"{summary['displacement_max_mm']:.1f} mm at most. Flags: {summary['flags'] or 'none'}."
    )
    print(f"Wrote {output_directory}")


def validate_interpolation(interpolation: str | None) -> Any:
    """Return the value of `--interpolation`, or None if the option is absent."""
    return (
        None
        if interpolation is None
        else validate_choice("interpolation", interpolation, ("linear", "cubic"))
    )
