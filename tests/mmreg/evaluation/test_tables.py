import io

from rich.console import Console

from mmreg.evaluation import evaluate
from mmreg.evaluation.tables import make_tables


def test_make_tables_fit_80_columns_and_show_names_verbatim(patients_directory, fast_options):
    evaluation = evaluate(patients_directory, **fast_options)
    console = Console(file=io.StringIO(), width=80)
    console.print(*make_tables(evaluation))
    text = console.file.getvalue()
    assert "[bold]p2" in text
    assert "…" not in text
    assert f"{evaluation.as_dict()['total']['after']['inverse']['dice']:.3f}" in text
