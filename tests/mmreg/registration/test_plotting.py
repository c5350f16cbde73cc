import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import mmreg
from mmreg.registration import plotting
from mmreg.registration.plotting import draw_overview, save_overview


def make_identity_arrays(shape):
    """Return the fixed, moving and warped images, the displacement and the Jacobian of the identity."""
    fixed, moving = np.random.default_rng(0).uniform(0, 900, (2, *shape))
    return [fixed, moving, moving.copy(), np.zeros((len(shape), *shape)), np.ones(shape)]


def record_panels(*arguments):
    """Return the panels that `draw_overview` draws, by title, and their extent."""
    with mock.patch.object(plotting, "draw_panels", wraps=plotting.draw_panels) as draw_panels:
        draw_overview(*arguments)
    rows, extent = draw_panels.call_args.args
    return {panel.title: panel for row in rows for panel in row}, extent


def test_overview_draws_its_arguments_at_the_physical_aspect_ratio():
    fixed, moving, _, forward, jacobian = make_identity_arrays((20, 60))
    forward[0] = 2
    forward[1] = 3
    moving = fixed[::-1]
    panels, extent = record_panels(fixed, moving, fixed, forward, 2 * jacobian, (2.0, 1.0))
    images = {title: panel.values for title, panel in panels.items()}
    assert np.array_equal(images["Fixed"], images["Warped"])
    assert np.array_equal(images["Difference before"], images["Moving"] - images["Fixed"])
    assert not images["Difference after"].any()
    assert (2 ** images["Jacobian determinant"] == 2).all()
    assert (images["Displacement in plane"] == 5).all()
    assert panels["Displacement in plane"].tick_labels == {0: "0", 5: "5 mm"}
    assert np.array_equal(panels["Deformed grid, over moving"].lines[0], [(x + 3, 2) for x in range(60)])
    assert extent.tolist() == [40, 60]


def test_overview_grid_lines_span_a_large_image_with_few_points():
    panels, _ = record_panels(*make_identity_arrays((200, 320)), (1, 1))
    lines = panels["Deformed grid, over moving"].lines
    assert len(lines) == 20 + 32
    assert {len(line) for line in lines} == {plotting.MAX_LINE_POINT_COUNT}
    assert lines[0][[0, -1]].tolist() == [[0, 0], [319, 0]]
    assert lines[-1][[0, -1]].tolist() == [[310, 0], [310, 199]]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_overview_of_a_volume_shows_the_most_changed_slice(axis):
    fixed, moving, warped, forward, jacobian = make_identity_arrays((7, 8, 9))
    np.moveaxis(warped, axis, 0)[5] = 0
    forward[axis] = 3
    panels, _ = record_panels(fixed, moving, warped, forward, jacobian, np.roll([8.0, 1.0, 1.0], axis))
    assert panels["Fixed, slice 5"].values.shape == tuple(np.delete(fixed.shape, axis))
    assert not panels["Displacement in plane"].values.any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_overview_draws_non_finite_voxels_and_constant_images(value):
    fixed, moving, warped, forward, jacobian = make_identity_arrays((16, 16, 1))
    fixed[:] = 0
    moving[:8] = warped[:8] = value
    arguments = fixed, moving, warped, forward, jacobian, (1, 1, 1)
    panels, _ = record_panels(*arguments)
    assert np.isnan(panels["Warped"].values).sum() == 8 * 16
    assert (np.asarray(draw_overview(*arguments)) == (255, 255, 0)).all(-1).mean() > 0.1


def test_save_overview_writes_the_drawn_pixels(tmp_path):
    pytest.importorskip("imagecodecs")
    arguments = *make_identity_arrays((20, 60)), (2.0, 1.0)
    save_overview(*arguments, tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as figure:
        assert np.array_equal(figure, draw_overview(*arguments))
        assert np.std(figure) > 25


def test_overview_rejects_arrays_on_different_grids(tmp_path):
    fixed, *others = make_identity_arrays((8, 8))
    with pytest.raises(mmreg.InputError, match=r"one 2D or 3D grid.*\(7, 8\)"):
        save_overview(fixed[1:], *others, (1, 1), tmp_path / "a.png")


def test_plotting_does_not_import_matplotlib():
    code = "import sys, mmreg.registration.plotting; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code], check=False).returncode == 0
