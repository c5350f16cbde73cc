"""The `mmreg segment` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmreg
from mmreg.cli.common import Device, Overwrite, Series, parse_spacing
from mmreg.io.atomic import check_inputs_not_overwritten, write_file_atomically


def segment(
    image_path: Annotated[
        Path, Argument(metavar="IMAGE", help="A short-axis slice or stack, or with --frame a cine.")
    ],
    *,
    output_path: Annotated[Path, Option("--out", help="The label image, a .nii or .nii.gz file.")],
    frame: Annotated[int | None, Option(help="The frame of a cine to segment, from 0.")] = None,
    series: Series = None,
    spacing: Annotated[
        str | None,
        Option(metavar="Z,Y,X|Y,X", help="The voxel size in millimetres, for a file that has none."),
    ] = None,
    weights: Annotated[
        Path | None, Option(help="A file from train --task segmentation.  [default: the shipped weights]")
    ] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Label the left ventricle (3) and its myocardium (2) in IMAGE."""
    from mmreg.core.image import Image
    from mmreg.core.labels import LV
    from mmreg.io.writers import check_image_name, write_image

    voxel_size = parse_spacing(spacing)
    check_image_name(output_path)
    check_inputs_not_overwritten([image_path, weights], [output_path])
    with write_file_atomically(output_path, overwrite=overwrite) as staged_path:
        image = mmreg.read_image(image_path, frame=frame, series=series)
        labels = mmreg.segment(image, voxel_size, weights=weights, device=device)
        write_image(staged_path, Image(labels, image.grid))
    print(f"Wrote {output_path}" + (", whose labels are the model's" if LV in labels else ""))
