"""Differentiable moving-mesh operators for PyTorch, on fused kernels.

Tensors are `(B, C, *grid)` with a grid of D = 2 or 3 axes, each of at least 3 nodes. Channel k of a vector
field is its component along grid axis k, in voxels. An operator computes in float64 if any argument is
float64, and otherwise in float32. It raises `TypeError` for an argument that is not a real tensor.
"""

from typing import TYPE_CHECKING, Any

from mmkernels import reference
from mmkernels.ops.fields import compose, count_folds, curl, divergence, jacobian_determinant, to_grid
from mmkernels.ops.filters import blur, lncc
from mmkernels.ops.flow import flow
from mmkernels.ops.layer import MovingMesh
from mmkernels.ops.monitor import monitor
from mmkernels.ops.moving_mesh import moving_mesh
from mmkernels.ops.solve import solve_div_curl, solve_poisson
from mmkernels.ops.warp import warp

if TYPE_CHECKING:
    from mmkernels.ops.flow import Flow
    from mmkernels.ops.solve import SolveDivCurl, SolvePoisson

__all__ = [
    "Flow",
    "MovingMesh",
    "SolveDivCurl",
    "SolvePoisson",
    "blur",
    "compose",
    "count_folds",
    "curl",
    "divergence",
    "flow",
    "jacobian_determinant",
    "lncc",
    "monitor",
    "moving_mesh",
    "reference",
    "solve_div_curl",
    "solve_poisson",
    "to_grid",
    "warp",
]


def __getattr__(name: str) -> Any:
    """Load `compile_support` with an autograd function, so that its own `apply` compiles correctly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mmkernels.ops.flow import Flow
    from mmkernels.ops.solve import SolveDivCurl, SolvePoisson
    from mmkernels.runtime import compile_support  # noqa: F401

    return {"Flow": Flow, "SolveDivCurl": SolveDivCurl, "SolvePoisson": SolvePoisson}[name]
