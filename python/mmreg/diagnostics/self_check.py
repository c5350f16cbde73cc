"""The self-check: every fused operator against its float64 reference, then timings and a phantom batch."""

import logging
import math
import statistics
from functools import partial

import numpy as np
import torch

import mmkernels
from mmkernels import reference
from mmkernels.testing import (
    CASES,
    TOLERANCE,
    Options,
    RelativeErrors,
    Size,
    format_size,
    make_arguments,
    make_call,
    measure_errors,
)
from mmreg.core.device import choose_device
from mmreg.core.labels import MYOCARDIUM
from mmreg.core.text_table import format_table
from mmreg.diagnostics.timing import describe_environment, measure_seconds
from mmreg.metrics import endpoint_error
from mmreg.phantom import Phantom
from mmreg.registration.api import register_batch

# Every size is (batch, *grid). The dictionaries are by device type.
CHECKED_SIZES = [(2, 67, 72), (2, 10, 52, 37)]  # not multiples of a tile size or of the SIMD width
TIMED_OPERATORS = ["solve_poisson", "solve_div_curl", "moving_mesh", "warp", "lncc"]
TIMED_SIZES = {
    "cpu": [(1, 128, 128), (1, 10, 48, 48)],
    "cuda": [(1, 128, 128), (64, 128, 128), (8, 12, 128, 128)],
}
TIMING_ROUND_COUNTS = {"cpu": 3, "cuda": 15}
PHANTOM_BATCH_SIZES = {"cpu": (4, 128, 128), "cuda": (256, 128, 128)}
MAX_RELATIVE_MOTION_ERROR = 0.5  # mean endpoint error over mean true displacement, in the myocardium

logger = logging.getLogger(__name__)


def run_self_check(device: str | torch.device = "auto") -> bool:
    """Check the operators and a registration on one device, and print the report to standard output.

    Args:
        device: As for `register`, except that "auto" does not fall back to the CPU from an unsupported GPU.

    Returns:
        Whether every check passed.

    Raises:
        InputError: `device` is invalid or unsupported.
        ImportError: A package that the GPU kernels need is missing.
    """
    device = choose_device(device, cpu_fallback=False)
    print(*describe_environment(), sep="\n")
    print(f"Checking {device}, with {torch.get_num_threads()} CPU thread(s)\n")
    passed = check_operators(device)
    if passed:  # incorrect kernels are not timed
        _print_timings(device)
        passed = _check_phantom_registration(device)
    print("\nAll checks passed." if passed else "\nFAILED. Please paste all of this into a bug report.")
    return passed


def check_operators(device: torch.device) -> bool:
    """Print the relative errors of each of `CASES`, and return whether all are within tolerance."""
    rows = [["error of", "size", "float32", "gradient", "float64", "gradient", ""]]
    all_passed = True
    for operator, options in CASES:
        for size in CHECKED_SIZES:
            errors_by_dtype = _measure_case_errors(operator, options, size, device)
            passed = all(errors.is_acceptable(dtype) for dtype, errors in errors_by_dtype.items())
            cells = [
                f"{error:.0e}" if error else "0" for errors in errors_by_dtype.values() for error in errors
            ]
            rows.append(
                [_format_case(operator, options), format_size(size), *cells, "ok" if passed else "FAILED"]
            )
            all_passed &= passed
    print(*format_table(rows, "<<>>>><"), sep="\n")
    return all_passed


def _measure_case_errors(
    operator: str, options: Options, size: Size, device: torch.device
) -> dict[torch.dtype, RelativeErrors]:
    """Return the errors in each precision. If the operator raises, print the exception and return NaN."""
    description = f"{_format_case(operator, options)}, {format_size(size)}"
    logger.debug("checking %s", description)
    try:
        return {dtype: measure_errors(operator, options, size, dtype, device) for dtype in TOLERANCE}
    except ImportError:  # a missing package is the user's error, not a failed check
        raise
    except Exception as error:  # from a compiler, the driver or a kernel's self-test
        logger.debug("%s raised an exception", description, exc_info=True)
        print(f"{description}: {type(error).__name__}: {error}")
        return dict.fromkeys(TOLERANCE, RelativeErrors(math.nan, math.nan))


def _format_case(operator: str, options: Options) -> str:
    """Return a label such as "flow, euler, inverse"."""
    parts = [operator]
    for name, value in options.items():
        if isinstance(value, str):
            parts.append(value)
        else:
            parts.append(name if value is True else f"{name}={value}")
    return ", ".join(parts)


def _print_timings(device: torch.device) -> None:
    rows = [["forward and backward", "size", "fused, ms", "reference, ms", "ratio"]]
    for operator in TIMED_OPERATORS:
        for size in TIMED_SIZES[device.type]:
            fused_ms, reference_ms = _time_operator(operator, size, device)
            speedup = reference_ms / fused_ms
            rows.append(
                [operator, format_size(size), f"{fused_ms:.3f}", f"{reference_ms:.3f}", f"{speedup:.1f}×"]
            )
    print("", *format_table(rows, "<<>>>"), "", sep="\n")


def _time_operator(operator: str, size: Size, device: torch.device) -> tuple[float, float]:
    """Return the median milliseconds of the fused operator and of its reference, timed alternately."""
    tensors, options = make_arguments(operator, size, device)
    call_fused = make_call(getattr(mmkernels, operator), tensors, options, backward=True)
    call_reference = make_call(getattr(reference, operator), tensors, options, backward=True)
    call_fused()  # warm-up
    call_reference()
    fused_seconds = []
    reference_seconds = []
    for _ in range(TIMING_ROUND_COUNTS[device.type]):
        fused_seconds.append(measure_seconds(call_fused, device))
        reference_seconds.append(measure_seconds(call_reference, device))
    return 1e3 * statistics.median(fused_seconds), 1e3 * statistics.median(reference_seconds)


def _check_phantom_registration(device: torch.device) -> bool:
    """Register a batch of identical phantom pairs, and return whether each is accurate and fold-free."""
    size = PHANTOM_BATCH_SIZES[device.type]
    pair_count, *shape = size
    phantom = Phantom(shape, noise=0.02)
    fixed = np.stack([phantom.image(0)] * pair_count)
    moving = np.stack([phantom.image(phantom.es_frame)] * pair_count)
    register_pairs = partial(register_batch, fixed, moving, phantom.spacing, device=device)
    forward = torch.stack([result.forward for result in register_pairs()]).cpu()
    seconds = measure_seconds(register_pairs, device)  # the first call was the warm-up

    true_displacement = phantom.displacement(0, phantom.es_frame)
    myocardium = phantom.labels(0) == MYOCARDIUM

    def compute_mean_error(displacement: np.ndarray) -> float:
        return float(endpoint_error(displacement, true_displacement, phantom.spacing)[myocardium].mean())

    motion_mm = compute_mean_error(np.zeros_like(true_displacement))
    error_mm = np.max([compute_mean_error(field) for field in forward.numpy()])  # unlike max, propagates NaN
    fold_count = int(reference.count_folds(forward).sum())
    throughput = pair_count / seconds
    print(f"Phantoms, {format_size(size)}: {throughput:.1f} pairs a second, {fold_count} folded cells,")
    print(f"an error of {error_mm:.2f} mm in a motion of {motion_mm:.2f} mm")
    return bool(error_mm <= MAX_RELATIVE_MOTION_ERROR * motion_mm) and fold_count == 0
