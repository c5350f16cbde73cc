"""The options and the progress bar that several commands use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from mmreg.core.errors import InputError

ChannelAxis = Annotated[
    int | None,
    Option(help="With 0, the frames of each image file are its channels, which are fitted together."),
]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N; auto selects a GPU if there is one.")]
Dimension = Annotated[int, Option(min=2, max=3, help="2 for slices, 3 for volumes.")]
FixedLabels = Annotated[
    Path | None, Option(help="Labels of the fixed image. With --moving-labels, they guide the fit.")
]
Incompressible = Annotated[
    Path | None, Option(help="An image on the fixed one. Where it is not 0, the Jacobian determinant is 1.")
]
MovingLabels = Annotated[Path | None, Option(help="Labels of the moving image, which guide the fit.")]
InitialTransform = Annotated[
    Path | None, Option(help="A result directory or an ITK transform file, from which to continue.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output.")]
Series = Annotated[str | None, Option(help="The series of a DICOM directory, as named by cine --list.")]
PixelSize = Annotated[
    str | None,
    Option(
        metavar="MM|Y,X|Z,Y,X", help="The voxel size of images that state none, such as PNG.  [default: 1]"
    ),
]


def parse_spacing(text: str | None) -> list[float] | None:
    """Return the lengths in the value of `--spacing`, in millimetres, or None if the option is absent."""
    if text is None:
        return None
    try:
        return [float(length) for length in text.split(",")]
    except ValueError:
        raise InputError(f"--spacing must look like 1.5 or 1.5,1.25, not {text!r}") from None


def parse_outputs(text: str | None) -> list[str] | None:
    """Return the names in the value of `--outputs`, or None if the option is absent."""
    return None if text is None else text.replace(",", " ").split()


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on standard error if that is a terminal. Yield a setter of the fraction done."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        task_id = progress_bar.add_task(description, total=1)
        yield lambda fraction: progress_bar.update(task_id, completed=fraction)
