from dataclasses import replace

import numpy as np
import pytest

from mmreg.core.grid import Grid


def measure_septum_error(beat, names):
    """Return the angle in degrees between the estimated septum and the phantom's."""
    strain = beat.make_tracking(names).strain
    assert list(strain.segments) == list(range(1, 17))
    assert strain.septum_source == ("labels" if "rv" in names else "images")
    direction = strain.local.septum_direction
    return abs(np.degrees(np.arctan2(*direction)) % 360 - beat.phantom.heart.orientation)


@pytest.mark.parametrize("names", [["lv", "myocardium"], ["lv"], ["lv", "rv"]], ids="+".join)
def test_septum_is_found_with_any_labels(exact_beat, names):
    assert measure_septum_error(exact_beat, names) < 10


@pytest.mark.parametrize(("scale", "offset"), [(300, -1000), (-1, 1)], ids=["negative", "black_blood"])
def test_septum_is_found_with_any_intensity_range(exact_beat, scale, offset):
    image = scale * exact_beat.image + offset
    image[:, :3] = np.nan
    assert measure_septum_error(replace(exact_beat, image=image), ["lv", "myocardium"]) < 10


def test_septum_is_found_opposite_to_its_typical_direction(exact_beat):
    grid = exact_beat.grid
    rotated_grid = Grid(grid.shape, grid.spacing, grid.get_world_affine() * [-1, -1, 1, 1])
    assert measure_septum_error(replace(exact_beat, grid=rotated_grid), ["lv", "myocardium"]) < 10


def test_uniform_image_gives_no_segments(exact_beat):
    strain = replace(exact_beat, image=np.ones_like(exact_beat.image)).make_tracking(["lv"]).strain
    assert (strain.segments, strain.septum_source) == ({}, None)
