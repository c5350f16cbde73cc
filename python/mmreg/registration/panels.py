"""Draws colour-mapped 2D arrays, with titles, colour bars and lines, into one raster image with Pillow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# A colour map is a list of equally spaced RGB colours, in hexadecimal.
GRAY = "000000 ffffff"
PURPLE_ORANGE = "2d004b 542788 8073ac b2abd2 d8daeb f7f7f7 fee0b6 fdb863 e08214 b35806 7f3b08"  # ColorBrewer
BLUE_RED = "053061 2166ac 4393c3 92c5de d1e5f0 f7f7f7 fddbc7 f4a582 d6604d b2182b 67001f"  # ColorBrewer
MAGMA = "000004 140e36 3b0f70 641a80 8c2981 b73779 de4968 f7705c fe9f6d fecf92 fcfdbf"
NAN_COLOR = "yellow"
LINE_COLOR = "#4dd9ff"

# The layout, in pixels.
PANEL_SIZE = 300  # of the longer side
PANEL_GAP = 10
TITLE_HEIGHT = 35
TITLE_FONT_SIZE = 16
BOTTOM_MARGIN = 45
COLORBAR_WIDTH = 240
COLORBAR_HEIGHT = 10
COLORBAR_GAP = 6
TICK_LENGTH = 4
TICK_FONT_SIZE = 13

MIN_NEAREST_ZOOM = 4  # from this many pixels per voxel, voxels are drawn as rectangles
SUPERSAMPLING = 3  # Pillow does not antialias lines, and it rounds the advance of a glyph to whole pixels


@dataclass(frozen=True)
class Panel:
    """One array of a figure, and how to draw it.

    Attributes:
        title: ASCII text above the panel.
        values: `(rows, columns)`. NaN is drawn in `NAN_COLOR`.
        colormap: One of this module's colour maps.
        value_range: The values at the two ends of `colormap`.
        tick_labels: ASCII text by value. If there is any, the panel has a colour bar.
        lines: Polylines to draw over `values`, each `(points, 2)` as (column, row).
    """

    title: str
    values: np.ndarray
    colormap: str = GRAY
    value_range: tuple[float, float] = (0, 1)
    tick_labels: Mapping[float, str] = field(default_factory=dict)
    lines: Sequence[np.ndarray] = ()


def draw_panels(rows: Sequence[Sequence[Panel]], extent: np.ndarray) -> Image.Image:
    """Return an RGB figure of panels whose (height, width) is proportional to `extent`.

    Only the last of `rows` has space for colour bars.
    """
    height, width = (max(1, round(PANEL_SIZE * length / extent.max())) for length in extent)
    column_pitch = PANEL_SIZE + PANEL_GAP
    row_pitch = TITLE_HEIGHT + height
    figure_size = len(rows[0]) * column_pitch + PANEL_GAP, len(rows) * row_pitch + BOTTOM_MARGIN
    figure = Image.new("RGB", figure_size, "white")
    for row_index, row in enumerate(rows):
        top = TITLE_HEIGHT + row_index * row_pitch
        for column_index, panel in enumerate(row):
            center = PANEL_GAP + PANEL_SIZE // 2 + column_index * column_pitch
            corner = center - width // 2, top
            _draw_text(figure, panel.title, TITLE_FONT_SIZE, center, top - TITLE_FONT_SIZE * 3 // 2)
            figure.paste(_render_values(panel, (width, height)), corner)
            if panel.lines:
                figure.paste(LINE_COLOR, corner, _render_line_mask(panel, (width, height)))
            if panel.tick_labels:
                _draw_colorbar(figure, panel, center - COLORBAR_WIDTH // 2, top + height + COLORBAR_GAP)
    return figure


def _render_values(panel: Panel, size: tuple[int, int]) -> Image.Image:
    """Return the colour-mapped values of `panel` as an RGB image of `size`, (width, height)."""
    low, high = panel.value_range
    fractions = np.clip((panel.values - low) / (high - low), 0, 1)
    is_nan = np.isnan(fractions)
    indices = Image.fromarray(np.rint(255 * np.where(is_nan, 0.5, fractions)).astype(np.uint8))
    is_magnified = min(np.divide(size, indices.size)) >= MIN_NEAREST_ZOOM
    indices = indices.resize(size, Image.Resampling.NEAREST if is_magnified else Image.Resampling.BICUBIC)
    indices.putpalette(_make_palette(panel.colormap))
    image = indices.convert("RGB")
    if is_nan.any():  # the box filter keeps a single voxel visible in a reduced image
        nan_fractions = Image.fromarray(is_nan.astype(np.float32)).resize(size, Image.Resampling.BOX)
        image.paste(NAN_COLOR, mask=Image.fromarray(np.asarray(nan_fractions) > 0))
    return image


def _render_line_mask(panel: Panel, size: tuple[int, int]) -> Image.Image:
    """Return the opacity of the lines of `panel` as an image of `size`. Non-finite points are skipped."""
    mask = Image.new("L", (SUPERSAMPLING * size[0], SUPERSAMPLING * size[1]))
    zoom = np.divide(mask.size, panel.values.shape[::-1])
    draw = ImageDraw.Draw(mask)
    for line in panel.lines:
        points = (line[np.isfinite(line).all(1)] + 0.5) * zoom
        draw.line(points.ravel().tolist(), fill=230, width=SUPERSAMPLING)
    return mask.reduce(SUPERSAMPLING)


def _draw_colorbar(figure: Image.Image, panel: Panel, left: int, top: int) -> None:
    right = left + COLORBAR_WIDTH - 1
    bottom = top + COLORBAR_HEIGHT - 1
    gradient = Panel("", np.linspace(0, 1, COLORBAR_WIDTH)[None], panel.colormap)
    figure.paste(_render_values(gradient, (COLORBAR_WIDTH, COLORBAR_HEIGHT)), (left, top))
    draw = ImageDraw.Draw(figure)
    draw.rectangle((left, top, right, bottom), outline="black")
    for value, label in panel.tick_labels.items():
        x = round(np.interp(value, panel.value_range, (left, right)))
        draw.line((x, bottom, x, bottom + TICK_LENGTH), fill="black")
        _draw_text(figure, label, TICK_FONT_SIZE, x, bottom + TICK_LENGTH + 2)


def _draw_text(figure: Image.Image, text: str, font_size: int, center: int, top: int) -> None:
    mask = _render_text_mask(text, font_size)
    figure.paste("black", (center - mask.width // 2, top), mask)


@lru_cache(maxsize=64)
def _render_text_mask(text: str, font_size: int) -> Image.Image:
    """Return the opacity of `text` in Pillow's bundled font, which has only ASCII characters."""
    font = ImageFont.load_default(SUPERSAMPLING * font_size)
    text = text.replace(" ", "  ")  # its space is too narrow to separate small words
    _, _, right, bottom = font.getbbox(text)
    mask = Image.new("L", (int(right), int(bottom)))
    ImageDraw.Draw(mask).text((0, 0), text, fill=255, font=font)
    return mask.reduce(SUPERSAMPLING)


@cache
def _make_palette(colormap: str) -> bytes:
    """Return 256 RGB colours, interpolated linearly between those of `colormap`."""
    colors = np.frombuffer(bytes.fromhex(colormap), np.uint8).reshape(-1, 3)
    positions = np.linspace(0, len(colors) - 1, 256)
    channels = [np.interp(positions, np.arange(len(colors)), channel) for channel in colors.T]
    return np.rint(np.stack(channels, 1)).astype(np.uint8).tobytes()
