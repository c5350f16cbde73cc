"""The package's public names and imports."""

import sys

import pytest

import mmkernels


def test_every_public_operator_is_under_test(operators):
    non_operators = {"Flow", "SolveDivCurl", "SolvePoisson", "reference"}
    assert {operator.name for operator in operators.values()} == set(mmkernels.__all__) - non_operators


def test_operators_import_only_torch_and_not_its_compiler(run_python):
    script = """
import sys
sys.modules["numpy"] = None  # which torch would load if it could
import torch
before = set(sys.modules)
import mmkernels
raw = torch.ones(1, 2, 5, 6, requires_grad=True)
mmkernels.lncc(mmkernels.warp(raw, mmkernels.MovingMesh()(raw)[0]), raw, 1).sum().backward()
from mmkernels import lowlevel
lowlevel.make_replayable(lambda x: lowlevel.resample(x[:, :1], (3, 3)))(raw.detach())
print(*set(sys.modules) - before)
"""
    loaded_modules = run_python(script)
    assert {name.split(".")[0] for name in loaded_modules} - sys.stdlib_module_names <= {"mmkernels", "torch"}
    assert "torch._dynamo" not in loaded_modules


def test_unknown_attribute_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Warp'"):
        _ = mmkernels.Warp
