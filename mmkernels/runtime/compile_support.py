"""Importing this module makes `torch.compile` put each `Operator` into its graph without tracing it.

When it traces one, it drops the derivative wherever it sees no tensor that requires a gradient, and inside
`vmap`, `grad` or `jvp` that gives silent zeros. This module is imported lazily because it loads the compiler,
which is slow.
"""

import torch

from mmkernels.runtime.operator import OPERATORS

for operator in OPERATORS:
    torch.compiler.allow_in_graph(operator)
