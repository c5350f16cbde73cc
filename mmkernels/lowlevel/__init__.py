"""The raw kernels and their adjoints, from which `mmreg` builds an iteration without autograd.

Nothing here validates its tensors, and a wrong shape can make a kernel read or write out of bounds. Tensors
are `(B, C, *grid)` with a grid of D = 2 or 3 axes. Those of one call are on one device, and all float32 or
all float64. They may have any strides, unless they are changed in place.

Autograd differentiates only `resample`, `evaluate_series`, their adjoints, and the functions that are
described as plain torch. `make_replayable` can record every kernel, and none of the plain-torch functions.

A batch may mix geometries. Each item then starts at index 0 of each axis, and is padded with finite values to
the largest grid. `grids` is the `PerItem` of the input's own grids, and each argument that describes a grid
is a `PerItem` too. The linear functions then keep a padding of zeros, and do not support autograd. A `grids`
that is not a `PerItem` has no effect.
"""

from mmkernels.backends.cuda_support import check_gpu_supported, find_supported_gpus
from mmkernels.backends.kernel_products import get_padded_shape
from mmkernels.backends.replay import make_replayable, run_and_record
from mmkernels.lowlevel.deformations import integrate_flow, integrate_flow_adjoint, mark_folds, sample_image
from mmkernels.lowlevel.features import convolve_features, correlate_blocks, find_quantiles, match_blocks
from mmkernels.lowlevel.losses import (
    compute_channel_error_adjoint,
    compute_correlation,
    compute_correlation_adjoint,
    compute_histogram,
    compute_histogram_adjoint,
    compute_information_adjoint,
    compute_moments,
    compute_moments_adjoint,
    compute_warped_moments,
    make_image_texels,
    make_windows,
)
from mmkernels.lowlevel.products import (
    evaluate_series,
    evaluate_series_adjoint,
    resample,
    resample_adjoint,
    solve_div_curl,
    solve_div_curl_adjoint,
)
from mmkernels.lowlevel.updates import (
    add_to_first_channel,
    apply_monitor,
    apply_monitor_adjoint,
    constrain_mu,
    constrain_mu_adjoint,
    multiply_elements,
    step_adam,
)
from mmkernels.ops.convolution import pack_filters
from mmkernels.ops.iteration import count_partial_sums
from mmkernels.ops.layer import limit_velocity
from mmkernels.ops.monitor import (
    compute_mean,
    make_mean_weights,
    validate_monitor_options,
)
from mmkernels.runtime.cuda_graph import lock_device, release_graph_memory, wrap_in_cuda_graph
from mmkernels.runtime.dispatch import skip_dispatcher
from mmkernels.runtime.padding import PerItem

__all__ = [
    "PerItem",
    "add_to_first_channel",
    "apply_monitor",
    "apply_monitor_adjoint",
    "check_gpu_supported",
    "compute_channel_error_adjoint",
    "compute_correlation",
    "compute_correlation_adjoint",
    "compute_histogram",
    "compute_histogram_adjoint",
    "compute_information_adjoint",
    "compute_mean",
    "compute_moments",
    "compute_moments_adjoint",
    "compute_warped_moments",
    "constrain_mu",
    "constrain_mu_adjoint",
    "convolve_features",
    "correlate_blocks",
    "count_partial_sums",
    "evaluate_series",
    "evaluate_series_adjoint",
    "find_quantiles",
    "find_supported_gpus",
    "get_padded_shape",
    "integrate_flow",
    "integrate_flow_adjoint",
    "limit_velocity",
    "lock_device",
    "make_image_texels",
    "make_mean_weights",
    "make_replayable",
    "make_windows",
    "mark_folds",
    "match_blocks",
    "multiply_elements",
    "pack_filters",
    "release_graph_memory",
    "resample",
    "resample_adjoint",
    "run_and_record",
    "sample_image",
    "skip_dispatcher",
    "solve_div_curl",
    "solve_div_curl_adjoint",
    "step_adam",
    "validate_monitor_options",
    "wrap_in_cuda_graph",
]
