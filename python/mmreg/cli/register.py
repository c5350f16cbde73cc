"""`mmreg register`: registers one pair of images and saves the result."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mmreg.cli.common import (
    ChannelAxis,
    Device,
    FixedLabels,
    Incompressible,
    InitialTransform,
    MovingLabels,
    Overwrite,
    PixelSize,
    Series,
    parse_spacing,
    show_progress,
)
from mmreg.cli.options import with_settings
from mmreg.config.registry import CROSS_CONTRAST_LOSSES
from mmreg.config.settings import Settings
from mmreg.core.errors import InputError
from mmreg.io.atomic import check_inputs_not_overwritten
from mmreg.io.layouts import PAIR_LAYOUT
from mmreg.io.output_lock import lock_output

if TYPE_CHECKING:
    from mmreg.core.image import Cine, Image


@with_settings()
def register(
    fixed: Annotated[
        Path, Argument(help="A DICOM study, or a NIfTI, NRRD, MetaImage, TIFF, PNG or JPEG image.")
    ],
    moving: Annotated[
        Path | None, Argument(help="The image to deform. With --frames, the default is FIXED.")
    ] = None,
    *,
    output_directory: Annotated[Path, Option("--out", help="The output directory.")],
    labels: Annotated[Path | None, Option(help="Labels of the moving image, to warp.")] = None,
    mask: Annotated[
        Path | None, Option(help="An image on the fixed one. Only its non-zero voxels count in the loss.")
    ] = None,
    fixed_labels: FixedLabels = None,
    moving_labels: MovingLabels = None,
    incompressible: Incompressible = None,
    channel_axis: ChannelAxis = None,
    initial_transform: InitialTransform = None,
    frames: Annotated[
        tuple[int, int] | None,
        Option(metavar="A B", help="The indices of the fixed and moving frames in a cine, from 0."),
    ] = None,
    series: Series = None,
    moving_series: Annotated[
        str | None, Option(help="The series of the moving image. With it, MOVING defaults to FIXED.")
    ] = None,
    spacing: PixelSize = None,
    no_picture: Annotated[bool, Option("--no-picture", help="Do not write overview.png.")] = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
    **options: Any,
) -> None:
    """Register MOVING to FIXED. Lengths are millimetres."""
    from mmreg.io import result_store

    # These checks precede the slow import of torch.
    settings = Settings(**options)
    pixel_size = parse_spacing(spacing)
    output_paths = [output_directory / name for name in PAIR_LAYOUT.file_names]
    guide_paths = fixed_labels, moving_labels, incompressible
    check_inputs_not_overwritten([fixed, moving, labels, mask, initial_transform, *guide_paths], output_paths)
    outputs = set(PAIR_LAYOUT.outputs) - {"picture" if no_picture else None, None if labels else "labels"}
    with lock_output(output_directory):
        result_store.check_output_directory(output_directory, overwrite=overwrite, outputs=outputs)
        fixed_frame, moving_frame = frames or (None, None)
        images: tuple[Image | Cine, Image | Cine]
        if channel_axis is None:
            images = _read_pair(fixed, moving, fixed_frame, moving_frame, series, moving_series)
        elif frames is None and (moving or moving_series):
            images = _read_channel_pair(fixed, moving or fixed, series, moving_series)
        else:
            raise InputError(
                "--channel-axis takes every frame of FIXED and of MOVING, so give both and no --frames"
            )
        guide_images = map(_read_label_image, guide_paths, (fixed_frame, moving_frame, fixed_frame))
        mask_image = _read_label_image(mask, fixed_frame)
        label_image = _read_label_image(labels, moving_frame)

        from mmreg.registration.groups import register_pairs
        from mmreg.registration.guides import GuideSources, read_guided_pair
        from mmreg.registration.initial_transform import attach_initial_transform

        pair = read_guided_pair(
            *images, mask_image, pixel_size, GuideSources._make([*guide_images, channel_axis])
        )
        pair = attach_initial_transform(pair, initial_transform)
        labels_to_warp = None if label_image is None else pair.attach_moving_labels(label_image)
        with show_progress("Registering") as progress:
            (result,) = register_pairs([pair], settings=settings, device=device, progress=progress)
            result.save(output_directory, labels=labels_to_warp, outputs=outputs, overwrite=overwrite)
        print(_format_record(result_store.read_record(output_directory)))
    if result.flags:
        warnings.warn(result.describe_flags(), stacklevel=1)
    if result.non_finite_voxels:
        print(f"Ignored {result.non_finite_voxels:,} NaN or infinite voxels.")
    print(f"Wrote {output_directory}")


def _read_pair(
    fixed_path: Path,
    moving_path: Path | None,
    fixed_frame: int | None,
    moving_frame: int | None,
    series: str | None,
    moving_series: str | None,
) -> tuple["Image", "Image"]:
    """Return the fixed and moving images. Without `moving_path`, both are read from `fixed_path`."""
    from mmreg.io.readers import read_frames, read_image

    if moving_path is None and moving_series is None:
        # Read first: the error for a missing file, or for a cine without --frames, is more specific.
        fixed_image, moving_image = read_frames(fixed_path, [fixed_frame, moving_frame], series=series)
        if moving_frame is None:
            raise InputError("give a MOVING image, or --frames A B of a 4D file")
        return fixed_image, moving_image
    moving_path = moving_path or fixed_path
    if moving_path == fixed_path:
        moving_series = moving_series or series
    return (
        read_image(fixed_path, frame=fixed_frame, series=series),
        read_image(moving_path, frame=moving_frame, series=moving_series),
    )


def _read_channel_pair(
    fixed_path: Path, moving_path: Path, series: str | None, moving_series: str | None
) -> tuple["Image | Cine", "Image | Cine"]:
    """Return all frames of the fixed and of the moving image."""
    from mmreg.io.readers import read_image_or_cine

    if moving_path == fixed_path:
        moving_series = moving_series or series
    return read_image_or_cine(fixed_path, series=series), read_image_or_cine(
        moving_path, series=moving_series
    )


def _read_label_image(path: Path | None, frame: int | None) -> "Image | None":
    """Return the labels or the mask at `path`. `frame` applies only if the file has several."""
    from mmreg.io.readers import count_frames, read_image

    if path is None:
        return None
    return read_image(path, frame=frame if count_frames(path) > 1 else None, labels=True)


def _format_record(record: dict[str, Any]) -> str:
    """Return the main figures of `result.json`."""
    loss = record["settings"]["loss"]
    return (
        f"Registered in {record['seconds']:.2f} s: "
        + ("" if record["alignment"] == "none" else f"{record['alignment']} alignment, ")
        + (f"loss {loss}, " if loss in CROSS_CONTRAST_LOSSES else "")
        + f"similarity {record['similarity_before']:.2f} to {record['similarity_after']:.2f}, "
        f"Jacobian {record['jacobian_min']:.2f} to {record['jacobian_max']:.2f}, "
        + ("no folds after repair." if record["repairs"] else "no folds.")
        + f" Flags: {', '.join(record['flags']) or 'none'}."
    )
