"""A sequence whose items are kept in a temporary file once they outgrow a limit on memory."""

import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any, overload

import torch

MAX_MEMORY_BYTES = 2**25  # of one spool


class LazySequence[Item](Sequence[Item]):
    """A sequence that reads an item on each access. Subclasses implement `__len__` and `read_item`."""

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        indices = range(len(self))[index]
        return list(map(self.read_item, indices)) if isinstance(indices, range) else self.read_item(indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def read_item(self, index: int) -> Item:
        """Return the item at a valid, non-negative `index`."""
        raise NotImplementedError


class Spool[Item](LazySequence[Item]):
    """Copies of `items`, with their tensors on the CPU. The file has no name, and is private to the user."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets = []
        for item in items:
            self._offsets.append(self._file.tell())
            _TensorPickler(self._file, pickle.HIGHEST_PROTOCOL).dump(item)

    def __len__(self) -> int:
        return len(self._offsets)

    def read_item(self, index: int) -> Item:
        with self._lock:
            self._file.seek(self._offsets[index])
            return pickle.load(self._file)


class MappedSequence[Item](LazySequence[Item]):
    """The values of `function` at the indices up to `length`."""

    def __init__(self, function: Callable[[int], Item], length: int) -> None:
        self._function = function
        self._length = length

    def __len__(self) -> int:
        return self._length

    def read_item(self, index: int) -> Item:
        return self._function(index)


class _TensorPickler(pickle.Pickler):
    """Stores only the elements of a view, where torch would store the whole batch that it is part of."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.numpy(force=True),)
        return NotImplemented
