"""A typical call of each fused operator and its error against the reference, for checks and benchmarks."""

from mmkernels.testing.cases import (
    CASES,
    ITERATION_KERNELS,
    LOSS_KERNELS,
    OPTIONAL_KERNELS,
    STATISTICS_KERNELS,
    Options,
    Size,
    format_size,
    make_arguments,
)
from mmkernels.testing.comparison import TOLERANCE, RelativeErrors, make_call, measure_errors

__all__ = [
    "CASES",
    "ITERATION_KERNELS",
    "LOSS_KERNELS",
    "OPTIONAL_KERNELS",
    "STATISTICS_KERNELS",
    "TOLERANCE",
    "Options",
    "RelativeErrors",
    "Size",
    "format_size",
    "make_arguments",
    "make_call",
    "measure_errors",
]
