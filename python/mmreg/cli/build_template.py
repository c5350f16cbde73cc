"""The `mmreg build-template` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mmreg
from mmreg.cli.common import Device, Overwrite, PixelSize, parse_outputs, parse_spacing, show_progress
from mmreg.cli.options import with_settings
from mmreg.config.settings import Settings
from mmreg.io.atomic import check_inputs_not_overwritten
from mmreg.io.layouts import TEMPLATE_LAYOUT
from mmreg.io.output_lock import lock_output


@with_settings(without=("alignment",))
def build_template(
    images: Annotated[
        list[Path], Argument(help="Two or more images of one contrast, as register takes them.")
    ],
    *,
    output_directory: Annotated[Path, Option("--out", help="The output directory.")],
    rounds: Annotated[int, Option(min=1, help="How often the images are deformed and averaged.")] = 3,
    alignment: Annotated[
        str,
        Option(
            metavar="auto|none|translation|rigid|affine", help="The global stage before each deformation."
        ),
    ] = "affine",
    spacing: PixelSize = None,
    outputs: Annotated[
        str | None, Option(metavar="NAME,...", help="Any of template, fields, warped.  [default: all]")
    ] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    **settings: Any,
) -> None:
    """Build an unbiased template of IMAGES, and register each to it."""
    from mmreg.io import result_store

    settings["alignment"] = alignment
    Settings(**settings)  # validate them before torch is imported
    voxel_size = parse_spacing(spacing)
    selected_outputs = TEMPLATE_LAYOUT.select_outputs(parse_outputs(outputs))
    check_inputs_not_overwritten(images, [output_directory / name for name in TEMPLATE_LAYOUT.file_names])
    with lock_output(output_directory):
        result_store.check_output_directory(
            output_directory, TEMPLATE_LAYOUT, overwrite=overwrite, outputs=selected_outputs
        )
        with show_progress("Building") as progress:
            template = mmreg.build_template(
                images, voxel_size, rounds=rounds, device=device, progress=progress, **settings
            )
            template.save(output_directory, outputs=selected_outputs, overwrite=overwrite)
        records = result_store.read_record(output_directory, TEMPLATE_LAYOUT)["results"]
    similarities = [record["similarity_after"] for record in records]
    print(
        f"Built a template of {len(records)} images, without folds: "
        f"their similarity to it is {min(similarities):.2f} to {max(similarities):.2f}."
    )
    for path, record in zip(images, records, strict=True):
        if "poor_match" in record["flags"]:
            print(f"Review {path}: it matches the template poorly.")
    print(f"Wrote {output_directory}")
