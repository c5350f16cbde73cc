"""The command that trains the U-Net."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mmreg.cli.common import Device, Dimension, show_progress
from mmreg.cli.options import with_options, with_settings
from mmreg.config.settings import GLOBAL_STAGE_FIELDS, METHOD_SPECIFIC_FIELDS
from mmreg.training.config import TrainingConfig, get_training_defaults
from mmreg.training.curve import ValidationRecord

NON_UNET_FIELDS = tuple(name for name, methods in METHOD_SPECIFIC_FIELDS.items() if "unet" not in methods)


@with_settings(without=("method", "slices", "weights", *NON_UNET_FIELDS, *GLOBAL_STAGE_FIELDS), method="unet")
@with_options(TrainingConfig, lambda name, dimension: get_training_defaults(dimension).get(name))
def train(
    data: Annotated[list[Path], Argument(help="Directories in ACDC's layout, or CSV files of images.")],
    out: Annotated[Path, Option(help="The weights file. Its curve and checkpoint are written beside it.")],
    dimension: Dimension = 2,
    device: Device = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Ignore any checkpoint, and replace earlier output.")
    ] = False,
    init_method: Annotated[
        str, Option(help="The URL at which the processes of torchrun initialise their process group.")
    ] = "env://",
    **options: Any,
) -> None:
    """Train a U-Net to register or to segment. The same command resumes an interrupted run."""
    from mmreg.training import run

    printed_records = []  # stays empty under torchrun, except in the process of rank 0

    def print_record(record: ValidationRecord) -> None:
        print(
            f"update {record.update}: training loss {record.training_loss:.5f}, "
            f"validation loss {record.validation_loss:.5f}, {record.seconds:.0f} s",
            flush=True,
        )
        printed_records.append(record)

    with show_progress("Training") as progress:
        curve = run.train(
            data,
            out,
            dimension=dimension,
            device=device,
            overwrite=overwrite,
            init_method=init_method,
            progress=progress,
            report=print_record,
            **options,
        )
    if printed_records:
        best_record = min(curve, key=lambda record: record.validation_loss)
        print(f"{out} holds the weights of update {best_record.update}")
