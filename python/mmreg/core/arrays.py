"""Lets one formula run in NumPy on the CPU, and in torch on any other device.

NumPy dispatches an operation several times as fast as torch, and vectorises sorts and boolean operations. A
formula uses operators and the functions that both modules have. `view_as_tensor` converts its result back.
"""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

type Array = Any  # a NumPy array, or a tensor that is not on the CPU


def view_as_array(tensor: Tensor) -> Array:
    """Return a NumPy view of `tensor` if it is on the CPU, and otherwise `tensor`."""
    return tensor.numpy() if tensor.is_cpu else tensor


def view_as_tensor(array: Array) -> Tensor:
    """Invert `view_as_array`. `torch.as_tensor` would move the result to torch's default device."""
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def get_namespace(array: Array) -> ModuleType:
    """Return the module whose functions take `array`: `numpy` or `torch`."""
    return torch if isinstance(array, Tensor) else np


def may_be_true(condition: Array) -> bool:
    """Return whether any element is true, or True on a GPU, where the answer would need a synchronisation."""
    return isinstance(condition, Tensor) or bool(condition.any())


def sort_rows(array: Array) -> Array:
    """Return `array` sorted along its last axis, with any NaN last."""
    return array.sort().values if isinstance(array, Tensor) else np.sort(array)


def invert_matrices(matrices: Array) -> Array:
    """Return the inverses of regular `matrices`, without a synchronisation on a GPU."""
    return torch.linalg.inv_ex(matrices).inverse if isinstance(matrices, Tensor) else np.linalg.inv(matrices)
