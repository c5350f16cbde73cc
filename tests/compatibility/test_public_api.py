"""The documented Python names of the release, with their keywords, positional order and members."""

import inspect
import json
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors import safe_open
from torch.testing import assert_close

import mmkernels
import mmreg
from mmreg.evaluation import evaluate
from mmreg.metrics import dice, endpoint_error, hausdorff, mean_squared_error
from mmreg.phantom import Heart, Phantom

# Each lambda has a released signature.
OPERATOR_SIGNATURES = {
    "solve_poisson": lambda f, *, spacing=None: ...,
    "solve_div_curl": lambda mu, gamma, *, spacing=None, boundary="slide": ...,
    "flow": lambda v, mu, *, steps=10, integrator="rk4", inverse=False, points=None: ...,
    "moving_mesh": lambda mu, gamma, *, spacing=None, steps=10, integrator="rk4", boundary="slide": ...,
    "warp": lambda image, displacement, *, mode="linear": ...,
    "blur": lambda image, sigma: ...,
    "lncc": lambda a, b, sigma: ...,
    "count_folds": lambda displacement: ...,
}
SIGNATURES = {
    **{f"mmkernels:{name}": signature for name, signature in OPERATOR_SIGNATURES.items()},
    **{f"mmkernels.reference:{name}": signature for name, signature in OPERATOR_SIGNATURES.items()},
    "mmkernels:monitor": lambda raw, *, bounds=(0.2, 8.0), scaling="centered", activation="sigmoid": ...,
    "mmkernels:compose": lambda first, second: ...,
    "mmkernels:to_grid": lambda displacement: ...,
    "mmkernels:divergence": lambda v: ...,
    "mmkernels:curl": lambda v, *, spacing=None: ...,
    "mmkernels:jacobian_determinant": lambda displacement: ...,
    "mmkernels:MovingMesh.channels": lambda self, dimension: ...,
    "mmkernels:MovingMesh.fields": lambda self, raw, *, spacing=None: ...,
    "mmkernels:MovingMesh.forward": lambda self, raw, *, spacing=None: ...,
    # These five take `**options`, so the tests below check their keywords by calling them.
    "mmreg:register": lambda fixed, moving, spacing=None: ...,
    "mmreg:register_batch": lambda fixed, moving, spacing=None: ...,
    "mmreg:track": lambda study, labels=None: ...,
    "mmreg:train": lambda data, out: ...,
    "mmreg.evaluation:evaluate": lambda folder: ...,
    "mmreg:load": lambda folder: ...,
    "mmreg:read_image": lambda path, *, frame=None, labels=False, series=None: ...,
    "mmreg:read_cine": lambda path, *, series=None: ...,
    "mmreg:Result.warp": lambda self, image, *, inverse=False: ...,
    "mmreg:Result.warp_labels": lambda self, labels, *, inverse=False: ...,
    "mmreg:Result.warp_points": lambda self, points, *, inverse=False: ...,
    "mmreg:Result.jacobian_determinant": lambda self, *, inverse=False: ...,
    "mmreg:Result.inverse_consistency": lambda self: ...,
    "mmreg:Result.summary": lambda self: ...,
    "mmreg:Result.save": (
        lambda self, folder, *, labels=None, outputs=None, picture=True, compress=True, overwrite=False: ...
    ),
    "mmreg:Tracking.summary": lambda self: ...,
    "mmreg:Tracking.save": lambda self, path, *, outputs=None, compress=True, overwrite=False: ...,
    "mmreg.phantom:Phantom": (
        lambda shape=(128, 128), spacing=None, *, frames=20, noise=0.0, seed=0, heart=None: ...
    ),
    "mmreg.phantom:Phantom.image": lambda self, frame: ...,
    "mmreg.phantom:Phantom.labels": lambda self, frame: ...,
    "mmreg.phantom:Phantom.displacement": lambda self, fixed, moving: ...,
    "mmreg.phantom:Phantom.volumes": lambda self, frame: ...,
    "mmreg.phantom:Phantom.strains": lambda self, frame: ...,
    "mmreg.metrics:dice": lambda a, b: ...,
    "mmreg.metrics:hausdorff": lambda a, b, spacing=None: ...,
    "mmreg.metrics:mean_squared_error": lambda a, b: ...,
    "mmreg.metrics:endpoint_error": lambda a, b, spacing: ...,
}
EXPORTED_NAMES = {
    "mmreg": "Result Settings Tracking load read_cine read_image register register_batch track train",
    "mmkernels": "Flow MovingMesh SolveDivCurl SolvePoisson blur compose count_folds curl divergence flow "
    "jacobian_determinant lncc monitor moving_mesh reference solve_div_curl solve_poisson to_grid warp",
}

# Together these give all 25 settings a value other than the default.
DIRECT_SETTINGS = {
    "loss": "mse",
    "window": 7.0,
    "smoothness": 8.0,
    "wavelength": 20.0,
    "rotation": 0.4,
    "bounds": (0.2, 8.0),
    "activation": "cubic",
    "scaling": "balanced",
    "boundary": "dirichlet",
    "integrator": "euler",
    "steps": 4,
    "rate": 2.0,
    "levels": ((8.0, 3, 2, 6.0),),
    "refit": "never",
}
SIREN_SETTINGS = {
    "method": "siren",
    "preset": "thesis",
    "output": "velocity",
    "limit": 5.0,
    "smoothing": 3.0,
    "width": 8,
    "depth": 1,
    "frequency": 5.0,
    "levels": ((8.0, 2, 2, 6.0),),
}
UNET_SETTINGS = {"method": "unet", "weights": "2d.safetensors", "refine": 2, "slices": True}
SETTING_CHOICES = {
    "method": ["direct", "unet", "siren"],
    "preset": ["paper", "thesis"],
    "loss": ["mse+lncc", "mse", "lncc", "ncc"],
    "activation": ["sigmoid", "cubic"],
    "scaling": ["once", "balanced", "iterative", "none"],
    "boundary": ["slide", "dirichlet"],
    "integrator": ["rk4", "euler"],
    "refit": ["auto", "never"],
}


@pytest.fixture(scope="module")
def stack_phantom() -> Phantom:
    return Phantom((4, 16, 16), (20, 7, 7), frames=3)


@pytest.fixture(scope="module")
def plane_phantom() -> Phantom:
    return Phantom((24, 28), (5, 4))


def render_pair(phantom: Phantom) -> tuple[np.ndarray, np.ndarray]:
    return phantom.image(0), phantom.image(phantom.es_frame)


def make_random_field(channel_count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(channel_count)
    return torch.randn(1, channel_count, 12, 14, generator=generator, device="cpu")


@pytest.mark.parametrize("package_name", EXPORTED_NAMES)
def test_package_exports_released_names(package_name):
    package = resolve_name(package_name)
    for name in EXPORTED_NAMES[package_name].split():
        assert name in package.__all__
        assert hasattr(package, name)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_accepts_released_calls(name):
    actual = inspect.signature(resolve_name(name))
    released = inspect.signature(SIGNATURES[name]).parameters.values()
    for index, parameter in enumerate(released):
        assert parameter.name in actual.parameters
        actual_parameter = actual.parameters[parameter.name]
        assert actual_parameter.kind in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD)
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            assert list(actual.parameters).index(parameter.name) == index
        if parameter.default is not parameter.empty:
            assert actual_parameter.default == parameter.default
    # This raises TypeError if a required parameter was added.
    actual.bind(**{parameter.name: None for parameter in released if parameter.default is parameter.empty})


# mmreg


@pytest.mark.parametrize("name", SETTING_CHOICES)
def test_settings_accept_released_choices(name):
    for choice in SETTING_CHOICES[name]:
        assert getattr(mmreg.Settings(**{name: choice}), name) == choice


@pytest.mark.parametrize(
    "settings", [DIRECT_SETTINGS, SIREN_SETTINGS, UNET_SETTINGS], ids=["direct", "siren", "unet"]
)
def test_register_and_register_batch_accept_settings(golden_directory, stack_phantom, monkeypatch, settings):
    monkeypatch.chdir(golden_directory / "weights")
    fixed, moving = render_pair(stack_phantom)
    single = mmreg.register(fixed, moving, stack_phantom.spacing, device="cpu", **settings)
    (batched,) = mmreg.register_batch([fixed], [moving], stack_phantom.spacing, device="cpu", **settings)
    for actual in mmreg.Settings(**settings), single.settings, batched.settings:
        assert isinstance(actual, mmreg.Settings)
        assert {name: getattr(actual, name) for name in settings} == settings


def test_register_and_register_batch_accept_mask_and_progress(plane_phantom):
    fixed, moving = render_pair(plane_phantom)
    mask = plane_phantom.labels(0) > 0
    options = {"spacing": plane_phantom.spacing, "device": "cpu"}
    fractions = []
    batch_fractions = []

    single = mmreg.register(fixed, moving, mask=mask, progress=fractions.append, **options)
    masked, unmasked = mmreg.register_batch(
        np.stack([fixed, fixed]),
        np.stack([moving, moving]),
        mask=[mask, None],
        progress=batch_fractions.append,
        **options,
    )
    assert masked.loss_before == pytest.approx(single.loss_before, abs=1e-5)
    assert masked.loss_before != pytest.approx(unmasked.loss_before, abs=1e-3)
    assert fractions[-1] == batch_fractions[-1] == pytest.approx(1)


def test_register_raises_value_error_that_names_argument(plane_phantom):
    with pytest.raises(ValueError, match="spacing"):
        mmreg.register(*render_pair(plane_phantom), (1, -1), device="cpu")


def test_result_has_released_members(plane_phantom):
    fixed, moving = render_pair(plane_phantom)
    result = mmreg.register(fixed, moving, plane_phantom.spacing, device="cpu")

    assert isinstance(result, mmreg.Result)
    assert result.settings.method == "direct"
    assert result.forward.shape == result.inverse.shape == (2, *fixed.shape)
    assert result.jacobian_determinant().shape == result.inverse_consistency().shape == fixed.shape
    assert result.loss_after < result.loss_before
    assert result.seconds > 0
    assert result.device == "cpu"
    assert result.non_finite_voxels == 0
    assert list(result.repairs) == [result.repair]
    assert result.summary()["loss_after"] == result.loss_after
    for warp, array in [
        (result.warp, moving),
        (result.warp_labels, plane_phantom.labels(0)),
        (result.warp_points, np.array([[10.0, 12.0]])),
    ]:
        assert isinstance(warp(array), np.ndarray)
        assert isinstance(warp(torch.from_numpy(array)), torch.Tensor)
        assert warp(array).shape == array.shape


def test_read_image_returns_data_and_spacing_in_array_order(golden_directory):
    nibabel = pytest.importorskip("nibabel")
    path = golden_directory / "inputs/cines/stack.nii.gz"
    nifti = nibabel.load(path)
    image = mmreg.read_image(path, frame=1)
    assert np.array_equal(image.data, nifti.dataobj[..., 1].T)
    assert_allclose(image.grid.spacing, nifti.header.get_zooms()[2::-1], rtol=1e-6)


def test_track_accepts_released_keywords_and_returns_tracking(stack_phantom, tmp_path):
    pytest.importorskip("nibabel")
    frames = np.stack([stack_phantom.image(frame) for frame in range(stack_phantom.frames)])
    structures = {"lv": 3, "myocardium": 2, "rv": 1}
    fractions = []
    tracking = mmreg.track(
        frames,
        stack_phantom.labels(2),
        frame=2,
        structures=structures,
        series=None,
        spacing=stack_phantom.spacing,
        view="short",
        systole_slices=(1, 3),
        whole_image=True,
        slices=True,
        device="cpu",
        progress=fractions.append,
        **DIRECT_SETTINGS,
    )
    assert isinstance(tracking, mmreg.Tracking)
    assert fractions[-1] == pytest.approx(1)
    assert tracking.labels.shape == frames.shape
    assert [len(tracking.volumes[name]) for name in structures] == [len(frames)] * len(structures)
    assert tracking.summary()["ef_percent"] > 0

    tracking.save(tmp_path / "output", outputs=["labels"], compress=False)
    record = json.loads((tmp_path / "output/summary.json").read_text(encoding="utf-8"))
    assert record["files"] == ["labels.nii"]
    assert record["labelled_frames"] == [2]
    assert record["systole_slices"] == [1, 3]
    assert record["settings"].items() >= json.loads(json.dumps(DIRECT_SETTINGS | {"slices": True})).items()


def test_train_accepts_released_keywords_and_returns_curve(golden_directory, tmp_path):
    pytest.importorskip("nibabel")
    training_options = {
        "updates": 2,
        "batch": 1,
        "learning_rate": 0.01,
        "optimiser": "adam",
        "label_weight": 0.2,
        "roughness_weight": 0.1,
        "augmentation": "none",
        "network": "published",
        "filters": 0.1,
        "voxel": 6.0,
        "crop": 90.0,
        "held_out": 0.5,
        "validate_every": 1,
        "phantoms": 0,
        "seed": 3,
    }
    output = tmp_path / "weights.safetensors"
    fractions = []
    reported_records = []
    curve = mmreg.train(
        [golden_directory / "inputs/patients"],
        output,
        dimension=2,
        device="cpu",
        overwrite=True,
        init_method="env://",
        progress=fractions.append,
        report=reported_records.append,
        loss="mse",
        **training_options,
    )
    assert [record.update for record in curve] == [1, 2]
    for name in "training_loss", "validation_loss", "seconds", "cpu_seconds":
        assert getattr(curve[-1], name) > 0
    assert reported_records == curve
    assert fractions[-1] == pytest.approx(1)
    with safe_open(output, "np") as file:
        header = json.loads(file.metadata()["mmreg"])
    assert header["training"]["recipe"].items() >= training_options.items()
    assert header["settings"]["loss"] == "mse"


def test_evaluate_accepts_released_keywords(golden_directory):
    pytest.importorskip("nibabel")
    patients = golden_directory / "inputs/patients"
    fractions = []
    evaluate(patients, dimension=3, device="cpu", progress=fractions.append, **DIRECT_SETTINGS)
    assert fractions == pytest.approx([0.5, 1])  # one volume for each of two patients
    with pytest.raises(ValueError, match="smoothness"):
        evaluate(patients, device="cpu", smoothness=-1)


def test_phantom_has_released_members():
    heart = Heart(
        radius=25,
        length=80,
        wall=10,
        rv_width=20,
        ejection_fraction=0.45,
        rv_ejection_fraction=0.4,
        shortening=0.1,
        twist=(-5, 8),
        orientation=180,
    )
    shape = (6, 24, 28)
    phantom = Phantom(shape, (20, 6, 5), frames=10, noise=0.02, heart=heart)
    es_frame = phantom.es_frame

    assert phantom.spacing == (20, 6, 5)
    assert phantom.image(es_frame).shape == phantom.labels(es_frame).shape == shape
    assert set(np.unique(phantom.labels(0))) == {0, 1, 2, 3}
    assert phantom.displacement(0, es_frame).shape == (3, *shape)
    assert 1 - phantom.volumes(es_frame)[3] / phantom.volumes(0)[3] == pytest.approx(0.45)
    assert phantom.strains(es_frame)["circumferential"] < 0 < phantom.strains(es_frame)["radial"]


def test_metrics_match_closed_forms():
    square = np.zeros((8, 8), bool)
    square[1:5, 1:5] = True
    shifted = np.roll(square, 2, axis=1)
    assert dice(square, shifted) == pytest.approx(0.5)
    assert hausdorff(square, shifted, (1.0, 1.5)) == pytest.approx(3)
    assert mean_squared_error(square.astype(float), shifted.astype(float)) == pytest.approx(16 / 64)
    assert_allclose(endpoint_error(np.ones((2, 8, 8)), np.zeros((2, 8, 8)), (3.0, 4.0)), np.full((8, 8), 5))


# mmkernels


def test_moving_mesh_module_has_released_defaults_with_balanced_scaling():
    raw = make_random_field(2)
    mesh = mmkernels.MovingMesh(scaling="balanced")
    smoothed = mmkernels.blur(raw, 2.0)
    mu = mmkernels.monitor(smoothed[:, :1], scaling="balanced")
    gamma = smoothed[:, 1:]
    for module in (mesh, mmkernels.MovingMesh()):
        assert [module.channels(2), module.channels(3)] == [2, 4]
    assert_close(mesh.fields(raw), (mu, gamma))
    assert_close(mesh(raw), mmkernels.moving_mesh(mu, gamma))


def test_moving_mesh_module_accepts_released_keywords():
    monitor_options = {"bounds": (0.3, 4.0), "scaling": "once", "activation": "sigmoid"}
    mesh_options = {"spacing": (2.0, 1.0), "steps": 3, "integrator": "euler", "boundary": "dirichlet"}
    mesh = mmkernels.MovingMesh(
        smoothing=3.0, rotation="velocity", limit=0.5, **monitor_options, **mesh_options
    )
    raw = make_random_field(mesh.channels(2))

    smoothed = mmkernels.blur(raw, (1.5, 3.0))
    mu = mmkernels.monitor(smoothed[:, :1], **monitor_options)
    gamma = mmkernels.curl(0.5 * torch.tanh(smoothed[:, 1:] / 0.5), spacing=(2.0, 1.0))
    assert_close(mesh.fields(raw), (mu, gamma))
    assert_close(mesh(raw), mmkernels.moving_mesh(mu, gamma, **mesh_options))


def test_autograd_functions_take_released_positional_arguments():
    mu, gamma = mmkernels.MovingMesh().fields(make_random_field(2))
    spacing = (2.0, 1.0)
    assert_close(
        mmkernels.SolvePoisson.apply(gamma, spacing), mmkernels.solve_poisson(gamma, spacing=spacing)
    )

    v = mmkernels.SolveDivCurl.apply(mu, gamma, spacing, "dirichlet")
    assert_close(v, mmkernels.solve_div_curl(mu, gamma, spacing=spacing, boundary="dirichlet"))

    points = torch.tensor([[[3.5, 4.25], [7.0, 9.5]]])
    displacement, trajectory = mmkernels.Flow.apply(v, mu, 3, "euler", True, points)
    assert_close(
        displacement, mmkernels.flow(v, mu, steps=3, integrator="euler", inverse=True, points=points)
    )
    assert trajectory.numel() == 0

    both_directions, _ = mmkernels.Flow.apply(v, mu, 3, "rk4", None, None)
    expected = [mmkernels.flow(v, mu, steps=3, inverse=inverse) for inverse in (False, True)]
    assert_close(both_directions, torch.cat(expected, 1))


def test_kept_by_takes_graph():
    pytest.importorskip("cupy")
    pytest.importorskip("triton")
    from mmkernels.backends.cuda import kept_by

    assert list(inspect.signature(kept_by).parameters) == ["graph"]
