"""`mmreg apply`: warps an image, labels or points with a saved result."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mmreg.cli.common import Overwrite, Series
from mmreg.core.errors import InputError
from mmreg.io.atomic import check_inputs_not_overwritten, write_file_atomically
from mmreg.io.layouts import Layout
from mmreg.loading import load_directory, locate_result

if TYPE_CHECKING:
    from mmreg.cine.result import Tracking
    from mmreg.core.image import Cine, Image
    from mmreg.registration.deformation import Deformation


def apply(
    result_directory: Annotated[
        Path, Argument(metavar="DIR", help="The output directory of mmreg register or mmreg cine.")
    ],
    file: Annotated[
        Path, Argument(help="An image or a label image, also 4D, or points as .csv, .fcsv or .mrk.json.")
    ],
    output_path: Annotated[Path, Option("--out", help="A .nii or .nii.gz file, or a file of points.")],
    labels: Annotated[bool, Option("--labels", help="FILE is a label image: preserve its values.")] = False,
    inverse: Annotated[
        bool,
        Option(
            "--inverse", help="Warp from the fixed image to the moving one, or back to a cine's reference."
        ),
    ] = False,
    to_frame: Annotated[
        int | None,
        Option(help="For a cine's directory, the frame to warp to, or with --inverse from.  [default: all]"),
    ] = None,
    interpolation: Annotated[
        str | None, Option(metavar="linear|cubic", help="How to interpolate an image.  [default: linear]")
    ] = None,
    fill_value: Annotated[
        float | None, Option(help="The value where FILE has no data, such as nan.  [default: 0]")
    ] = None,
    frame: Annotated[int | None, Option(help="The frame of FILE to read, from 0.  [default: all]")] = None,
    series: Series = None,
    overwrite: Overwrite = False,
) -> None:
    """Warp FILE from the moving image to the fixed one, or from a cine's reference frame to its others."""
    from mmreg.io import result_store
    from mmreg.io.points import check_points_name, is_points_file
    from mmreg.io.readers import read_image_or_cine
    from mmreg.io.writers import check_image_name

    options = {"interpolation": interpolation, "fill_value": fill_value}
    options = {name: value for name, value in options.items() if value is not None}
    result_directory, layout = locate_result(result_directory)
    has_points = is_points_file(file)
    if not has_points:
        check_image_name(output_path)
    elif labels or options or frame is not None:
        raise InputError(
            f"--labels, --frame, --interpolation and --fill-value apply to images, not to points: {file}"
        )
    else:
        check_points_name(file, output_path)
    if labels and interpolation is not None:
        raise InputError("--interpolation does not apply to --labels, whose masks are interpolated linearly")
    inputs = [file, *result_store.list_required_files(result_directory, layout)]
    check_inputs_not_overwritten(inputs, [output_path])

    with write_file_atomically(output_path, overwrite=overwrite) as staging_path:
        motion = _load_motion(result_directory, layout, to_frame)
        if has_points:
            _apply_to_points(motion, file, staging_path, inverse=inverse)
        else:
            source = read_image_or_cine(file, frame=frame, labels=labels, series=series)
            _apply_to_image(motion, source, staging_path, labels=labels, inverse=inverse, **options)
    print(f"Wrote {output_path}")


def _load_motion(directory: Path, layout: Layout, to_frame: int | None) -> "Deformation | Tracking":
    """Return the deformation of a pair or of one frame, or else the tracking of all frames."""
    from mmreg.registration.deformation import Deformation

    result = load_directory(directory, layout)
    if to_frame is None:
        return result
    if isinstance(result, Deformation):
        raise InputError(f"--to-frame applies to a cine's directory, but {directory} holds a pair")
    from mmreg.cine.warping import FrameDeformation

    return FrameDeformation.from_tracking(result, to_frame)


def _apply_to_points(
    motion: "Deformation | Tracking", file: Path, output_path: Path, *, inverse: bool
) -> None:
    from mmreg.io.points import read_points, write_points
    from mmreg.registration.deformation import Deformation

    if isinstance(motion, Deformation):
        source_grid, target_grid = motion.get_grids(inverse=inverse)
        points = read_points(file, source_grid)
        write_points(output_path, points, motion.warp_points(points.voxels, inverse=inverse), target_grid)
    elif inverse:
        raise InputError(f"--inverse needs --to-frame, the frame that the points of {file} belong to")
    else:
        from mmreg.cine.warping import warp_points_to_all_frames

        points = read_points(file, motion.grid)
        write_points(output_path, points, warp_points_to_all_frames(motion, points.voxels), motion.grid)


def _apply_to_image(
    motion: "Deformation | Tracking",
    source: "Image | Cine",
    output_path: Path,
    *,
    labels: bool,
    inverse: bool,
    **options: Any,
) -> None:
    from mmreg.core.image import Cine, Image
    from mmreg.io.writers import write_cine, write_image
    from mmreg.registration.deformation import Deformation

    if isinstance(motion, Deformation):
        _, grid = motion.get_grids(inverse=inverse)
        data = (motion.warp_labels if labels else motion.warp)(source, inverse=inverse, **options)
        if isinstance(source, Cine):
            write_cine(output_path, data, grid, source.times)
        else:
            write_image(output_path, Image(data, grid))
    else:
        from mmreg.cine.warping import warp_all_frames

        cine = warp_all_frames(motion, source, labels=labels, inverse=inverse, **options)
        write_cine(output_path, cine.data, cine.grid, cine.times)
