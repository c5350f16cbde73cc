"""Renders the frames of a cine as mosaics of its slices, with their contours and the myocardium's strain."""

import base64
import io
import math
from typing import Any

import numpy as np
import PIL.Image
from contourpy import contour_generator
from scipy import ndimage

from mmreg.cine.local_strain import LocalStrain
from mmreg.cine.motion import Motion
from mmreg.cine.report.svg import compute_colors, compute_saturation, format_points
from mmreg.cine.spokes import SPOKE_DIRECTIONS
from mmreg.cine.stack_geometry import IN_PLANE_NEIGHBORS
from mmreg.cine.strain import Strain
from mmreg.cine.study import Study
from mmreg.cine.volumes import PropagatedMasks

DISPLAY_PERCENTILES = 0.5, 99.5  # of the reference frame, shown as black and white
DISPLAY_GAMMA = 0.8
JPEG_QUALITY = 88
COLOR_STEP_COUNT = 15  # of the strain's palette, on each side of 0
RIM_PIXELS = 2  # around the cavity, which shows the strain if there is no myocardium
CONTOUR_STRIDE = 2  # every second vertex suffices, since they are about a pixel apart
SEPTUM_MARK_MM = np.array([2, 9])  # from the epicardium to the ends of a mark
# Index 0 is transparent.
PALETTE = bytes(3) + compute_colors(np.linspace(-1, 1, 2 * COLOR_STEP_COUNT + 1)).tobytes()


def make_player(
    study: Study, motion: Motion, masks: PropagatedMasks | None, strain: Strain | None
) -> dict[str, Any]:
    """Return each frame's images and contours, and the mosaic's layout in pixels."""
    frames = study.frames[..., *motion.crop]
    slice_count, tile_height, tile_width = motion.grid.shape
    row_count, column_count = _compute_layout(slice_count)
    tile_origins = _list_tile_origins(motion.grid.shape)
    reference = frames[motion.reference_frame]
    finite_values = np.concatenate([reference[np.isfinite(reference)], np.zeros(1)])  # never empty
    black, white = np.percentile(finite_values, DISPLAY_PERCENTILES)
    local_strain = strain.local if strain else None
    rendered_frames = [
        {
            "jpeg": _encode_image(
                _make_mosaic(_quantize_intensity(slices, black, white)), "JPEG", quality=JPEG_QUALITY
            ),
            "overlays": _render_strain(local_strain, masks, motion, frame) if masks and local_strain else {},
            "contours": _trace_structures(masks, frame) if masks else {},
        }
        for frame, slices in enumerate(frames)
    ]
    return {
        "frames": rendered_frames,
        "septum_marks": _trace_septum_marks(local_strain, tile_origins) if local_strain else "",
        "reference_frame": motion.reference_frame,
        "width": column_count * tile_width,
        "height": row_count * tile_height,
        "tile_origins": tile_origins,
        "tile_width": tile_width,
        "tile_height": tile_height,
        "pixel_aspect": motion.grid.spacing[1] / motion.grid.spacing[2],
    }


def _compute_layout(slice_count: int) -> tuple[int, int]:
    """Return the mosaic's number of rows and of columns."""
    column_count = math.ceil(math.sqrt(slice_count))
    return math.ceil(slice_count / column_count), column_count


def _list_tile_origins(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return the position (x, y) in the mosaic of each slice of a stack of `shape`."""
    slice_count, height, width = shape
    _, column_count = _compute_layout(slice_count)
    return [(z % column_count * width, z // column_count * height) for z in range(slice_count)]


def _quantize_intensity(image: np.ndarray, black: float, white: float) -> np.ndarray:
    normalized = np.nan_to_num((image.astype(np.float32) - black) / max(white - black, 1e-30)).clip(0, 1)
    return (255 * normalized**DISPLAY_GAMMA).astype(np.uint8)


def _make_mosaic(slices: np.ndarray) -> PIL.Image.Image:
    """Return uint8 slices, tiled in row-major order."""
    slice_count, height, width = slices.shape
    row_count, column_count = _compute_layout(slice_count)
    tiles = np.pad(slices, [(0, row_count * column_count - slice_count), (0, 0), (0, 0)])
    rows = tiles.reshape(row_count, column_count, height, width).swapaxes(1, 2)
    return PIL.Image.fromarray(rows.reshape(row_count * height, -1))


def _encode_image(image: PIL.Image.Image, file_format: str, **options: Any) -> str:
    """Return an image file in base64."""
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return base64.b64encode(stream.getvalue()).decode()


def _render_strain(strain: LocalStrain, masks: PropagatedMasks, motion: Motion, frame: int) -> dict[str, str]:
    """Return, by component, a PNG mosaic in base64 in which each myocardial pixel has its strain's colour."""
    if "radial" in strain.curves:
        is_shown = masks.get_mask("myocardium")[frame] > 0.5
    else:
        cavity = masks.get_mask("lv")[frame] > 0.5
        is_shown = ndimage.binary_dilation(cavity, IN_PLANE_NEIGHBORS, RIM_PIXELS) & ~cavity
    voxels = np.nonzero(is_shown)
    elements = strain.find_elements((voxels + motion.inverse[frame].numpy()[:, *voxels]).T)
    overlays = {}
    for component in strain.curves:
        saturation = compute_saturation(strain.get_values(component, frame, elements), component)
        color_indices = np.zeros(is_shown.shape, np.uint8)
        color_indices[voxels] = np.nan_to_num(1 + np.round(COLOR_STEP_COUNT * (saturation + 1)))
        image = _make_mosaic(color_indices)
        image.putpalette(PALETTE)
        overlays[component] = _encode_image(image, "PNG", transparency=0, compress_level=3)
    return overlays


def _trace_septum_marks(strain: LocalStrain, tile_origins: list[tuple[int, int]]) -> str:
    """Return the SVG path of a radial line outside the middle of the septum in each measured slice."""
    if strain.septum_direction is None:
        return ""
    spoke = (SPOKE_DIRECTIONS @ strain.septum_direction).argmax()
    marks = (
        x.compute_pixels(x.outer_radii + x.length_scale * SEPTUM_MARK_MM[:, None])[::-1, :, spoke].T
        + 0.5
        + tile_origins[x.slice_index]
        for x in strain.contours
    )
    return "".join(f"M{format_points(mark)}" for mark in marks)


def _trace_structures(masks: PropagatedMasks, frame: int) -> dict[str, str]:
    """Return the SVG path of each structure over the mosaic, with the left ventricle last, on top."""
    frame_masks = {name: masks.get_mask(name)[frame] for name in reversed(masks.structures)}
    if {"lv", "myocardium"} <= frame_masks.keys():
        frame_masks["myocardium"] = frame_masks["myocardium"] + frame_masks["lv"]  # only the epicardium
    return {name: _trace_mask(mask) for name, mask in frame_masks.items()}


def _trace_mask(mask: np.ndarray) -> str:
    """Return the SVG path of a stack's contours at the level 0.5, over the mosaic."""
    polygons = []
    # The padding closes contours at a slice's edge. It adds 1, of which SVG's pixel centres need 0.5.
    for padded, origin in zip(
        np.pad(mask, [(0, 0), (1, 1), (1, 1)]), _list_tile_origins(mask.shape), strict=True
    ):
        for contour in contour_generator(z=padded, line_type="Separate").lines(0.5):
            polygons.append(np.asarray(contour)[::CONTOUR_STRIDE] - 0.5 + origin)
    return "".join(f"M{format_points(polygon)}Z" for polygon in polygons)
