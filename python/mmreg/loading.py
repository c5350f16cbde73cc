"""Opens a result directory of any type."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from mmreg.core.errors import InputError
from mmreg.io.layouts import CINE_LAYOUT, PAIR_LAYOUT, SERIES_LAYOUT, TEMPLATE_LAYOUT, Layout

if TYPE_CHECKING:
    from mmreg.cine.result import Tracking
    from mmreg.registration.result import Result
    from mmreg.series.corrected_series import MotionCorrection
    from mmreg.series.template import Template


def locate_result(path: str | os.PathLike) -> tuple[Path, Layout]:
    """Return the directory and the type of the pair or cine at `path`, a directory or its record.

    A directory with both types, or with neither, counts as that of a pair.

    Raises:
        InputError: `path` holds a series or a template.
    """
    path = Path(path)
    if _locate_group(path):
        raise InputError(
            f"{path} holds a result for each frame or image; save one as a pair's directory with "
            "mmreg.load(DIR).results[INDEX].save(OUT)"
        )
    for layout in PAIR_LAYOUT, CINE_LAYOUT:
        if path.name == layout.record_name and path.is_file():
            return path.parent, layout
    has_pair, has_cine = (_has_record(path, layout) for layout in (PAIR_LAYOUT, CINE_LAYOUT))
    if has_pair and has_cine:
        warnings.warn(
            f"{path} holds both a pair and a cine, and the pair is used; select one by the path of its "
            f"record, {path / PAIR_LAYOUT.record_name} or {path / CINE_LAYOUT.record_name}",
            stacklevel=3,
        )
    is_cine = not has_pair and (path / CINE_LAYOUT.record_name).is_file()
    return path, CINE_LAYOUT if is_cine else PAIR_LAYOUT


def _has_record(directory: Path, layout: Layout) -> bool:
    """Return whether mmreg wrote the record of `layout`. A user's file may have the same name."""
    from mmreg.io.result_store import read_record

    try:
        read_record(directory, layout)
    except (FileNotFoundError, InputError):
        return False
    return True


def load(folder: str | os.PathLike) -> "Result | Tracking | MotionCorrection | Template":
    """Read a directory that a command wrote, or the `save` method of a result.

    Args:
        folder: The directory, or its record, such as result.json, which selects one of several results in it.

    Returns:
        For a pair, a `Result` on the CPU. Its fields equal the saved ones to float32 rounding, and its `pair`
            is None. Otherwise a `Tracking`, a `MotionCorrection` or a `Template`, which reads each stored
            output on first use.

    Raises:
        FileNotFoundError: `folder` has no record.
        InputError: The record or a field is malformed, or a pair was saved without its fields.
    """
    match _locate_group(Path(folder)):
        case directory, layout if layout is SERIES_LAYOUT:
            from mmreg.series.corrected_series import StoredCorrection

            return StoredCorrection(directory)
        case directory, _:
            from mmreg.series.template import load_template

            return load_template(directory)
    return load_directory(*locate_result(folder))


def _locate_group(path: Path) -> tuple[Path, Layout] | None:
    """Return the directory and the type of a series or a template at `path`.

    A pair or a cine in the same directory takes precedence.
    """
    for layout in SERIES_LAYOUT, TEMPLATE_LAYOUT:
        if path.name == layout.record_name and path.is_file():
            return path.parent, layout
    for layout in SERIES_LAYOUT, TEMPLATE_LAYOUT:
        if (path / layout.record_name).is_file() and not any(
            _has_record(path, x) for x in (PAIR_LAYOUT, CINE_LAYOUT)
        ):
            return path, layout
    return None


def load_directory(directory: Path, layout: Layout) -> "Result | Tracking":
    """Read the result of type `layout`, as `load` describes."""
    if layout is CINE_LAYOUT:
        from mmreg.cine.loading import load_tracking  # a pair does not need SciPy, which is slow to import

        return load_tracking(directory)
    from mmreg.registration.result import load_result

    return load_result(directory)
