"""A padded batch of several geometries gives each item the result that it has alone."""

import pytest
import torch
from torch.nn.functional import pad

from mmkernels import lowlevel
from mmkernels.lowlevel import PerItem

INDICES = 1, 0, 2, 1
# The CPU's solves decompose an axis of 57 nodes. Some axes keep their size, in one geometry or in all.
GEOMETRIES = {
    "2d": {
        "grid": ((7, 10), (57, 5), (6, 6)),
        "other": ((4, 5), (9, 5), (6, 6)),
        "lengths": ((1.0, 2.0), (0.7, 0.0), (0.0, 0.0)),
    },
    "3d": {
        "grid": ((4, 5, 7), (3, 9, 6), (5, 4, 4)),
        "other": ((4, 3, 4), (3, 5, 6), (5, 3, 3)),
        "lengths": ((0.0, 1.0, 2.0), (0.0, 0.7, 0.7), (0.0, 1.5, 1.0)),
    },
}
GEOMETRIES["2d"]["spacing"] = (1.0, 2.0), (0.7, 0.7), (3.0, 1.0)
GEOMETRIES["3d"]["spacing"] = (9.0, 1.0, 2.0), (5.0, 0.7, 0.7), (1.0, 1.5, 1.0)
# The input's grid, whether it is a velocity, and the other arguments.
CALLS = {
    "resample": ("grid", False, ["other", "lengths"]),
    "resample_adjoint": ("other", False, ["grid", "lengths"]),
    "evaluate_series": ("other", False, ["grid"]),
    "evaluate_series_adjoint": ("grid", False, ["other"]),
    "solve_div_curl": ("grid", False, ["spacing", "slide"]),
    "solve_div_curl_adjoint": ("grid", True, ["spacing", "slide"]),
}


def pad_items(items, value):
    shape = [max(sizes) for sizes in zip(*(x.shape for x in items), strict=True)]
    paddings = (
        [n for a, b in zip(x.shape[::-1], shape[::-1], strict=True) for n in (0, b - a)] for x in items
    )
    return torch.cat([pad(x, padding, value=value) for x, padding in zip(items, paddings, strict=True)])


@pytest.mark.parametrize("dimension", GEOMETRIES)
@pytest.mark.parametrize("name", CALLS)
def test_linear_function_equals_separate_calls_and_ignores_padding(device, name, dimension):
    function = getattr(lowlevel, name)
    geometry = GEOMETRIES[dimension]
    source, is_velocity, keys = CALLS[name]
    grids = [geometry[source][index] for index in INDICES]
    channel_count = len(grids[0]) if is_velocity else 2 * len(grids[0]) - 2
    generator = torch.Generator().manual_seed(0)
    items = [torch.randn(1, channel_count, *grid, generator=generator).to(device) for grid in grids]
    expected = [
        function(x, *(geometry[key][index] if key in geometry else key for key in keys))
        for x, index in zip(items, INDICES, strict=True)
    ]
    arguments = [PerItem(geometry[key], INDICES) if key in geometry else key for key in keys]
    source_grids = PerItem(geometry[source], INDICES)
    actual = function(pad_items(items, 0), *arguments, grids=source_grids)
    torch.testing.assert_close(actual, pad_items(expected, 0), rtol=1e-4, atol=1e-4)
    is_inside = pad_items([torch.ones_like(x) for x in expected], 0)
    assert torch.equal(function(pad_items(items, 1e6), *arguments, grids=source_grids) * is_inside, actual)


def test_solve_div_curl_rejects_dirichlet_boundary_for_several_geometries():
    grids, spacing = (PerItem(GEOMETRIES["2d"][key], INDICES) for key in ("grid", "spacing"))
    with pytest.raises(ValueError, match='boundary must be "slide"'):
        lowlevel.solve_div_curl(torch.zeros(4, 2, 57, 10), spacing, "dirichlet", grids=grids)
