"""A mock GPU: the CUDA backend's own code on CPU tensors, with its kernels emulated."""

import ctypes
import io
import os
import re
import shutil
import struct
import subprocess
import threading
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import pytest
import torch

from mmkernels import backends
from mmkernels.backends import nvrtc
from mmkernels.backends.kernel_arguments import KernelArguments, Launch
from mmkernels.linalg import spectral_systems
from mmkernels.runtime.plans import get_plan

SANITIZER_OPTIONS = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"


@pytest.fixture(scope="session")
def cuda():
    """The backend's module."""
    pytest.importorskip("cupy", reason="the CUDA backend needs CuPy")
    pytest.importorskip("triton", reason="the CUDA backend needs Triton")
    return import_module("mmkernels.backends.cuda")


@pytest.fixture(scope="session")
def build_emulator(tmp_path_factory):
    """A function from a compute capability to the program that emulates it."""
    compiler = shutil.which(os.environ.get("CXX", "c++")) or pytest.skip("emulation needs a C++ compiler")
    directory = tmp_path_factory.mktemp("emulator")
    command = compiler, "-std=c++17", "-pthread", *SANITIZER_OPTIONS
    if subprocess.run([*command, "-xc++", "-", "-o", directory / "empty"], input=b"int main() {}").returncode:
        pytest.skip("emulation needs the compiler's sanitizer libraries")
    (directory / "library.cu").write_text(nvrtc.read_library_source())

    @cache
    def build_program(capability):
        program = directory / f"sm{capability}"
        source = Path(__file__).with_name("emulator.cpp")
        subprocess.run(
            [*command, f"-D__CUDA_ARCH__={capability}0", "-I", directory, source, "-o", program], check=True
        )
        return program

    return build_program


def run_emulator(*command, stdin=b""):
    # The leak checker needs ptrace, which containers often lack.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    process = subprocess.run(command, input=stdin, capture_output=True, env=environment)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout


@pytest.fixture(scope="session")
def kernel_argument_types(build_emulator):
    """Every symbol of MM_KERNELS, with the `KernelArguments` subclass that has the name of its struct."""
    argument_types = {cls.__name__: cls for cls in KernelArguments.__subclasses__()}
    rows = (line.split() for line in run_emulator(build_emulator(90)).decode().splitlines())
    return {symbol: argument_types[re.search(r"[A-Za-z]+Arguments", type_id)[0]] for symbol, type_id in rows}


class EmulatedGpu:
    """The parts of CuPy and torch.cuda that the backend uses. The device and stream belong to a thread."""

    def __init__(self, build_emulator, symbols):
        self.build_emulator = build_emulator
        self.symbols = symbols
        self.capability = 90
        self.is_capturing = False
        self.local = threading.local()
        self.buffer_sizes = {}  # for each packed struct without its trailing zeros: bytes by address
        self.capturing_graph = None
        self.capture_count = 0
        self.compiled_kernels = []
        self.launches = []
        self.synchronize_count = 0
        self.device_selection_count = 0

    @contextmanager
    def select_device(self, index):
        previous_index = getattr(self.local, "device", None)
        self.device_selection_count += 1
        self.local.device = index
        yield
        self.local.device = previous_index

    def get_raw_stream(self, index):
        return getattr(self.local, "stream", 0)

    def synchronize_stream(self):
        assert not self.is_capturing
        self.synchronize_count += 1

    def compile_kernel(self, source, name, options):
        entry = re.search(r"^MM_\w*ENTRY\((.+)\)$", source, re.MULTILINE)[1]
        symbols = entry.replace("kernels::", "").split(", ")
        assert name in ("program", entry, f"{entry}_step")
        device = self.local.device
        assert device is not None
        self.compiled_kernels.append((name, device))

        def launch_kernel(grid, block, args, *, stream):
            assert self.local.device == device
            assert all(argument.size == 1 for argument in args)

            def run_launch():
                parameters = b"".join(argument.tobytes() for argument in args)
                atomic_count = self.emulate_launch(name, symbols, *grid, *block, parameters)
                self.launches.append(
                    SimpleNamespace(symbol=name, device=device, stream=stream.ptr, atomic_count=atomic_count)
                )

            if self.capturing_graph:
                self.capturing_graph.launches.append(run_launch)
            else:
                run_launch()

        return SimpleNamespace(kernel=launch_kernel)

    def emulate_launch(self, name, symbols, block_count, block_size, parameters):
        """Run an entry point on copies of its buffers, write them back, and return its count of atomics."""
        buffers = [parameters]
        pointers = []
        structs = {(0, 0): parameters}  # by buffer and offset
        if name not in self.symbols:
            address, step_count = (
                struct.unpack("Pq", parameters) if name == "program" else (*struct.unpack("P", parameters), 1)
            )
            offsets = range(0, step_count * nvrtc.STEP_BYTES, nvrtc.STEP_BYTES)
            table = bytearray(ctypes.string_at(address, offsets.stop))
            if name == "program":  # the emulator's program has every kernel
                for offset in offsets:
                    struct.pack_into("q", table, offset, self.symbols.index(symbols[table[offset]]))
            buffers.append(table)
            pointers.append((0, 0, 1, 0))
            structs = {
                (1, offset + 8): bytes(table[offset + 8 : offset + offsets.step]) for offset in offsets
            }

        sizes = {key: self.buffer_sizes[packed.rstrip(b"\0")] for key, packed in structs.items()}
        regions = merge_ranges(
            (x, x + size) for by_address in sizes.values() for x, size in by_address.items()
        )
        for (buffer, start), packed in structs.items():
            for index, (word,) in enumerate(struct.iter_unpack("P", packed)):
                if word in sizes[buffer, start]:  # a word that is a buffer's address is a pointer
                    region = next(k for k, (begin, end) in enumerate(regions) if begin <= word < end)
                    pointers.append(
                        (buffer, start + 8 * index, len(buffers) + region, word - regions[region][0])
                    )
        contents = [ctypes.string_at(begin, end - begin) for begin, end in regions]
        stdin = struct.pack("N", len(buffers) + len(contents))
        stdin += b"".join(struct.pack("N", len(buffer)) + buffer for buffer in buffers + contents)
        stdin += b"".join(struct.pack("4N", *pointer) for pointer in pointers)
        program = self.build_emulator(self.capability)
        stdout = io.BytesIO(run_emulator(program, name, str(block_count), str(block_size), stdin=stdin))
        stdout.seek(sum(map(len, buffers)))
        for (begin, _), old in zip(regions, contents, strict=True):
            if (new := stdout.read(len(old))) != old:
                ctypes.memmove(begin, new, len(old))
        return struct.unpack("q", stdout.read())[0]


def merge_ranges(ranges):
    """Return the sorted `(begin, end)` ranges with those that overlap joined."""
    merged = []
    for begin, end in sorted(ranges):
        if merged and begin < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
    return merged


class EmulatedGraph:
    """A CUDA graph of CuPy's launches."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.launches = []

    def capture_begin(self, capture_error_mode):
        self.gpu.capturing_graph = self
        self.gpu.capture_count += 1

    def capture_end(self):
        self.gpu.capturing_graph = None

    def replay(self):
        for run_launch in self.launches:
            run_launch()


@pytest.fixture
def disable_symmetry(monkeypatch):
    """Make plans without the even/odd decomposition, as a GPU gets them."""

    def clear_caches():
        for function in spectral_systems._make_mode_order, spectral_systems._make_matrix, get_plan:
            function.cache_clear()

    monkeypatch.setattr(spectral_systems, "_should_use_symmetry", lambda size, device: False)
    clear_caches()
    yield
    clear_caches()


@pytest.fixture
def triton_interpreter(cuda, monkeypatch):
    """Run the Triton kernel in the interpreter, where it may access only the tensors of its arguments."""
    from triton.runtime import interpreter

    kernel = interpreter.InterpretedFunction(cuda.triton_separable.multiply_axis.fn)
    memory = interpreter._interpreter
    load = memory.load
    store = memory.store
    address_ranges = []

    def record_address_ranges(*arguments):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        address_ranges[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]

    def check_addresses(addresses, mask):
        used = addresses[mask.astype(bool)]
        assert not used.size or any(begin <= used.min() and used.max() < end for begin, end in address_ranges)
        return addresses

    def make_range(*bounds):  # with NumPy 2.4, the interpreter of Triton 3.6 cannot loop to a loaded bound
        return range(*(x if isinstance(x, int) else x.handle.data.item() for x in bounds))

    kernel.add_pre_run_hook(record_address_ranges)
    monkeypatch.setattr(memory, "load", lambda x, mask, *rest: load(check_addresses(x, mask), mask, *rest))
    monkeypatch.setattr(
        memory, "store", lambda x, values, mask: store(check_addresses(x, mask), values, mask)
    )
    monkeypatch.setattr(cuda.triton_separable, "range", make_range, raising=False)
    monkeypatch.setattr(cuda.triton_separable, "multiply_axis", kernel)


@pytest.fixture
def emulated_gpu(
    cuda, build_emulator, kernel_argument_types, triton_interpreter, disable_symmetry, monkeypatch
):
    """Send CPU tensors to the CUDA backend, with nothing compiled yet and new tensors full of NaN."""
    from mmkernels.backends import cuda_kernels, cuda_program

    gpu = EmulatedGpu(build_emulator, list(kernel_argument_types))
    pack_struct = Launch.pack_struct
    new_empty = torch.Tensor.new_empty

    def pack_and_record_buffers(launch):
        values = *vars(launch.arguments).values(), launch.accumulator, launch.item_shapes
        tensors = [x for x in values if isinstance(x, torch.Tensor) and x.numel()]
        assert all(x.is_contiguous() for x in tensors)
        packed = pack_struct(launch)
        gpu.buffer_sizes[bytes(packed).rstrip(b"\0")] = {x.data_ptr(): x.nbytes for x in tensors}
        return packed

    def allocate_nan(*arguments, **options):
        x = new_empty(*arguments, **options)
        with torch._C._DisableTorchDispatch():
            return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(backends, "get_backend", lambda x: cuda)
    monkeypatch.setattr(Launch, "pack_struct", pack_and_record_buffers)
    monkeypatch.setattr(torch.Tensor, "new_empty", allocate_nan)
    monkeypatch.setattr(cuda_kernels.cupy, "RawKernel", gpu.compile_kernel)
    monkeypatch.setattr(torch.cuda, "device", gpu.select_device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(
        torch.cuda, "synchronize", lambda *_: pytest.fail("a device-wide wait invalidates captures")
    )
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=gpu.synchronize_stream)
    )
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", gpu.get_raw_stream, raising=False)
    monkeypatch.setattr(cuda_kernels, "_verified_kernels", {})
    monkeypatch.setattr(cuda_program, "_get_graph", cache(cuda_program._get_graph.__wrapped__))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", partial(EmulatedGraph, gpu))
    monkeypatch.setattr(torch.cuda, "Stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    properties = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(cuda, "_product_passes", WeakKeyDictionary())
    monkeypatch.setattr(cuda, "_recent_plans", defaultdict(set))
    monkeypatch.setattr(cuda, "_permanent_plans", set())
    monkeypatch.setattr(cuda, "_choose_precision", cache(cuda._choose_precision.__wrapped__))
    return gpu
