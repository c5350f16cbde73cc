"""`mmreg evaluate`: the accuracy of registration on labelled patients."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mmreg.cli.common import Device, Dimension, show_progress
from mmreg.cli.options import with_settings
from mmreg.config.settings import Settings


@with_settings(without=("slices",))
def evaluate(
    data: Annotated[Path, Argument(help="A directory of patients in ACDC's layout.")],
    dimension: Dimension = 2,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    device: Device = "auto",
    **options: Any,
) -> None:
    """Score registration against labelled patients."""
    settings = Settings(**options)  # validated before the slow import of torch

    from rich.console import Console

    from mmreg.evaluation import evaluate
    from mmreg.evaluation.tables import make_tables

    with show_progress("Evaluating") as progress:
        evaluation = evaluate(data, dimension=dimension, settings=settings, device=device, progress=progress)
    if as_json:
        print(json.dumps(evaluation.as_dict(), indent=2))
    else:
        Console().print(*make_tables(evaluation))
