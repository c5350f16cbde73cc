"""Reads the `study` and `long_axis` arguments of `track`: a cine, and candidates for its long-axis views."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral

import numpy as np

from mmreg.cine.study import Study, StudySource, read_study
from mmreg.core.errors import InputError, prefix_errors
from mmreg.core.grid import Grid
from mmreg.core.image import Cine
from mmreg.io.base import DeferredCine
from mmreg.io.foreign import convert_foreign_image
from mmreg.io.manifest import VIEW_KEYWORDS, is_view_path
from mmreg.io.readers import read_cine_or_views, read_cine_with_views
from mmreg.io.sources import Spacing

ViewSource = str | int | os.PathLike | Cine | DeferredCine
LongAxisSource = ViewSource | Sequence[ViewSource]


def list_view_sources(long_axis: LongAxisSource) -> list[ViewSource] | None:
    """Return the views that `long_axis` specifies, or None for "auto"."""
    sources = list(long_axis) if isinstance(long_axis, list | tuple) else [long_axis]
    keywords = [source for source in sources if isinstance(source, str) and source in VIEW_KEYWORDS]
    if not keywords:
        return sources  # type: ignore[return-value]
    if len(sources) > 1:
        raise InputError(f"long_axis={keywords[0]!r} cannot be combined with other values")
    return None if keywords == ["auto"] else []


def read_study_and_views(
    study: StudySource, series: str | int | None, spacing: Spacing, sources: list[ViewSource] | None
) -> tuple[Study, list[DeferredCine]]:
    """Return `read_study`, and the candidates of `read_path_and_views`."""
    if isinstance(study, str | os.PathLike):
        cine, views = read_path_and_views(study, series, sources)
        return read_study(cine, None, spacing), views
    for source in filter(_is_series, sources or []):
        raise InputError(f"long_axis={source!r} requires a DICOM directory, not a study in memory")
    return read_study(study, series, spacing), _read_external_views(sources or [])


def read_path_and_views(
    path: str | os.PathLike, series: str | int | None, sources: list[ViewSource] | None
) -> tuple[Cine, list[DeferredCine]]:
    """Return the cine at `path`, and a candidate for each slice of `sources`.

    If `sources` is None, the candidates are the cines that cross a DICOM study's stack.
    """
    view_series = None if sources is None else [str(source) for source in sources if _is_series(source)]
    cine, views = read_cine_with_views(path, series=series, view_series=view_series)
    return cine, views + _read_external_views(sources or [])


def _read_external_views(sources: list[ViewSource]) -> list[DeferredCine]:
    return [
        view
        for index, source in enumerate(sources)
        if not _is_series(source)
        for view in _read_views(source, f"long_axis[{index}]")
    ]


def _is_series(source: ViewSource) -> bool:
    if isinstance(source, str):
        return not is_view_path(source)
    return isinstance(source, Integral) and not isinstance(source, bool)


def _read_views(source: ViewSource, name: str) -> list[DeferredCine]:
    if isinstance(source, DeferredCine):
        return [source]
    with prefix_errors(name):
        if isinstance(source, str | os.PathLike):
            content = read_cine_or_views(source)
        elif isinstance(source, Cine):
            content = source
        elif (foreign_cine := convert_foreign_image(source)) is not None:
            content = foreign_cine
        else:
            raise InputError(
                "a view must be a path, a series or a cine with a position in the patient, "
                f"not {type(source).__name__}; long_axis='none' uses no view"
            )
        if isinstance(content, list):
            return [replace(view, name=f"{name}, {view.name}") for view in content]
        if len(content.data) < 2:
            raise InputError("a view must be a cine, but it has one frame; time must be the fourth axis")
    return _split_slices(Study(content), name)


def _split_slices(study: Study, name: str) -> list[DeferredCine]:
    slice_count, *plane_shape = study.grid.shape
    views = []
    for index in range(slice_count):
        affine = study.grid.get_world_affine()
        affine[:, 3] += index * affine[:, 2]
        grid = Grid((1, *plane_shape), study.grid.spacing, study.grid.affine and tuple(affine))
        read_slice = partial(replace, study.cine, data=np.asarray(study.frames[:, [index]]), grid=grid)
        views.append(DeferredCine(name + (f", slice {index}" if slice_count > 1 else ""), grid, read_slice))
    return views
