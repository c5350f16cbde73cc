"""The launcher: devices, streams, first use and graph capture. The last tests need a real GPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import mmkernels
from mmkernels import testing
from mmkernels.backends import cpu, nvrtc, self_test
from mmkernels.ops.fields import FoldArguments
from mmkernels.ops.warp import WarpArguments
from mmkernels.runtime.plans import get_plan

needs_gpu = pytest.mark.usefixtures("cuda_device")


def run_warp(requires_grad=False):
    return mmkernels.warp(torch.ones(1, 1, 4, 5, requires_grad=requires_grad), torch.zeros(1, 2, 4, 5))


def run_solve(column_count=5, dtype=torch.float32):
    return mmkernels.solve_poisson(torch.ones(1, 1, 4, column_count, dtype=dtype))


def make_mesh_call(device="cpu", size=(1, 5, 6), dtype=torch.float32):
    tensors, options = testing.make_arguments("moving_mesh", size, device)
    return testing.make_call(mmkernels.moving_mesh, [x.to(dtype) for x in tensors], options, backward=True)


@pytest.fixture
def set_deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_kernel_source_is_self_contained_ascii():
    source = nvrtc.make_source("MM_ENTRY(warp_float_2d)", {"warp_float_2d": WarpArguments.struct})
    assert source.isascii()
    assert "#include" not in source


def test_launch_uses_stream_of_calling_thread(emulated_gpu):
    def launch_on_stream(stream):
        emulated_gpu.local.stream = stream
        run_warp()
        return emulated_gpu.launches[-1].stream

    with ThreadPoolExecutor(1) as other_thread:
        assert launch_on_stream(7) == 7
        assert other_thread.submit(launch_on_stream, 8).result() == 8
        assert launch_on_stream(0) == 0


def test_kernel_is_compiled_and_verified_once_per_device(emulated_gpu, monkeypatch):
    for index in 1, 0, 1:
        monkeypatch.setattr(torch.Tensor, "get_device", lambda x, index=index: index)
        run_warp()
        assert emulated_gpu.local.device is None
    assert emulated_gpu.compiled_kernels == [("warp_float_2d", 1), ("warp_float_2d", 0)]
    assert [launch.device for launch in emulated_gpu.launches] == [1, 1, 0, 0, 1]


def test_each_operator_selects_its_device_once(emulated_gpu):
    make_mesh_call()()
    assert emulated_gpu.device_selection_count == 4  # the solve, the flow and their adjoints


def test_empty_batch_launches_nothing(emulated_gpu):
    forward, _ = mmkernels.moving_mesh(torch.ones(0, 1, 4, 5), torch.ones(0, 1, 4, 5))
    assert forward.shape == (0, 2, 4, 5)
    assert not emulated_gpu.compiled_kernels


def test_launch_grid_covers_more_than_32_bits_of_threads(emulated_gpu, cuda):
    calls = []
    extent = FoldArguments.struct(batch_size=5, pass_count=2, element_count=2**29 - 1)
    cuda.enqueue_kernel(lambda *values, stream: calls.append(values), 0, extent)
    (((block_count,), (block_size,), (packed,)),) = calls
    assert (block_count * block_size, packed.tobytes()) == (10 * 2**29, bytes(extent))


def test_incorrect_cuda_kernel_fails_self_test_at_every_call(emulated_gpu, monkeypatch):
    monkeypatch.setattr(emulated_gpu, "emulate_launch", lambda *launch: 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="warp_float_2d gives different results"):
            run_warp()


@pytest.mark.parametrize("size", [(1, 9, 9), (1, 5, 5, 5)], ids=testing.format_size)
def test_self_test_of_match_blocks_detects_an_error_in_sampling(monkeypatch, size):
    launches = []
    tensors, options = testing.make_arguments("match_blocks", size, "cpu")
    with monkeypatch.context() as context:
        context.setattr(cpu, "launch_kernel", launches.append)
        torch.ops.mmkernels.match_blocks(*tensors, **options)

    def launch_with_fixed_as_moving(launch):
        cpu.launch_kernel(launch._replace(arguments=replace(launch.arguments, moving=launch.arguments.fixed)))

    self_test.verify_cuda_kernel(cpu.launch_kernel, *launches)
    with pytest.raises(self_test.SelfTestError):
        self_test.verify_cuda_kernel(launch_with_fixed_as_moving, *launches)


def test_triton_kernel_with_plain_tf32_fails_self_test(emulated_gpu, monkeypatch):
    matmul = np.matmul

    def matmul_in_tf32(*operands, **options):
        return matmul(*((x.view(np.int32) & -(2**13)).view(np.float32) for x in operands), **options)

    monkeypatch.setattr(np, "matmul", matmul_in_tf32)
    with pytest.raises(RuntimeError, match=r"multiply_axis.* gives different results"):
        run_solve()


def test_miscompiled_tf32x3_is_replaced_by_ieee_with_warning(emulated_gpu, cuda, monkeypatch):
    run_pass = cuda.triton_separable.MatrixPass.__call__

    def run_miscompiled(self, x, out, channel_count):
        run_pass(self, 1.01 * x if "tf32x3" in self.arguments[-1:] else x, out, channel_count)

    monkeypatch.setattr(cuda.triton_separable.MatrixPass, "__call__", run_miscompiled)
    with pytest.warns(UserWarning, match="tf32x3 products are wrong"):
        actual = run_solve()
    torch.testing.assert_close(actual, mmkernels.reference.solve_poisson(torch.ones(1, 1, 4, 5)))


def test_first_use_preserves_random_state(emulated_gpu):
    before = torch.get_rng_state(), np.random.get_state()[1:3]
    make_mesh_call()()
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_equal(np.random.get_state()[1:3], before[1])


def test_first_use_works_under_vmap_and_inference_mode(emulated_gpu):
    mu = 1 + torch.linspace(-0.2, 0.2, 40).view(2, 1, 1, 4, 5)
    with torch.inference_mode():
        mapped = torch.vmap(lambda mu: mmkernels.moving_mesh(mu, mu)[0])(mu)
    torch.testing.assert_close(mapped[:, 0], mmkernels.moving_mesh(mu[:, 0], mu[:, 0])[0])


@pytest.mark.parametrize("call", [run_warp, run_solve])
def test_capture_raises_only_at_first_use(emulated_gpu, call):
    emulated_gpu.is_capturing = True
    with pytest.raises(RuntimeError, match="run the same call once beforehand"):
        call()
    emulated_gpu.is_capturing = False
    expected = call()
    emulated_gpu.is_capturing = True
    assert torch.equal(call(), expected)


def test_warm_call_does_not_wait_for_device(emulated_gpu, monkeypatch):
    call = make_mesh_call()
    call()
    for name in "cpu", "item", "tolist":
        monkeypatch.setattr(torch.Tensor, name, lambda *_: pytest.fail("a copy to the host"))
    call()
    assert emulated_gpu.synchronize_count == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["product", "fft"])
def test_plan_outlives_its_cache_until_its_own_stream_is_idle_or_forever_if_captured(
    emulated_gpu, cuda, monkeypatch, dtype
):
    monkeypatch.setattr(cuda, "MAX_RECENT_PLANS", 2)
    plans = {}
    for column_count, stream in (5, 0), (6, 0), (7, 1):
        emulated_gpu.local.stream = stream
        run_solve(column_count, dtype)
        plans[column_count] = weakref.ref(
            *(cuda._recent_plans[-1, (stream,)] - {plan() for plan in plans.values()})
        )
    emulated_gpu.local.stream = 0
    emulated_gpu.is_capturing = True
    run_solve(5, dtype)
    emulated_gpu.is_capturing = False
    get_plan.cache_clear()
    gc.collect()
    assert plans[6]() is not None

    run_solve(8, dtype)
    gc.collect()
    assert {column_count for column_count, plan in plans.items() if plan()} == {5, 7}
    assert emulated_gpu.synchronize_count == 1


def test_kept_by_frees_plans_with_their_graph(emulated_gpu, cuda):
    class MockGraph:
        pass

    graph = MockGraph()
    run_solve()
    plan = weakref.ref(cuda._recent_plans[-1, (0,)].pop())
    emulated_gpu.is_capturing = True
    with cuda.kept_by(graph):
        run_solve()
    get_plan.cache_clear()
    gc.collect()
    assert plan() is not None
    del graph
    gc.collect()
    assert plan() is None


def test_kernels_with_atomics_raise_in_deterministic_mode(emulated_gpu, set_deterministic):
    set_deterministic(True)
    with pytest.raises(RuntimeError, match="flow_adjoint_rk4 does not have a deterministic implementation"):
        make_mesh_call()()
    with pytest.raises(RuntimeError, match="warp_adjoint does not have a deterministic implementation"):
        run_warp(requires_grad=True).sum().backward()
    displacement = torch.zeros(1, 2, 4, 5, requires_grad=True)
    mmkernels.warp(torch.ones(1, 1, 4, 5), displacement).sum().backward()  # needs no atomics
    assert torch.equal(displacement.grad, torch.zeros(1, 2, 4, 5))


def test_warn_only_warns_and_runs(emulated_gpu, set_deterministic):
    expected = make_mesh_call()()
    set_deterministic(True, warn_only=True)
    with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
        torch.testing.assert_close(make_mesh_call()(), expected)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["product", "fft"])
def test_graph_replays_after_its_plans_are_evicted(cuda, dtype):
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        call = make_mesh_call("cuda", (2, 40, 56), dtype)
        expected = [[x.detach().clone() for x in part] for part in call()]
    with torch.cuda.graph(graph, stream=stream):
        actual = call()
    get_plan.cache_clear()
    cuda._recent_plans.clear()
    gc.collect()
    with torch.cuda.stream(stream):
        nan_buffers = [
            torch.full((2**size,), torch.nan, device="cuda") for size in range(16) for _ in range(16)
        ]
        graph.replay()
    torch.cuda.synchronize()
    del nan_buffers
    torch.testing.assert_close([list(part) for part in actual], expected, rtol=1e-4, atol=1e-3)


@needs_gpu
def test_warm_call_does_not_synchronize():
    call = make_mesh_call("cuda", (2, 40, 56))
    expected = call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


@needs_gpu
def test_kernels_run_in_order_on_current_stream():
    (mu, gamma), options = testing.make_arguments("moving_mesh", (2, 40, 56), "cuda")
    expected = mmkernels.moving_mesh(mu, gamma, **options)
    delayed_mu = torch.ones_like(mu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        actual = mmkernels.moving_mesh(delayed_mu.copy_(mu), gamma, **options)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@needs_gpu
def test_new_plans_in_another_thread_do_not_invalidate_capture(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "MAX_RECENT_PLANS", 1)  # so that the other thread also evicts
    f = torch.rand(1, 1, 20, 24).cuda()
    expected = mmkernels.solve_poisson(f)

    def solve_new_sizes():
        for column_count in 29, 30, 31:
            mmkernels.solve_poisson(torch.ones(1, 1, 23, column_count, device="cuda"))

    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as other_thread, torch.cuda.graph(graph, capture_error_mode="thread_local"):
        other_thread.submit(solve_new_sizes).result()
        actual = mmkernels.solve_poisson(f)
    graph.replay()
    assert torch.equal(actual, expected)
