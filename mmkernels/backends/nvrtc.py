"""The source of one CUDA kernel, as NVRTC takes it."""

import ctypes
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import resources

from mmkernels.backends.kernel_arguments import Extent, get_field_layout

BLOCK_SIZE = 128  # threads
PROGRAM_BLOCK_SIZE = 384  # threads, which leaves each 168 registers
STEP_BYTES = 256  # of one step of a program
# The flow divides at every stage. This division is within 2 ulp, and has no branch.
OPTIONS = ("--std=c++17", "--prec-div=false")


def make_source(entry: str, structs: Mapping[str, type[Extent]]) -> str:
    """Return the source of one entry point, which is a call of a macro of `cuda/launch.cu`.

    It compiles only if the arguments of each symbol in `structs` are laid out as its struct.
    """
    lines = ["#define MM_IS_PROGRAM"] if entry.startswith("MM_PROGRAM_ENTRY") else []
    lines += read_library_source(), entry
    for symbol, struct in structs.items():
        lines += _make_layout_assertions(f"kernels::{symbol}::Arguments", struct)
    return "\n".join(lines)


def make_program_entry(symbols: Sequence[str]) -> str:
    """Return the entry point of programs that consist of these kernels."""
    return f"MM_PROGRAM_ENTRY({', '.join(f'kernels::{symbol}' for symbol in symbols)})"


@cache
def read_library_source() -> str:
    """Return `cuda/launch.cu` with its headers inlined, because CuPy's cache key omits included files."""
    source_directory = resources.files("mmkernels.csrc")
    included_paths = set()

    def expand_includes(path: str) -> str:
        if path in included_paths:
            return ""
        included_paths.add(path)
        text = source_directory.joinpath(path).read_text(encoding="utf-8").replace("#pragma once", "")
        return re.sub(r'^#include "(.+)"', lambda match: expand_includes(match[1]), text, flags=re.MULTILINE)

    # CuPy writes sources in the locale's encoding. Only comments hold characters other than ASCII.
    source = expand_includes("cuda/launch.cu").encode("ascii", "replace").decode()
    constants = {"BLOCK_SIZE": BLOCK_SIZE, "PROGRAM_BLOCK_SIZE": PROGRAM_BLOCK_SIZE, "STEP_BYTES": STEP_BYTES}
    return "".join(f"#define MM_{name} {value}\n" for name, value in constants.items()) + source


def _make_layout_assertions(type_name: str, struct: type[Extent]) -> Iterator[str]:
    yield f'static_assert(sizeof({type_name}) == {ctypes.sizeof(struct)}, "the size of {struct.__name__}");'
    for prefix, declaring_struct in ("extent.", Extent), ("", struct):
        for field, (offset, size) in get_field_layout(declaring_struct).items():
            member = f"(({type_name}*)0)->{prefix}{field}"
            # NVRTC has no offsetof. __INTADDR__ is the constant expression behind it.
            condition = f"__INTADDR__(&{member}) == {offset} && sizeof({member}) == {size}"
            yield f'static_assert({condition}, "the offset or size of {struct.__name__}.{field}");'
