"""The experiments. Each result is cached in a JSON file, so that an interrupted run resumes."""

import json
import time
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

import mmreg
from mmreg.config.defaults import COMMON_DEFAULTS
from mmreg.config.presets import FULL_RESOLUTION
from mmreg.config.settings import Level, Settings
from mmreg.core.image_pairs import ImagePairs
from mmreg.core.normalization import normalize_pairs
from mmreg.io.atomic import write_file_atomically
from mmreg.io.datasets import find_patients
from mmreg.models.unet import run_network
from mmreg.solver.objective import integrate_fields
from mmreg.solver.problem import Problem
from mmreg.solver.resolve import resolve_settings
from mmreg.training.config import PUBLISHED_LEARNING_RATES, TrainingConfig, resolve_training_config
from mmreg.training.data import load_data
from mmreg.training.outputs import get_output_paths

from . import published
from .layers import LAYERS, LayerTrainer, apply_layer
from .poisson import measure_poisson_solver
from .scoring import score_method

THESIS_STEP_COUNT = 10  # time steps of the flow


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The size of the experiments, where it replaces that of the presets.

    Attributes:
        unet_options: Keywords of `mmreg.train`.
        unet_3d_updates: The number of updates of the 3D U-Net.
        siren_options: Fields of `Settings`.
        siren_voxel_size: That of the SIREN's mesh and of its loss, in millimetres.
        siren_iterations: The number of iterations for each pair.
        siren_uses_all_slices: Whether the SIREN registers every slice, or one of each patient.
        layer_updates: The number of updates with each of `LAYERS`.
    """

    unet_options: dict
    unet_3d_updates: int
    siren_options: dict
    siren_voxel_size: float
    siren_iterations: int
    siren_uses_all_slices: bool
    layer_updates: int


BUDGETS = {
    "small": Budget(
        unet_options={
            "updates": 1000,
            "validate_every": 250,
            "learning_rate": 1e-3,
            "filters": 0.5,
            "voxel": 2.5,
        },
        unet_3d_updates=300,
        siren_options={"width": 48, "rate": 2e-3},
        siren_voxel_size=2.5,
        siren_iterations=100,
        siren_uses_all_slices=False,
        layer_updates=600,
    ),
    "full": Budget(
        unet_options={},
        unet_3d_updates=50_000,
        siren_options={},
        siren_voxel_size=FULL_RESOLUTION,
        siren_iterations=500,
        siren_uses_all_slices=True,
        layer_updates=18_000,
    ),
}

# The options with which each of mmreg's departures from the thesis overrides its preset.
SINGLE_DEPARTURES = {
    "free-slip boundary": {"boundary": "slide"},
    "smoothing": {"smoothing": 2.0},
    "bounds and activation": {"bounds": COMMON_DEFAULTS["bounds"], "activation": "sigmoid"},
    "augmentation": {"augmentation": "all"},
}
COMBINED_DEPARTURES = {
    name: value for options in SINGLE_DEPARTURES.values() for name, value in options.items()
}
DEPARTURES = SINGLE_DEPARTURES | {
    "all of these": COMBINED_DEPARTURES,
    "all of these and local correlation": COMBINED_DEPARTURES | {"loss": "mse+lncc"},
}


class Dataset(NamedTuple):
    directory_name: str
    dimension: int


DATASETS = {
    "Sunnybrook": Dataset("sunnybrook", 2),
    "ACDC 2D": Dataset("acdc", 2),
    "ACDC 3D": Dataset("acdc", 3),
}


class Experiments:
    """Runs the experiments on the scans in `data_directory`, and caches each result in `cache_directory`."""

    def __init__(self, data_directory, cache_directory, budget, device):
        self.data_directory = data_directory
        self.cache_directory = cache_directory
        self.budget = budget
        self.device = device
        # One thread's CPU time does not depend on the machine's other load.
        is_single_threaded = device.type == "cpu" and torch.get_num_threads() == 1
        self.clock = time.process_time if is_single_threaded else time.perf_counter
        torch.optim.Adam([torch.zeros(1)])  # its first call imports for seconds, which must not be timed

    def run_all(self):
        """Return the results of all experiments, as the page's template takes them."""
        run_cached = self._run_cached
        return {
            "poisson": run_cached("poisson", measure_poisson_solver, self.device, self.clock),
            "scalings": {key: self._run_scaling(*key) for key in published.FORWARD_SCORES},
            "paper": {
                name: run_cached(f"paper {name}", self._score_unet, dataset, preset="paper")
                for name, dataset in DATASETS.items()
            },
            "departures": {name: self._run_departure(name, options) for name, options in DEPARTURES.items()},
            "unet_at_thesis_rate": run_cached(
                "unet thesis rate",
                self._score_unet,
                preset="thesis",
                learning_rate=PUBLISHED_LEARNING_RATES["thesis"],
            ),
            "default_siren": run_cached("siren default", self._score_default_siren),
            "full_size_siren": run_cached("siren full size", self._time_full_size_siren),
            "layers": {
                name: run_cached(f"layer {name}", self._score_layer, layer) for name, layer in LAYERS.items()
            },
        }

    def sum_cpu_seconds(self):
        """Return the CPU time of all cached experiments."""
        return sum(
            json.loads(path.read_text())["cpu_seconds"] for path in self.cache_directory.glob("*.json")
        )

    def _run_cached(self, name, experiment, *arguments, **options):
        path = self.cache_directory / f"{name}.json"
        if not path.exists():
            print(name, flush=True)
            start_time = time.process_time()
            result = experiment(*arguments, **options)
            with write_file_atomically(path, overwrite=False) as staged_path:
                staged_path.write_text(json.dumps(result | {"cpu_seconds": time.process_time() - start_time}))
        return json.loads(path.read_text())

    def _run_scaling(self, method, step_count, scaling):
        experiment = self._score_unet if method == "unet" else self._score_siren
        name = f"{method} {step_count} {scaling}"
        return self._run_cached(name, experiment, preset="thesis", steps=step_count, scaling=scaling)

    def _run_departure(self, name, options):
        """Return the result of each method to which any of `options` applies."""
        results = {"unet": self._run_cached(f"unet {name}", self._score_unet, preset="thesis", **options)}
        if siren_options := {key: value for key, value in options.items() if key != "augmentation"}:
            results["siren"] = self._run_cached(
                f"siren {name}", self._score_siren, preset="thesis", **siren_options
            )
        return results

    def _score_unet(self, dataset=DATASETS["Sunnybrook"], **options):
        """Train a U-Net with these keywords of `mmreg.train`, and score it."""
        options = self.budget.unet_options | options
        if dataset.dimension == 3:
            update_count = self.budget.unet_3d_updates
            options |= {"updates": update_count, "validate_every": update_count // 4}
        paths = get_output_paths(self.cache_directory / "unet.safetensors")
        start_time = self.clock()
        mmreg.train(
            self.data_directory / dataset.directory_name / "train",
            paths.weights,
            dimension=dataset.dimension,
            device=self.device,
            overwrite=not paths.checkpoint.exists(),  # only the first uncached experiment can have left one
            **options,
        )
        training_seconds = self.clock() - start_time
        config = resolve_settings(Settings(method="unet", weights=paths.weights), dataset.dimension)
        scores = score_method(
            partial(self._register_without_repair, config), self._list_pairs(dataset), self.clock
        )
        return scores | {"training_seconds": training_seconds}

    def _score_siren(self, steps=THESIS_STEP_COUNT, **options):
        """Score a SIREN of the budget's size, with these fields of `Settings`."""
        budget = self.budget
        level = Level(budget.siren_voxel_size, budget.siren_iterations, steps, budget.siren_voxel_size)
        settings = Settings(method="siren", steps=steps, levels=[level], **budget.siren_options, **options)
        pairs = self._list_pairs(DATASETS["Sunnybrook"], all_slices=budget.siren_uses_all_slices)
        return score_method(
            partial(self._register_without_repair, resolve_settings(settings, 2)), pairs, self.clock
        )

    def _score_default_siren(self):
        """Score the SIREN as `mmreg.register` runs it by default."""

        def register_pair(pair):
            result = mmreg.register(pair.fixed, pair.moving, pair.spacing, method="siren", device=self.device)
            return torch.cat([result.forward, result.inverse])

        return score_method(register_pair, self._list_pairs(DATASETS["Sunnybrook"]), self.clock)

    def _time_full_size_siren(self):
        """Time an iteration of the thesis's SIREN, as the difference between runs of 4 and of 1."""
        pair = self._list_pairs(DATASETS["Sunnybrook"])[0]

        def measure_seconds(iteration_count):
            level = Level(FULL_RESOLUTION, iteration_count, THESIS_STEP_COUNT, FULL_RESOLUTION)
            config = resolve_settings(Settings(method="siren", preset="thesis", levels=[level]), 2)
            start_time = self.clock()
            self._register_without_repair(config, pair)
            return self.clock() - start_time

        measure_seconds(1)  # warms up
        return {"iteration_seconds": (measure_seconds(4) - measure_seconds(1)) / 3}

    def _score_layer(self, layer):
        """Train the default U-Net on ACDC's slices with `layer` as its output layer, and score it."""
        dataset = DATASETS["ACDC 2D"]
        config = resolve_training_config(
            TrainingConfig(updates=self.budget.layer_updates, label_weight=0.4), 2
        )
        registration = resolve_settings(Settings(method="unet"), 2, read_stored=False)
        data = load_data([self.data_directory / dataset.directory_name / "train"], 2, config)
        trainer = LayerTrainer(layer, data, 2, config, registration, self.device)
        start_time = self.clock()
        for _ in range(config.updates):
            trainer.run_update()
        update_seconds = (self.clock() - start_time) / config.updates

        @torch.inference_mode()
        def register_pair(pair):
            pairs = self._normalize_pair(registration, pair)
            output = run_network(trainer.network, pairs.images, pairs.lattice)
            return apply_layer(layer, output, pairs.lattice)[0].cpu()

        scores = score_method(register_pair, self._list_pairs(dataset), self.clock)
        return scores | {
            "update_seconds": update_seconds,
            "saved_megabytes": trainer.measure_saved_megabytes(),
        }

    @torch.inference_mode()
    def _register_without_repair(self, config, pair):
        """Return both displacements as the publications compute them: without a check for folds."""
        problem = Problem(self._normalize_pair(config, pair), config.moving_mesh, lambda: None)
        fields = config.moving_mesh.method.solve(problem).fields
        deformation = config.moving_mesh.deformation
        displacement = integrate_fields(
            fields, problem.domain, problem.pairs.lattice, deformation.step_count, deformation
        )
        return displacement[0].cpu()

    def _normalize_pair(self, config, pair):
        """Return a labelled pair's images as a batch of one on the device."""
        fixed, moving = (
            torch.tensor(image.astype(np.float32), device=self.device)[None]
            for image in (pair.fixed, pair.moving)
        )
        images, weights = normalize_pairs(fixed, moving, None)
        return ImagePairs(images, weights, config.make_lattice(pair.fixed.shape, pair.spacing))

    def _list_pairs(self, dataset, *, all_slices=True):
        """Return the validation pairs, or one for each patient, cycling through five slice levels."""
        directory = self.data_directory / dataset.directory_name / "validation"
        pairs_by_patient = _read_pairs_by_patient(directory, dataset.dimension)
        if all_slices:
            return [pair for pairs in pairs_by_patient for pair in pairs]
        return [
            pairs[int((index % 5 + 0.5) / 5 * len(pairs))] for index, pairs in enumerate(pairs_by_patient)
        ]


@cache
def _read_pairs_by_patient(directory, dimension):
    return [patient.read_pairs(dimension) for patient in find_patients(directory)]
