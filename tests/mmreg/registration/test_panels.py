import numpy as np
import pytest
from matplotlib import colormaps

from mmreg.registration import panels
from mmreg.registration.panels import PANEL_GAP, PANEL_SIZE, TITLE_HEIGHT, Panel, draw_panels

YELLOW = 255, 255, 0


def draw_square_panel(panel):
    """Return the RGB pixels of the title, of the values, and below the values."""
    pixels = np.asarray(draw_panels([[panel]], np.ones(2)))[:, PANEL_GAP:-PANEL_GAP]
    return np.split(pixels.astype(int), [TITLE_HEIGHT, TITLE_HEIGHT + PANEL_SIZE])


@pytest.mark.parametrize(
    ("colormap", "name"),
    [
        (panels.GRAY, "gray"),
        (panels.PURPLE_ORANGE, "PuOr_r"),
        (panels.BLUE_RED, "RdBu_r"),
        (panels.MAGMA, "magma"),
    ],
)
def test_values_and_colorbar_match_matplotlib_colormap(colormap, name):
    values = np.linspace(-3, 5, PANEL_SIZE)[None]
    _, pixels, footer = draw_square_panel(Panel("Ramp", values, colormap, (-2, 2), {1: "one"}))
    expected = 255 * colormaps[name]((values[0] + 2) / 4)[:, :3]
    assert np.abs(pixels - expected).max() < 8

    margin = (PANEL_SIZE - panels.COLORBAR_WIDTH) // 2
    colorbar = footer[panels.COLORBAR_GAP :, margin:-margin]
    expected = 255 * colormaps[name](np.linspace(0, 1, panels.COLORBAR_WIDTH))[:, :3]
    assert np.abs(colorbar[1] - expected)[1:-1].max() < 8
    tick_columns = np.flatnonzero(colorbar[panels.COLORBAR_HEIGHT, :, 0] == 0)
    assert tick_columns == pytest.approx([0.75 * panels.COLORBAR_WIDTH], abs=1)


def test_title_is_centered_and_no_colorbar_is_drawn_without_ticks():
    title, _, footer = draw_square_panel(Panel("Moving", np.zeros((2, 2))))
    columns = np.flatnonzero((title < 128).any((0, 2)))
    assert (columns[0] + columns[-1]) / 2 == pytest.approx(PANEL_SIZE / 2, abs=2)
    assert (footer == 255).all()


def test_few_voxels_are_drawn_as_rectangles():
    values = np.array([[0, 1, np.nan], [0.2, 0, 1]])
    _, pixels, _ = draw_square_panel(Panel("Voxels", values))
    expected = np.array([[(0, 0, 0), (255, 255, 255), YELLOW], [(51, 51, 51), (0, 0, 0), (255, 255, 255)]])
    assert np.array_equal(pixels, expected.repeat(PANEL_SIZE // 2, 0).repeat(PANEL_SIZE // 3, 1))


def test_reduction_averages_values_and_keeps_one_nan_voxel_visible():
    values = np.indices((4 * PANEL_SIZE, 4 * PANEL_SIZE)).sum(0) % 2.0
    values[400, 803] = np.nan
    _, pixels, _ = draw_square_panel(Panel("Checkerboard", values))
    is_yellow = (pixels == YELLOW).all(-1)
    assert np.argwhere(is_yellow).tolist() == [[100, 200]]
    assert np.abs(pixels[~is_yellow] - 127.5).max() < 8


def test_line_passes_through_voxel_centers_and_skips_non_finite_points():
    line = np.array([(2, -1), (np.nan, 3), (2, 7)])
    _, pixels, _ = draw_square_panel(Panel("Line", np.zeros((6, 10)), lines=[line]))
    blue = pixels[..., 2]
    assert (blue == blue[0]).all()
    center = np.average(np.arange(PANEL_SIZE) + 0.5, weights=blue[0])
    assert center == pytest.approx(2.5 * PANEL_SIZE / 10, abs=0.5)


@pytest.mark.parametrize(("extent", "expected_shape"), [((40, 60), (200, 300)), ((5000, 1), (300, 1))])
def test_panel_has_aspect_ratio_of_extent(extent, expected_shape):
    figure = draw_panels([[Panel("NaN", np.full((20, 1), np.nan))]], np.array(extent))
    rows, columns = (np.asarray(figure) == YELLOW).all(-1).nonzero()
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == expected_shape
