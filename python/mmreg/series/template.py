"""`Template`, the result of `build_template`, and its directory."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np

from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.io import result_store
from mmreg.io.layouts import TEMPLATE_LAYOUT, add_index
from mmreg.io.readers import read_image
from mmreg.registration.result import Result
from mmreg.series.stored_results import StoredResults, write_fields


class Template:
    """The result of `build_template`, or of `load` on its directory.

    A loaded result reads each file on first use, and raises an `InputError` if it was not stored.

    Attributes:
        results: A `Result` for each image, which is its moving image, with the template as the fixed one.
            Each access reads a result again from a file, unless the group is small.
        grid: The grid of the template.
    """

    def __init__(
        self, grid: Grid, results: Sequence[Result], read_template: Callable[[], np.ndarray]
    ) -> None:
        self.grid = grid
        self.results = results
        self._read_template = read_template

    def __repr__(self) -> str:
        return f"Template(image_count={len(self.results)}, shape={self.grid.shape})"

    @cached_property
    def template(self) -> np.ndarray:
        """The mean image in the group's mean shape, `grid.shape` in float32."""
        return self._read_template().reshape(self.grid.shape)

    @property
    def image(self) -> Image:
        """`template` with its geometry, as `register` takes it."""
        return Image(self.template, self.grid)

    def save(
        self,
        path: str | os.PathLike,
        *,
        outputs: Iterable[str] | None = None,
        compress: bool = True,
        overwrite: bool = False,
    ) -> None:
        """Write the result to a directory, atomically. `template.json` is always written.

        Args:
            path: The output directory. It is created if it does not exist.
            outputs: Any of "template", "fields" and "warped". The default is all, or all that were stored.
            compress: Whether to write `.nii.gz` instead of `.nii`.
            overwrite: Whether to replace an earlier result in `path`.

        Raises:
            InputError: `outputs` has an unknown name, or one that was not stored.
            FileExistsError: `path` contains a file of a result, and `overwrite` is false.
            OSError: `path` cannot be written.
        """
        stored = self.results if isinstance(self.results, StoredResults) else None
        selected_outputs = TEMPLATE_LAYOUT.select_outputs(outputs)
        if outputs is None and stored is not None:
            selected_outputs = stored.list_outputs()
        with result_store.write_result_directory(
            path, TEMPLATE_LAYOUT, overwrite=overwrite, compress=compress
        ) as staged:
            if "template" in selected_outputs:
                staged.add_image("template", self.image)
            if "fields" in selected_outputs:
                write_fields(staged, self.results)
            if "warped" in selected_outputs:
                for index in range(len(self.results)):
                    staged.add_image(add_index("warped", index), Image(self._get_warped(index), self.grid))
            records = [x.summary() for x in self.results] if stored is None else stored.record["results"]
            staged.add_record({"grid": asdict(self.grid), "results": records})

    def _get_warped(self, index: int) -> np.ndarray:
        if isinstance(self.results, StoredResults):
            return read_image(self.results.get_path(add_index("warped.nii", index))).data.reshape(
                self.grid.shape
            )
        result = self.results[index]
        assert result.pair is not None
        return result.warp(result.pair.moving).numpy()


def load_template(directory: Path) -> Template:
    """Read the directory of a template, as `load` describes."""
    results = StoredResults(directory, TEMPLATE_LAYOUT)
    with results.convert_record_errors():
        grid = Grid(**results.record["grid"])
    return Template(grid, results, lambda: read_image(results.get_path("template.nii")).data)
