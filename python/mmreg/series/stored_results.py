"""Writes and reads the results of a group: the files of a pair's fields, with an index in each name."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mmreg.core.errors import InputError, prefix_read_errors
from mmreg.io import result_store
from mmreg.io.layouts import AFFINE_FILE, Layout, add_index
from mmreg.registration.result import Result
from mmreg.registration.result_directory import parse_record
from mmreg.registration.stored_transform import parse_affine, read_transform, write_transform
from mmreg.series.spool import LazySequence


def write_fields(staged: result_store.StagedDirectory, results: Iterable[Result]) -> None:
    """Write the transform of each result."""
    for index, result in enumerate(results):
        write_transform(staged, result.transform, result.fixed_grid, index)


class StoredResults(LazySequence[Result]):
    """The results in a directory, each read when it is accessed.

    Attributes:
        record: The directory's record.
    """

    def __init__(self, directory: Path, layout: Layout) -> None:
        self._directory = directory.absolute()
        self._layout = layout
        self.record = result_store.read_record(directory, layout)
        with self.convert_record_errors():
            self._paths = {
                name.removesuffix(".gz"): name for name in layout.file_names if name in self.record["files"]
            }
            self._attributes = list(map(parse_record, self.record["results"]))

    def __len__(self) -> int:
        return len(self._attributes)

    @contextmanager
    def convert_record_errors(self) -> Iterator[None]:
        """Raise the errors of a block that parses `record` as `InputError`."""
        with prefix_read_errors(self._directory / self._layout.record_name):
            try:
                yield
            except (KeyError, TypeError, IndexError) as error:
                raise InputError(f"it is not a record that mmreg wrote ({error!r})") from error

    def list_outputs(self) -> set[str]:
        """Return the names of the outputs that were stored."""
        return {output for output, names in self._layout.outputs.items() if names[0] in self._paths}

    def get_path(self, name: str) -> Path:
        """Return the path of the layout's file `name`.

        Raises:
            InputError: It was not stored, or another result has replaced this one.
        """
        if name not in self._paths:
            raise InputError(f"{self._directory} was saved without {name}")
        if result_store.read_record(self._directory, self._layout) != self.record:
            raise InputError(f"{self._directory} was overwritten after it was loaded; load it again")
        return self._directory / self._paths[name]

    def read_item(self, index: int) -> Result:
        from mmreg.io import nifti

        attributes: dict[str, Any] = self._attributes[index]
        grid = attributes["fixed_grid"]

        def read_field(name: str) -> np.ndarray:
            path = self.get_path(add_index(f"{name}.nii", index))
            with prefix_read_errors(path):
                return nifti.read_field(path, grid)

        affine = None
        if add_index(AFFINE_FILE, index) in self._paths:
            with self.convert_record_errors():
                affine = parse_affine(self.record["results"][index], grid)
        transform = read_transform(read_field, affine, grid, attributes["settings"].slices)
        return Result(transform=transform, **attributes)
