import json

import pytest

from mmreg.cohort.job import Outcome
from mmreg.cohort.summary import check_summary_replaceable, write_summary

OUTCOMES = [
    Outcome("old", measures={"loss": 0.25, "warnings": "=text"}),
    Outcome("new", measures={"loss": 1e-5, "flags": "fit repair", "warnings": ""}),
    Outcome("bad", "cannot read it"),
]


@pytest.fixture
def summary_path(tmp_path):
    for outcome in OUTCOMES[:2]:
        (tmp_path / outcome.case_id).mkdir()
        metadata = {"recipe": "", "sizes": {}, "measures": outcome.measures}
        (tmp_path / outcome.case_id / "batch.json").write_text(json.dumps(metadata))
    write_summary(tmp_path / "summary.csv", OUTCOMES)
    return tmp_path / "summary.csv"


def test_cases_with_different_measures_make_one_table(summary_path):
    assert summary_path.read_text().splitlines() == [
        "id,status,error,loss,flags,warnings",
        "old,ok,,0.25,,'=text",
        "new,ok,,1e-05,fit repair,",
        "bad,failed,cannot read it,,,",
    ]


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("0.25", "0.52"),
        ("fit repair", ""),
        ("new,ok", "new,no"),
        ("new,ok,", "new,ok,checked"),
        ("read it,,", "read it,0.3,"),
        ("\n", ",note\n"),
        ("\nbad", "\na comment\nbad"),
    ],
)
def test_edited_summary_is_refused(summary_path, original, replacement):
    check_summary_replaceable(summary_path)
    summary_path.write_text(summary_path.read_text().replace(original, replacement))
    with pytest.raises(FileExistsError, match=r"was modified.*summary\.csv"):
        check_summary_replaceable(summary_path)


def test_summary_sorted_and_saved_by_a_spreadsheet_is_compared_by_value(summary_path):
    header, *rows = summary_path.read_text().replace(",", ";").replace("1e-05", "1,00E-05").splitlines()
    summary_path.write_text("\r\n".join([header, *sorted(rows)]), encoding="utf-8-sig")
    check_summary_replaceable(summary_path)
    summary_path.write_bytes(summary_path.read_bytes().replace(b"1,00E", b"2,00E"))
    with pytest.raises(FileExistsError):
        check_summary_replaceable(summary_path)


def test_summary_saved_during_a_run_is_kept(summary_path):
    content = summary_path.read_bytes()
    with pytest.raises(FileExistsError):
        write_summary(summary_path, OUTCOMES[:1])
    assert summary_path.read_bytes() == content
