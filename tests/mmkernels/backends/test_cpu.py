import ctypes
from pathlib import Path

import pytest
import torch

from mmkernels import reference
from mmkernels.backends import cpu
from mmkernels.backends.kernel_arguments import Extent, KernelArguments, Launch
from mmkernels.ops.flow import FlowArguments

LAYOUT_CHANGES = {
    "swapped": lambda fields: [fields[1], fields[0], *fields[2:]],
    "renamed": lambda fields: [("other_name", fields[0][1]), *fields[1:]],
    "resized": lambda fields: [*fields[:-1], (fields[-1][0], ctypes.c_short)],
    "missing": lambda fields: fields[:-1],
    "extra": lambda fields: [*fields, ("extra", ctypes.c_int)],
}


def change_layout(struct, change):
    return type(struct.__name__, struct.__bases__, {"_fields_": LAYOUT_CHANGES[change](struct._fields_)})


@pytest.mark.parametrize("change", LAYOUT_CHANGES)
@pytest.mark.parametrize(
    ("symbol", "struct"),
    [("flow_rk4_float_2d", FlowArguments.struct), ("multiply_double", cpu._ProductStruct)],
)
def test_loading_entry_point_rejects_mismatched_layout(symbol, struct, change):
    assert cpu._load_entry_point(symbol, struct).__name__ == symbol
    with pytest.raises(
        ImportError, match=f"{struct.__name__} does not match the compiled struct of {symbol}"
    ):
        cpu._load_entry_point(symbol, change_layout(struct, change))


@pytest.mark.parametrize("change", LAYOUT_CHANGES)
@pytest.mark.parametrize("struct", [Extent, cpu._MatrixStruct, cpu._FastTransformStruct])
def test_loading_library_rejects_mismatched_nested_layout(struct, change, monkeypatch):
    monkeypatch.setattr(cpu, struct.__name__, change_layout(struct, change))
    with pytest.raises(ImportError, match=f"{struct.__name__} does not match"):
        cpu._load_library.__wrapped__()


class SwappedPointers(KernelArguments):
    fold_mask: torch.Tensor
    displacement: torch.Tensor


@pytest.mark.parametrize(
    ("kernel", "message"), [("folds", "does not match"), ("unbuilt", "no symbol unbuilt")]
)
def test_launch_raises_before_running_mismatched_or_unbuilt_kernel(kernel, message):
    displacement = torch.ones(1, 2, 4, 5)
    arguments = SwappedPointers(displacement=displacement, fold_mask=torch.empty(1, 4, 5))
    with pytest.raises(ImportError, match=f"{message}.* rebuild"):
        cpu.launch_kernel(Launch(kernel, arguments, like=displacement))
    assert (displacement == 1).all()


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_builds_for_older_processors_equal_reference(
    capability, operators, run_python, tmp_path, assert_close_to_scale
):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the AVX2 build is the one that the other tests run, or cannot run here")
    script = """
import runpy, sys, torch
from mmkernels import testing
from mmkernels.backends import cpu
operators = runpy.run_path(sys.argv[1])["OPERATORS"]
calls = torch.load(sys.argv[2])
torch.save([operators[key].run_with_gradients(tensors) for key, tensors in calls], sys.argv[2])
raw_kernels = testing.LOSS_KERNELS + testing.ITERATION_KERNELS + testing.OPTIONAL_KERNELS
for kernel, options in testing.CASES:
    for dtype in testing.TOLERANCE if kernel in raw_kernels else ():
        assert testing.measure_errors(kernel, options, (2, 7, 19), dtype, "cpu").is_acceptable(dtype), kernel
print(cpu.get_instruction_set())
"""
    calls = [
        (key, operator.make_arguments("cpu", grid, dtype=dtype))
        for key, operator in operators.items()
        for grid in [(7, 19), (4, 5, 7)]
        for dtype in (torch.float32, torch.float64)
        if hasattr(reference, operator.name)
    ]
    tensor_path = tmp_path / "calls.pt"
    torch.save(calls, tensor_path)
    conftest_path = Path(__file__).parents[1] / "conftest.py"
    instruction_set = run_python(script, conftest_path, tensor_path, ATEN_CPU_CAPABILITY=capability)
    assert instruction_set == ["baseline" if capability == "default" else capability]
    for (key, tensors), actual in zip(calls, torch.load(tensor_path), strict=True):
        expected = operators[key].reference.run_with_gradients([x.double() for x in tensors])
        assert_close_to_scale(actual, expected)
