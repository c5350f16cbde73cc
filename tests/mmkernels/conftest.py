"""Every public operator in one form, so that a property of them all is one test."""

import dataclasses
import os
import subprocess
import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

import mmkernels
from mmkernels import backends, reference, testing
from mmkernels.backends import cpu
from mmkernels.ops import (
    block_match,
    channel_error,
    convolution,
    fields,
    flow,
    incompressibility,
    iteration,
    linear,
    mutual_information,
    similarity,
    statistics,
    warp,
)
from mmkernels.runtime import plans
from mmkernels.runtime.plans import get_plan


def make_smooth_noise(shape, seed=0):
    """Return float64 noise of about unit magnitude, with detail down to three nodes."""
    coarse_grid = [n // 3 + 2 for n in shape[2:]]
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(*shape[:2], *coarse_grid, dtype=torch.float64, generator=generator)
    return F.interpolate(noise, shape[2:], mode="bilinear" if len(shape) == 4 else "trilinear")


def make_argument(argument_type, batch_size, grid, seed):
    dimension = len(grid)
    if argument_type == "points":  # some lie beyond the grid
        generator = torch.Generator().manual_seed(seed)
        fractions = torch.rand(batch_size, 11, dimension, dtype=torch.float64, generator=generator)
        return fractions * (torch.tensor(grid) + 1) - 1
    gamma_channel_count = 1 if dimension == 2 else 3
    channel_counts = {
        "image": 2,
        "mu": 1,
        "scalar": 1,
        "gamma": gamma_channel_count,
        "vectors": dimension,
        "raw": 1 + gamma_channel_count,
    }
    noise = make_smooth_noise((batch_size, channel_counts[argument_type], *grid), seed)
    return {"mu": torch.exp(0.3 * noise), "gamma": 0.3 * noise, "vectors": 1.5 * noise}.get(
        argument_type, noise
    )


@dataclasses.dataclass(frozen=True)
class OperatorCase:
    """An operator with fixed options, as a function of tensors that returns one tensor."""

    name: str
    argument_types: dict[str, str]  # of each tensor argument, by its name
    options: dict = dataclasses.field(default_factory=dict)  # 2D takes the last two values of a list
    module: ModuleType = mmkernels

    def __call__(self, *tensors):
        dimension = tensors[0].ndim - 2
        options = {k: v[-dimension:] if isinstance(v, list) else v for k, v in self.options.items()}
        tensors = dict(zip(self.argument_types, tensors, strict=True))
        if self.name == "MovingMesh":
            result = self.module.MovingMesh(**options)(**tensors)
        else:
            result = getattr(self.module, self.name)(**tensors, **options)
        return torch.cat(result, 1) if isinstance(result, tuple) else result

    @property
    def reference(self):
        return dataclasses.replace(self, module=reference)

    @property
    def argnums(self):
        return tuple(range(len(self.argument_types)))

    def sum_sines(self, *tensors):
        """A scalar function of the result, with derivatives of every order."""
        return self(*tensors).sin().sum()

    def with_options(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def make_arguments(self, device, grid=(7, 10), batch_size=2, dtype=torch.float32, seed=0):
        return [
            make_argument(argument_type, batch_size, grid, seed + i).to(device, dtype)
            for i, argument_type in enumerate(self.argument_types.values())
        ]

    def run_with_gradients(self, tensors, function=None):
        """Return the result, then the gradients of a weighted sum of it. `function` replaces the call."""
        tensors = [x.detach().requires_grad_() for x in tensors]
        result = (self if function is None else function)(*tensors)
        if not result.is_floating_point():
            return [result]
        weights = torch.arange(result.numel(), dtype=torch.float64, device="cpu").cos()
        weights = weights.view(result.shape).to(result)
        return [result.detach(), *torch.autograd.grad(result, tensors, weights)]


SPACING = {"spacing": [2.5, 1.0, 1.5]}
SOURCES = {"mu": "mu", "gamma": "gamma"}
FLOW_FIELDS = {"v": "vectors", "mu": "mu"}
DISPLACEMENT = {"displacement": "vectors"}
# Unlike `testing.make_arguments`, these have several channels, anisotropic options and few steps.
BASE_CASES = [
    OperatorCase("solve_poisson", {"f": "image"}, SPACING),
    OperatorCase("solve_div_curl", SOURCES, SPACING),
    OperatorCase("flow", FLOW_FIELDS, {"steps": 3}),
    OperatorCase("moving_mesh", SOURCES, {"steps": 2, **SPACING}),
    OperatorCase("warp", {"image": "image", **DISPLACEMENT}),
    OperatorCase("blur", {"image": "image"}, {"sigma": [0.6, 1.0, 2.0]}),
    OperatorCase("lncc", {"a": "image", "b": "image"}, {"sigma": [0.6, 1.5, 2.0]}),
    OperatorCase("count_folds", DISPLACEMENT),
    OperatorCase("monitor", {"raw": "scalar"}),
    OperatorCase("MovingMesh", {"raw": "raw"}, {"steps": 2, "smoothing": 1.0, **SPACING}),
    OperatorCase("compose", {"first": "vectors", "second": "vectors"}),
    OperatorCase("to_grid", DISPLACEMENT),
    OperatorCase("curl", {"v": "vectors"}, SPACING),
    OperatorCase("divergence", {"v": "vectors"}),
    OperatorCase("jacobian_determinant", DISPLACEMENT),
]


def expand_cases():
    """Return each variant that `testing.CASES` lists, by an ID such as `flow-euler-inverse`."""
    cases = {}
    for case in BASE_CASES:
        for options in [options for name, options in testing.CASES if name == case.name] or [{}]:
            suffixes = [key if value is True else value for key, value in options.items()]
            cases["-".join([case.name, *suffixes])] = case.with_options(**options)
    cases["flow-points"] = OperatorCase(
        "flow", FLOW_FIELDS | {"points": "points"}, {"steps": 3, "inverse": True}
    )
    return cases


OPERATORS = expand_cases()


@pytest.fixture(scope="session")
def operators():
    return OPERATORS


@pytest.fixture(scope="session", params=OPERATORS)
def operator(request):
    """Each operator in turn."""
    return OPERATORS[request.param]


@pytest.fixture(scope="session", params=[key for key in OPERATORS if key != "count_folds"])
def differentiable_operator(request):
    """Each operator with a floating result."""
    return OPERATORS[request.param]


@pytest.fixture(scope="session", params=[key for key, op in OPERATORS.items() if hasattr(reference, op.name)])
def fused_operator(request):
    """Each operator with a reference implementation."""
    return OPERATORS[request.param]


@pytest.fixture(scope="session", params=[(7, 10), (4, 5, 7)], ids=["2d", "3d"])
def grid(request):
    return request.param


@pytest.fixture(params=["product", "fft", "torch-fft"])
def solve_method(request, device, monkeypatch):
    """Run the solves as on short axes, as on long ones, and by the `torch.fft` of a GPU's long axes."""
    if request.param == "torch-fft":
        monkeypatch.setattr(plans, "_has_fast_transforms", lambda backend: False)
    backend = backends.get_backend(torch.empty(0, device=device))
    if request.param != "product" or backend is cpu:  # a GPU has no product for a solve in float64
        monkeypatch.setattr(backend, "should_use_fft", lambda *_: request.param != "product")
    get_plan.cache_clear()
    yield request.param
    get_plan.cache_clear()


@pytest.fixture(scope="session", name="make_smooth_noise")
def smooth_noise_fixture():
    return make_smooth_noise


@pytest.fixture(scope="session")
def assert_close_to_scale():
    """Asserts that tensors, or lists of them, differ by at most a fraction of the expected maximum."""

    def assert_close(actual, expected, tolerance=None):
        if isinstance(actual, torch.Tensor):
            actual = [actual]
            expected = [expected]
        for x, y in zip(actual, expected, strict=True):
            fraction = tolerance or (1e-10 if x.dtype == torch.float64 else 2e-5)
            y = torch.as_tensor(y).detach().cpu().double()
            scale = y.abs().max().item() if y.numel() else 0
            torch.testing.assert_close(x.detach().cpu().double(), y, rtol=0, atol=fraction * scale)

    return assert_close


@pytest.fixture(scope="session")
def make_node_coordinates():
    """Returns the coordinates of a grid's nodes, as float64 `(1, D, *grid)`."""

    def make_coordinates(grid, device):
        axes = [torch.arange(n, dtype=torch.float64, device=device) for n in grid]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]

    return make_coordinates


@pytest.fixture(scope="session")
def run_python():
    """Runs a script in a new process, with extra environment variables, and returns the words it prints."""

    def run_script(script, *arguments, **environment):
        command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
        process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout.split()

    return run_script


@pytest.fixture(scope="session")
def make_kernel_calls():
    """Returns lists of arguments for each registered kernel."""

    def make_calls(device, grid):
        def make_tensors(name):
            return tuple(testing.make_arguments(name, (2, *grid), device)[0])

        v, mu, points = OPERATORS["flow-points"].make_arguments(device, grid)
        image, u = OPERATORS["warp-linear"].make_arguments(device, grid)
        sources = torch.cat(OPERATORS["solve_div_curl-slide"].make_arguments(device, grid), 1)
        spacing = sigma = [1.0, 2.0, 1.5][: len(grid)]
        coarse_grid = [3] * len(grid)
        fine_grid = [11] * len(grid)
        offset_sources = torch.cat([mu - 1, sources[:, 1:]], 1)
        flows = [(v, offset_sources, None, 3, "rk4", True, True), (v, mu, points.mT, 2, "euler", False, True)]
        return {
            linear.resample: [(image, coarse_grid, sigma), (image, grid, [0.0] * len(grid))],
            linear.resample_adjoint: [(image, fine_grid, sigma)],
            linear.evaluate_series: [(sources, fine_grid)],
            linear.evaluate_series_adjoint: [(sources, coarse_grid)],
            linear.solve_poisson: [(image, spacing)],
            linear.solve_div_curl: [(sources, spacing, boundary) for boundary in ("slide", "dirichlet")],
            linear.solve_div_curl_adjoint: [(v, spacing, boundary) for boundary in ("slide", "dirichlet")],
            flow.integrate_flow: [(*flows[0], True), (*flows[1], False)],
            flow.integrate_flow_adjoint: [(*flow.integrate_flow(*x, True), *x) for x in flows],
            warp.sample_image: [(image, u, False), (image.mT.contiguous().mT, u, True)],
            warp.sample_image_adjoint: [
                (-image, image, u, False, needs_grad) for needs_grad in (True, False)
            ],
            block_match.match_blocks: [(*make_tensors("match_blocks"), 4, coarse_grid)],
            similarity.make_image_texels: [(image, None), (image, 0)],
            fields.mark_folds: [(2 * u,)],
            **{getattr(similarity, name): [make_tensors(name)] for name in testing.LOSS_KERNELS},
            statistics.find_quantiles: [(*make_tensors("find_quantiles"), 10, 1, 5)],
            statistics.correlate_blocks: [(*make_tensors("correlate_blocks"), 0, 2, 4)],
            mutual_information.compute_histogram: [(*make_tensors("compute_histogram"), 7)],
            mutual_information.compute_information_adjoint: [make_tensors("compute_information_adjoint")],
            mutual_information.compute_histogram_adjoint: [make_tensors("compute_histogram_adjoint")],
            channel_error.compute_channel_error_adjoint: [make_tensors("compute_channel_error_adjoint")],
            incompressibility.constrain_mu: [make_tensors("constrain_mu")],
            incompressibility.constrain_mu_adjoint: [make_tensors("constrain_mu_adjoint")],
            convolution.convolve_features: [(*make_tensors("convolve_features"), 35, 2)],
            iteration.apply_monitor: [make_tensors("apply_monitor")],
            iteration.apply_monitor_adjoint: [make_tensors("apply_monitor_adjoint")],
            iteration.multiply_elements: [make_tensors("multiply_elements")],
            iteration.add_to_first_channel: [make_tensors("add_to_first_channel")],
            iteration.step_adam: [(*make_tensors("step_adam"), False)],
        }

    return make_calls
