"""`mmreg demo`: a registration of the phantom, and the measures of its cine."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mmreg.cli.common import Device, Dimension


def demo(
    output_directory: Annotated[Path, Option("--out", help="The output directory.")] = Path("demo"),
    dimension: Dimension = 2,
    device: Device = "auto",
) -> None:
    """Register a beating-heart phantom, then segment, track and measure its cine."""
    from mmreg.diagnostics.demo import run_demo

    print(run_demo(output_directory, dimension=dimension, device=device))
