import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.io.points import read_points, write_points

GRID = Grid((4, 20, 30), (8, 2, 1), ((1, 0, 0, -10), (0, 2, 0, 20), (0, 0, 8, 30)))
CANONICAL_CSV = "name,x_mm,y_mm,z_mm\napex,-7.5000,24.0000,38.0000\nbase,1.0000,21.0000,34.0000\n"


@pytest.fixture
def read_csv_text(tmp_path):
    """A function that saves text as `in.csv`, and reads its points on `GRID`."""

    def read_text(text, encoding="utf-8"):
        (tmp_path / "in.csv").write_bytes(text.encode(encoding))
        return read_points(tmp_path / "in.csv", GRID)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        "\ufeff" + CANONICAL_CSV,
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace(",", ";").replace(".", ","),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", " , "),
        "\n" + CANONICAL_CSV.replace("\n", "\n\n,,,\n"),
        CANONICAL_CSV.replace("\n", ",\n"),
        CANONICAL_CSV.replace("name,x_mm", "Name,X_MM"),
        CANONICAL_CSV.replace("-", "\N{MINUS SIGN}"),
        "Landmarks; observer 1, first reading\n\n" + CANONICAL_CSV,
        "sep=;\n" + CANONICAL_CSV.replace(",", ";").replace(".", ","),
    ],
)
def test_spreadsheet_dialects_give_same_points(read_csv_text, tmp_path, text):
    points = read_csv_text(text)
    np.testing.assert_allclose(points.voxels, [[1, 2, 2.5], [0.5, 0.5, 11]])
    write_points(tmp_path / "out.csv", points, points.voxels, GRID)
    assert (tmp_path / "out.csv").read_text() == CANONICAL_CSV


@pytest.mark.parametrize("header", ["z_voxel,x_voxel,y_voxel", "Z (px),X (px),Y [pixels]"])
def test_coordinate_columns_are_matched_by_name(read_csv_text, header):
    assert read_csv_text(f"{header}\n1,25,3\n").voxels.tolist() == [[1, 3, 25]]


def test_header_without_rows_gives_no_points(read_csv_text):
    assert read_csv_text("x_mm,y_mm,z_mm\n").voxels.shape == (0, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("x,y,z\n1,2,3\n", "with its unit: x_mm,y_mm,z_mm .* or x_voxel,y_voxel,z_voxel"),
        ("1,2,3\n", "with its unit"),
        ("x_mm,y_mm\n1,22\n", "with its unit"),
        ("x_mm,y_mm,z_voxel\n1,22,1\n", "with its unit"),
        ("x_mm,y_mm,z_mm,x_mm\n1,22,33,2\n", "each coordinate once"),
        ("x_mm,y_mm,z_mm\n\n1,22,nan\n", "line 3: z_mm is 'nan', not a number"),
        ("x_mm,y_mm,z_mm\n1,22\n", "line 2: z_mm is '', not a number"),
        ("x_mm,y_mm,z_mm\n1,5,22,33\n", "line 2 has more cells"),
        ('x_mm,y_mm,z_mm\n1,22,"33\n', "line 2: unexpected end"),
        ("x_mm,y_mm,z_mm\n7.5,-24,38\n", "line 2: .* outside the image.*LPS, not RAS"),
    ],
)
def test_malformed_or_ambiguous_table_is_rejected(read_csv_text, text, message):
    with pytest.raises(InputError, match=f"in.csv: .*{message}"):
        read_csv_text(text)


def test_utf16_is_rejected(read_csv_text):
    with pytest.raises(InputError, match="save it as CSV UTF-8"):
        read_csv_text(CANONICAL_CSV, "utf-16")


def test_write_points_escapes_formulas_but_not_negative_numbers(read_csv_text, tmp_path):
    points = read_csv_text('x_voxel,y_voxel,z_voxel,note,offset\n-1,2,3,"=SUM(A1,B1)",-4\n')
    write_points(tmp_path / "out.csv", points, points.voxels, GRID)
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == '-1.0000,2.0000,3.0000,"\'=SUM(A1,B1)",-4'


def test_points_of_a_cine_are_written_with_a_frame_column(read_csv_text, tmp_path):
    points = read_csv_text("frame,x_voxel,y_voxel,z_voxel\n7,1,2,3\n")
    write_points(tmp_path / "out.csv", points, np.stack([points.voxels, points.voxels + 1]), GRID)
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "frame,source_frame,x_voxel,y_voxel,z_voxel",
        "0,7,1.0000,2.0000,3.0000",
        "1,7,2.0000,3.0000,4.0000",
    ]
