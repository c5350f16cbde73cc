"""Each fused operator in plain PyTorch: the oracle of the tests and the baseline of the benchmarks.

A function here has the signature of its namesake in `mmkernels` or `mmkernels.lowlevel`, and shares no kernel
with it. It runs on any device and can be differentiated by autograd. It does not check shapes, and
`grid_sample` hides NaN coordinates.
"""

from mmkernels.reference.deformations import MovingMesh, count_folds, flow, moving_mesh, warp
from mmkernels.reference.filters import blur, convolve_features, lncc
from mmkernels.reference.iteration import (
    add_to_first_channel,
    apply_monitor,
    apply_monitor_adjoint,
    constrain_mu,
    constrain_mu_adjoint,
    multiply_elements,
    step_adam,
)
from mmkernels.reference.losses import (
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
from mmkernels.reference.solves import solve_div_curl, solve_poisson
from mmkernels.reference.statistics import correlate_blocks, find_quantiles, match_blocks

__all__ = [
    "MovingMesh",
    "add_to_first_channel",
    "apply_monitor",
    "apply_monitor_adjoint",
    "blur",
    "compute_channel_error_adjoint",
    "compute_correlation",
    "compute_correlation_adjoint",
    "compute_histogram",
    "compute_histogram_adjoint",
    "compute_information_adjoint",
    "compute_moments",
    "compute_moments_adjoint",
    "compute_warped_moments",
    "constrain_mu",
    "constrain_mu_adjoint",
    "convolve_features",
    "correlate_blocks",
    "count_folds",
    "find_quantiles",
    "flow",
    "lncc",
    "make_image_texels",
    "make_windows",
    "match_blocks",
    "moving_mesh",
    "multiply_elements",
    "solve_div_curl",
    "solve_poisson",
    "step_adam",
    "warp",
]
