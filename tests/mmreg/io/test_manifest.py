import os

import pytest

from mmreg.core.errors import InputError
from mmreg.io.manifest import CINE, PAIR, SERIES, Case, list_case_views, read_manifest

PLAIN_CSV = "id,fixed,moving,mask,bmi\n007,a/ed.nii,/scans/es.nii,,22.5\nZoë 2,b.nii,c.nii,m.nii,31\n"


@pytest.fixture
def parse_manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("manifests")

    def write_and_read(text):
        (tmp_path / "manifests" / "cases.csv").write_bytes(text.encode())
        return read_manifest("manifests/cases.csv")

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV,
        PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace(",", ";").replace("22.5", "22,5"),
        "\n" + PLAIN_CSV.replace("\n", "\n\n,,,\n"),
        PLAIN_CSV.replace("id,fixed", "ID, Fixed "),
        "Study, of 2024; all cases\n" + PLAIN_CSV,
        'The "cohort,,,,\n,,,,\n' + PLAIN_CSV,
        "Exported by,Jane,on,,2026\n" + PLAIN_CSV,
        "Cohort,2026/01/05,rest,and,stress\n" + PLAIN_CSV,
        "sep=;\r\n" + PLAIN_CSV.replace(",", ";"),
        "sep=|\nCohort\n" + PLAIN_CSV.replace(",", "|"),
    ],
)
def test_spreadsheet_variants_give_equal_cases_with_absolute_paths(parse_manifest, tmp_path, text):
    base_directory = tmp_path / "manifests"
    assert parse_manifest(text).cases == [
        Case("007", {"fixed": f"{base_directory}/a/ed.nii", "moving": "/scans/es.nii"}),
        Case(
            "Zoë 2",
            {
                "fixed": f"{base_directory}/b.nii",
                "moving": f"{base_directory}/c.nii",
                "mask": f"{base_directory}/m.nii",
            },
        ),
    ]


def test_series_column_holds_paths_unless_study_is_present(parse_manifest, tmp_path):
    manifest = parse_manifest("id,series,reference_frame,dicom_series\na,12,3.0,14.0\n")
    assert manifest.case_type is SERIES
    options = {"reference_frame": 3, "dicom_series": "14"}
    assert manifest.cases == [Case("a", {"series": f"{tmp_path}/manifests/12"}, options)]
    assert parse_manifest("id,study,series\na,scans,12\n").cases[0].options == {"series": "12"}
    with pytest.raises(InputError) as error_info:
        parse_manifest("id,series,frame,reference_frame\na,t1.nii,1,last\n")
    header_error, row_error = error_info.value.__notes__
    assert "a series takes no column frame" in header_error
    assert "reference_frame is 'last', not a frame index" in row_error


def test_study_column_selects_cines_unless_fixed_is_present(parse_manifest):
    assert parse_manifest("id,study\na,scans\n").case_type is CINE
    assert parse_manifest("id,study,fixed,moving\na,UKB,f.nii,m.nii\n").case_type is PAIR


@pytest.mark.parametrize(
    ("text", "causes"),
    [
        (
            "id,fixed\na,f\nA,f\n,f\nb,f,x\n",
            ["moving is missing", "line 5 has more", "of line 2", "id is empty"],
        ),
        ("name,study,mask\na,s,m\n", ["id is missing", "takes no column mask"]),
        ("id,fixed,moving,fixed\na,f,m,g\n", ["fixed appears more than once"]),
        ("id,fixed,moving,label,mask_file\na,f,m,l,k\n", ["looks like labels", "looks like mask"]),
        ("id,study\n\u00e9,s\ne\u0301,s\n", ["also that of line 2"]),
        ("id,study,frame\na,s,ED\nb,s,1.5\nc,s,2\n", ["frame is 'ED'", "frame is '1.5'"]),
        ("id,study,frames,serie\na,s,1,2\n", ["'frames' looks like frame", "'serie' looks like series"]),
        ("id,study,Frame No.,series_number\na,s,1,2\n", ["looks like frame", "looks like series"]),
        ("id,fixed,moving,maks\na,f,m,k\n", ["'maks' looks like mask"]),
        ("id,study\n", ["no row"]),
    ],
)
def test_each_validation_error_has_a_note(parse_manifest, text, causes):
    with pytest.raises(InputError, match=f"cases.csv has {len(causes)} error") as error_info:
        parse_manifest(text)
    for note, cause in zip(error_info.value.__notes__, causes, strict=True):
        assert cause in note


@pytest.mark.parametrize(
    "case_id", ["..", "../x", "/tmp/x", "a\\b", ".hidden", "Summary.csv", "a\x1b[0m", "é" * 128]
)
def test_id_must_be_a_safe_directory_name(parse_manifest, case_id):
    with pytest.raises(InputError, match="1 error") as error_info:
        parse_manifest(f"id,study\n{case_id},s\n")
    assert error_info.value.__notes__[0].startswith("line 2: the id")


def test_unrelated_columns_are_ignored(parse_manifest):
    manifest = parse_manifest("id,study,name,frame_rate,series_description,serial\na,s,n,30,cine,7\n")
    assert manifest.cases[0].options == {}


def test_table_without_known_columns_is_one_error(parse_manifest):
    with pytest.raises(InputError, match=r"header must name the columns .* not 'case,path'"):
        parse_manifest("case,path\na,scans\n")


@pytest.mark.parametrize(
    "text",
    [
        "a,scans/a\nid,study\nk,scans/k\n",
        "a,alpha\nid,study\nk,kappa\n",
        "1,a.nii,3\nid,study,frame\nk,k.nii,\n",
    ],
)
def test_row_above_the_header_is_not_skipped_as_a_title(parse_manifest, text):
    with pytest.raises(InputError, match="line 1 looks like data, but is above the header"):
        parse_manifest(text)


def test_series_number_that_pandas_wrote_as_a_float_is_an_integer(parse_manifest):
    cases = parse_manifest("id,study,series\na,a,300.0\nb,b,\nc,c,5.10\n").cases
    assert [case.options for case in cases] == [{"series": "300"}, {}, {"series": "5.10"}]


def test_labels_column_of_a_cine_takes_none(parse_manifest):
    (case,) = parse_manifest("id,study,labels\na,a,none\n").cases
    assert (list(case.files), case.options) == (["study"], {"labels": "none"})


def test_long_axis_column_separates_series_from_files(tmp_path):
    (tmp_path / "cases.csv").write_text(
        "id,study,long_axis\na,s,14; 2ch.nii;16.2\nb,s,4ch.nii\nc,s,none\nd,s,\n"
    )
    cases = read_manifest(tmp_path / "cases.csv").cases
    assert [list_case_views(case, case.options.get("long_axis")) for case in cases] == [
        ["14", "16.2", str(tmp_path / "2ch.nii")],
        [str(tmp_path / "4ch.nii")],
        ["none"],
        ["auto"],
    ]
    assert str(tmp_path / "2ch.nii") in cases[0].files.values()  # so that a change of the file is detected
