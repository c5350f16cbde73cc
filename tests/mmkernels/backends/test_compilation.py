"""Every GPU kernel compiles for compute capabilities 8.0, 8.6 and 9.0, without a GPU."""

import ctypes
import itertools
import re
import subprocess
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from mmkernels.backends import nvrtc
from mmkernels.backends.kernel_arguments import Extent
from mmkernels.linalg import spectral_systems
from mmkernels.ops.flow import FlowArguments

CPU = torch.device("cpu")
SHARED_MEMORY_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # of one block
each_capability = pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)


def run_cuobjdump(cubin, directory, *options):
    """Return the output of cuobjdump, which comes with Triton, for a binary."""
    from triton import knobs

    (directory / "kernel.cubin").write_bytes(cubin + b"\0")  # CuPy drops the last byte
    command = knobs.nvidia.cuobjdump.path, *options, directory / "kernel.cubin"
    environment = {"PATH": knobs.nvidia.nvdisasm.path.rpartition("/")[0]}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout


def count_spilled_bytes(cubin, directory):
    return int(re.search(r"STACK:(\d+)", run_cuobjdump(cubin, directory, "-res-usage"))[1])


@pytest.fixture(scope="module")
def compile_cuda(cuda):
    compiler = pytest.importorskip("cupy").cuda.nvrtc
    try:
        compiler.getVersion()
    except Exception as error:
        pytest.skip(f"NVRTC is not installed: {error}")

    def compile_cuda(entry, structs, capability):
        program = compiler.createProgram(nvrtc.make_source(entry, structs), "kernel.cu", (), ())
        added_by_cupy = "-ftz=true", f"-arch=sm_{capability}", "--device-as-default-execution-space"
        try:
            compiler.compileProgram(program, [*nvrtc.OPTIONS, *added_by_cupy])
            return compiler.getCUBIN(program)
        except compiler.NVRTCError:
            raise RuntimeError(compiler.getProgramLog(program)) from None
        finally:
            compiler.destroyProgram(program)

    return compile_cuda


@pytest.fixture(scope="module")
def compile_all_kernels(compile_cuda, kernel_argument_types):
    """A function from a capability to one binary: the headers take longer to parse than most kernels."""
    structs = {symbol: arguments.struct for symbol, arguments in kernel_argument_types.items()}
    entries = [*(f"MM_ENTRY({symbol})" for symbol in structs), "MM_STEP_ENTRY(flow_adjoint_rk4_float_3d)"]
    return cache(lambda capability: compile_cuda("\n".join(entries), structs, capability))


@each_capability
def test_cuda_kernels_compile_and_float32_does_not_spill(
    compile_all_kernels, kernel_argument_types, capability, tmp_path
):
    usage = run_cuobjdump(compile_all_kernels(capability), tmp_path, "-res-usage")
    spilled_bytes = {name: int(size) for name, size in re.findall(r"Function (\w+):\s.*STACK:(\d+)", usage)}
    assert spilled_bytes.keys() == {*kernel_argument_types, "flow_adjoint_rk4_float_3d_step"}
    assert {name: size for name, size in spilled_bytes.items() if size and "_float_" in name} == {}


@each_capability
@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("kernel", ["flow_rk4", "flow_adjoint_rk4"])
def test_flow_kernel_loads_each_corner_with_one_instruction(
    compile_all_kernels, kernel, dimension, capability, tmp_path
):
    symbol = f"{kernel}_float_{dimension}d"
    assembly = run_cuobjdump(compile_all_kernels(capability), tmp_path, "-sass", "-fun", symbol)
    assert re.findall(r"LDG\S*CONSTANT", assembly) == ["LDG.E.128.CONSTANT"] * 4 * 2**dimension
    assert ("F32x4" in assembly) == ("adjoint" in kernel and capability >= 90)


@pytest.mark.parametrize("capability", [80, 90])
def test_program_of_all_2d_kernels_compiles_with_coherent_texel_loads(
    compile_cuda, kernel_argument_types, capability, tmp_path
):
    entry = nvrtc.make_program_entry([name for name in kernel_argument_types if name.endswith("_float_2d")])
    cubin = compile_cuda(entry, {}, capability)
    assembly = run_cuobjdump(cubin, tmp_path, "-sass")
    assert re.search(r"LDG?\.E\.128", assembly)
    assert not re.search(r"LDG\S*CONSTANT", assembly)
    assert count_spilled_bytes(cubin, tmp_path) == 0


def test_mismatched_struct_layout_does_not_compile(compile_cuda):
    fields = FlowArguments.struct._fields_
    wrong_layouts = {
        "size of": [*fields, ("more", ctypes.c_void_p)],
        "offset or size of": [fields[1], fields[0], *fields[2:]],
    }
    for message, layout in wrong_layouts.items():
        with pytest.raises(RuntimeError, match=f"the {message} Wrong"):
            compile_cuda("", {"flow_rk4_float_2d": type("Wrong", (Extent,), {"_fields_": layout})}, 90)


@pytest.fixture
def triton_launches(cuda, monkeypatch, capability):
    """Install a mock Triton driver for `capability`, and return the list of its launcher's arguments."""
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = cuda.triton_separable.multiply_axis
    launches = []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 7,
        launcher_cls=lambda source, metadata: lambda *values: launches.append(values),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY_BYTES[device]},
            load_binary=lambda name, cubin, shared, device: (None, cubin, 0, 0, 1024),
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    return launches


@each_capability
def test_triton_variants_compile_within_shared_memory_without_spills(
    cuda, triton_launches, monkeypatch, capability, tmp_path
):
    triton = cuda.triton_separable
    monkeypatch.setattr(cuda.self_test, "TOLERANCE", {torch.float32: torch.inf})  # nothing runs
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    for tile, term_count, alignment in itertools.product(
        [triton.NARROW_TILE, triton.WIDE_TILE], range(4), [1, 4]
    ):
        cuda.self_test.verify_triton_variant(triton.Variant(tile, term_count, alignment), "tf32x3", CPU)
        *_, kernel = triton.multiply_axis.device_caches[capability][0].values()
        assert triton_launches.pop()[-6:] == (*tile, term_count, alignment, "tf32x3")
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES[capability]
        assert count_spilled_bytes(kernel.asm["cubin"], tmp_path) == 0
        assert re.search(r"mma.*tf32", kernel.asm["ptx"])
        assert ("st.global.v4" in kernel.asm["ptx"]) == (alignment == 4)


@pytest.mark.parametrize("capability", [90])
def test_ieee_variant_compiles_without_tensor_cores(cuda, triton_launches, monkeypatch, capability):
    triton = cuda.triton_separable
    monkeypatch.setattr(cuda.self_test, "TOLERANCE", {torch.float32: torch.inf})  # nothing runs
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    cuda.self_test.verify_triton_variant(triton.Variant(triton.WIDE_TILE, 3, 1), "ieee", CPU)
    (kernel,) = triton.multiply_axis.device_caches[capability][0].values()
    assert not re.search(r"mma.*tf32", kernel.asm["ptx"])


@pytest.mark.parametrize("capability", [90])
def test_variant_alone_determines_compiled_kernel(cuda, triton_launches, disable_symmetry):
    """So the variants above are all there are, and a pass may keep its kernel for any batch and address."""
    compiled_variants = set()
    grids = [(16, 64), (33, 33), (10, 48, 128), (3, 49, 5)]
    for grid, boundary, adjoint, batch_size in itertools.product(
        grids, ["slide", "dirichlet"], [False, True], [1, 16]
    ):
        system = spectral_systems.make_div_curl_system(grid, [1] * len(grid), boundary)
        for product in spectral_systems.make_products(system, adjoint, torch.float32, CPU):
            passes = cuda.triton_separable.make_passes(product, CPU, lambda _: "tf32x3")
            out = torch.empty(batch_size, product.group_count, *grid)
            cuda.triton_separable.run_passes(passes, torch.empty(batch_size + out.numel())[batch_size:], out)
            compiled_variants |= {(axis_pass.variant, axis_pass.compiled_kernel.hash) for axis_pass in passes}
    assert len(compiled_variants) == len(dict(compiled_variants)) > 8
    assert {variant.term_count for variant, _ in compiled_variants} == set(range(4))


@pytest.mark.parametrize("capability", [90])
def test_cached_kernel_launch_equals_jit_launch(cuda, triton_launches):
    system = spectral_systems.make_poisson_system((8, 8), [1, 1])
    _, product = spectral_systems.make_products(system, False, torch.float32, CPU)
    x, out = torch.empty(2, 3, 1, 8, 8)
    for axis_pass in cuda.triton_separable.make_passes(product, CPU, lambda _: "tf32x3"):
        axis_pass(x, out, 3)
        axis_pass(x, out, 3)
        first, second = (
            launch[:6] + launch[7:] for launch in triton_launches[-2:]
        )  # without the profiler's metadata
        assert first[:4] == (3, 1, 1, 7)
        assert first == second
