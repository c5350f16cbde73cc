"""3D Slicer's two formats, and the conversions among the formats of points."""

import itertools
import json

import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.io.points import check_points_name, is_points_file, read_points, write_points

GRID = Grid((4, 20, 30), (8, 2, 1), ((1, 0, 0, -10), (0, 2, 0, 20), (0, 0, 8, 30)))
VOXELS = [[1, 2, 2.5]]  # LPS (-7.5, 24, 38)
COLUMNS = "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"


def make_fcsv(system="LPS", position="-7.5,24,38"):
    """Return a file as Slicer 5 writes it, with two unnamed cells, and a point that is not placed."""
    return (
        f"# Markups fiducial file version = 5.6\n# CoordinateSystem = {system}\n{COLUMNS}"
        "1,0,0,0,0,0,0,1,1,1,0,base,,,0,0\n"
        f'2,{position},0,0,0,1,1,1,0,"apex, LV",tip,vtkMRMLScalarVolumeNode1,2,0\n'
    )


def make_json(position=(-7.5, 24, 38), **markup_fields):
    points = [
        {"label": "base", "position": "", "positionStatus": "undefined"},
        {"label": "apex, LV", "description": "tip", "position": position, "locked": True},
    ]
    markup = {"type": "Fiducial", "controlPoints": points, "display": {"color": [1, 0, 0]}}
    return json.dumps({"@schema": "markups-schema-v1.0.3.json#", "markups": [markup | markup_fields]})


SAMPLES = {
    ".csv": 'name,description,x_voxel,y_voxel,z_voxel\n"apex, LV",tip,2.5,2,1\n',
    ".fcsv": make_fcsv("RAS", "7.5,-24,38"),
    ".mrk.json": make_json((7.5, -24, 38), coordinateSystem="RAS"),
}


@pytest.fixture
def read_text(tmp_path):
    """A function that saves text as a file with a suffix, and reads its points."""

    def write_and_read(suffix, text, grid=GRID):
        (tmp_path / f"in{suffix}").write_text(text, encoding="utf-8")
        return read_points(tmp_path / f"in{suffix}", grid)

    return write_and_read


@pytest.mark.parametrize(
    ("system", "position", "moved_position"),
    [
        ("LPS", "-7.5,24,38", "-6.5000,26.0000,46.0000"),
        ("1", "-7.5,24,38", "-6.5000,26.0000,46.0000"),
        ("RAS", "7.5,-24,38", "6.5000,-26.0000,46.0000"),
        ("0", "7.5,-24,38", "6.5000,-26.0000,46.0000"),
    ],
)
def test_fcsv_keeps_its_coordinate_system_and_content(read_text, tmp_path, system, position, moved_position):
    points = read_text(".fcsv", make_fcsv(system, position))
    np.testing.assert_allclose(points.voxels, VOXELS)
    write_points(tmp_path / "out.fcsv", points, points.voxels + 1, GRID)
    assert (tmp_path / "out.fcsv").read_text() == make_fcsv(system, moved_position)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# CoordinateSystem = LPS;;;\r\n# columns = id;x;y;z\r\n;;;\r\n1;-7,5;24;38\r\n",
        "Landmarks\n# coordinatesystem=lps\n# Columns = Z,Y,X\n38,24,-7.5\n",
        "# CoordinateSystem = LPS\n1,-7.5,24,38\n2,,,\n",
    ],
)
def test_fcsv_edited_in_a_spreadsheet_gives_same_points(read_text, text):
    np.testing.assert_allclose(read_text(".fcsv", text).voxels, VOXELS)


@pytest.mark.parametrize(
    ("fields", "scales"),
    [
        ({}, (1, 1, 1)),
        ({"coordinateSystem": "RAS", "coordinateUnits": "mm"}, (-1, -1, 1)),
        ({"coordinateSystem": "LPS", "coordinateUnits": "um"}, (1000, 1000, 1000)),
        ({"coordinateUnits": ["um", "UCUM", "micrometer"]}, (1000, 1000, 1000)),
    ],
)
def test_json_keeps_its_coordinate_system_unit_and_content(read_text, tmp_path, fields, scales):
    points = read_text(".mrk.json", make_json(np.multiply([-7.5, 24, 38], scales).tolist(), **fields))
    np.testing.assert_allclose(points.voxels, VOXELS)
    write_points(tmp_path / "out.mrk.json", points, np.add(VOXELS, 1), GRID)
    expected = make_json(np.multiply([-6.5, 26, 46], scales).tolist(), **fields)
    assert json.loads((tmp_path / "out.mrk.json").read_text()) == json.loads(expected)


def test_json_measurement_of_the_old_points_is_removed(read_text, tmp_path):
    points = read_text(".mrk.json", make_json(type="Line", measurements=[{"name": "length", "value": 5}]))
    write_points(tmp_path / "out.mrk.json", points, points.voxels, GRID)
    (markup,) = json.loads((tmp_path / "out.mrk.json").read_text())["markups"]
    assert markup["measurements"] == [{"name": "length"}]


@pytest.mark.parametrize(("input_suffix", "output_suffix"), list(itertools.permutations(SAMPLES, 2)))
def test_conversion_keeps_positions_labels_and_descriptions(read_text, tmp_path, input_suffix, output_suffix):
    points = read_text(input_suffix, SAMPLES[input_suffix])
    write_points(tmp_path / f"out{output_suffix}", points, points.voxels + 1, GRID)
    actual = read_points(tmp_path / f"out{output_suffix}", GRID)
    np.testing.assert_allclose(actual.voxels, np.add(VOXELS, 1))
    assert [landmark[:2] for landmark in actual.document.list_landmarks()] == [("apex, LV", "tip")]


@pytest.mark.parametrize("suffix", [".fcsv", ".mrk.json"])
def test_2d_image_keeps_the_z_coordinate(read_text, tmp_path, suffix):
    grid = Grid((20, 30), (2, 1), GRID.affine)
    points = read_text(suffix, SAMPLES[suffix], grid)
    write_points(tmp_path / "out.csv", points, points.voxels + 1, grid)
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == '"apex, LV",-6.5000,26.0000,38.0000,tip'


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".fcsv", COLUMNS + "1,-7.5,24,38\n", "states no coordinate system"),
        (".fcsv", make_fcsv("2"), "CoordinateSystem is '2'"),
        (".fcsv", make_fcsv("RAS"), "line 5: .* outside the image; check that it is in RAS"),
        (".fcsv", make_fcsv(position="1,a,3"), "line 5: y is 'a', not a number"),
        (".fcsv", "# CoordinateSystem = LPS\n# columns = id,x,y\n", "must include x, y and z"),
        (".fcsv", "# CoordinateSystem = LPS\n1 -7.5 24 38\n", "line 2 has too few cells"),
        (".mrk.json", make_json()[:-9], "not valid JSON"),
        (".mrk.json", "[]", "no list 'markups'"),
        (".mrk.json", make_json(controlPoints=3), "'controlPoints' is not a list"),
        (".mrk.json", make_json((1, 2)), "not 3 finite numbers"),
        (".mrk.json", make_json((1, 2, float("nan"))), "not 3 finite numbers"),
        (".mrk.json", make_json(coordinateSystem="IJK"), "'IJK', not LPS or RAS"),
        (".mrk.json", make_json(coordinateUnits="px"), "unit of length is 'px'"),
        (".mrk.json", make_json(type="ROI"), "type ROI"),
        (".mrk.json", make_json(coordinateSystem="RAS"), "'apex, LV' .* outside the image"),
    ],
)
def test_malformed_or_ambiguous_markups_are_rejected(read_text, suffix, text, message):
    with pytest.raises(InputError, match=f"in{suffix}: .*{message}"):
        read_text(suffix, text)


@pytest.mark.parametrize("name", ["out.fcsv", "out.mrk.json"])
def test_points_of_a_cine_are_not_written_as_markups(read_text, tmp_path, name):
    with pytest.raises(InputError, match="hold one frame, not 2"):
        write_points(tmp_path / name, read_text(".csv", SAMPLES[".csv"]), np.zeros((2, 1, 3)), GRID)
    assert not (tmp_path / name).exists()


def test_points_are_recognised_by_suffix():
    assert all(map(is_points_file, ["a.csv", "A.FCSV", "a.mrk.json"]))
    assert not is_points_file("a.nii.gz")
    with pytest.raises(InputError, match=r"points of a\.fcsv, but is b\.nii"):
        check_points_name("a.fcsv", "b.nii")
