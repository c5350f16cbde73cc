"""Batches of several geometries. A GPU gets them by default, and a CPU here."""

import numpy as np
import pytest
import torch

import mmkernels
import mmreg
from mmreg.config.settings import Settings
from mmreg.io.datasets import find_patients
from mmreg.phantom import Phantom
from mmreg.registration import groups
from mmreg.registration.stacks import read_pairs
from mmreg.solver import moving_mesh_stage

# The coarsest pixels are at full resolution on the last level, and the others are not.
PLANES = [((44, 52), (2.6, 2.4)), ((64, 60), (1.5, 1.5)), ((44, 52), (2.2, 2.2)), ((64, 60), (1.5, 1.5))]
STACKS = [((6, 30, 34), (10.0, 3.0, 3.0)), ((7, 32, 30), (8.0, 3.2, 3.2)), ((6, 30, 34), (9.0, 3.3, 3.3))]


@pytest.fixture
def batch_lattices(monkeypatch):
    """Mix geometries on any device, and return a list that receives the lattice of each group."""
    lattices = []
    register_tensors = groups.register_tensors

    def record_lattice(fixed, moving, lattice, *arguments, **options):
        lattices.append(lattice)
        return register_tensors(fixed, moving, lattice, *arguments, **options)

    monkeypatch.setattr(groups, "should_mix_geometries", lambda lattice, device: True)
    monkeypatch.setattr(groups, "register_tensors", record_lattice)
    return lattices


def make_pairs(geometries):
    phantoms = [Phantom(shape, spacing, noise=0.02) for shape, spacing in geometries]
    return (
        [x.image(0) for x in phantoms],
        [x.image(3 + k) for k, x in enumerate(phantoms)],
        [x.spacing for x in phantoms],
    )


def assert_equal_to_separate_fits(results, pairs, masks=None, **options):
    for index, (result, *pair) in enumerate(zip(results, *pairs, strict=True)):
        expected = mmreg.register(*pair, mask=masks and masks[index], **options)
        for actual_field, expected_field in (
            (result.forward, expected.forward),
            (result.inverse, expected.inverse),
        ):
            assert actual_field.shape == expected_field.shape
            assert actual_field.is_contiguous()
            assert (actual_field - expected_field).square().mean().sqrt() < 0.01 < expected_field.std()
        assert result.loss_after == pytest.approx(expected.loss_after, abs=1e-4)
        assert result.similarity_after == pytest.approx(expected.similarity_after, abs=1e-3)
        assert result.repairs == expected.repairs


@pytest.mark.filterwarnings("ignore:.*probably failed")
@pytest.mark.parametrize(
    ("geometries", "options"),
    [
        (PLANES, {}),
        (PLANES, {"loss": "ncc"}),
        (PLANES, {"loss": "mi+mind"}),
        (STACKS, {}),
        (STACKS[:2], {"slices": True}),
    ],
    ids=["2d", "ncc", "mi+mind", "3d", "slices"],
)
def test_mixed_batch_equals_separate_fits(device, batch_lattices, geometries, options):
    pairs = make_pairs(geometries)
    options = options | {"device": device}
    results = mmreg.register_batch(*pairs, **options)
    assert len(batch_lattices) <= 3  # the others measure and fit the aligned pairs without their global maps
    assert len(batch_lattices[0].geometries.values) == len(set(geometries))
    assert_equal_to_separate_fits(results, pairs, **options)


@pytest.mark.filterwarnings("ignore:.*probably failed")
@pytest.mark.parametrize("geometries", [PLANES, STACKS], ids=["2d", "3d"])
def test_mixed_batch_repairs_folds_as_separate_fits_do(batch_lattices, monkeypatch, geometries):
    # An exaggerated displacement folds, without the chaotic fit that a high learning rate would give.
    integrate = moving_mesh_stage.integrate_fields
    monkeypatch.setattr(moving_mesh_stage, "integrate_fields", lambda *arguments: 1.6 * integrate(*arguments))
    pairs = make_pairs(geometries)
    options = {"refit": "never", "alignment": "none", "device": "cpu"}
    results = mmreg.register_batch(*pairs, **options)
    assert len(batch_lattices) == 1
    assert any(result.repair for result in results)
    assert not any(mmkernels.count_folds(result.inverse[None]) for result in results)
    assert_equal_to_separate_fits(results, pairs, **options)


@pytest.mark.filterwarnings("ignore:.*probably failed")
@pytest.mark.parametrize("refine", [0, 3])
def test_mixed_unet_batch_equals_separate_fits(device, batch_lattices, refine):
    pairs = make_pairs(PLANES)
    options = {"method": "unet", "refine": refine, "alignment": "none", "device": device}
    results = mmreg.register_batch(*pairs, **options)
    assert len(batch_lattices) == 1
    assert_equal_to_separate_fits(results, pairs, **options)


def test_mixed_batch_keeps_masks_when_it_is_split(batch_lattices, monkeypatch):
    monkeypatch.setattr("mmreg.solver.batching._choose_batch_size", lambda *_: 3)
    pairs = make_pairs(PLANES)
    masks = [None, *(np.indices(x.shape)[0] > 20 for x in pairs[0][1:])]
    results = mmreg.register_batch(*pairs, mask=masks, device="cpu")
    assert_equal_to_separate_fits(results, pairs, masks, device="cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": lambda u: u.square().flatten(1).mean(1)},
        {"boundary": "dirichlet"},
        {"scaling": "balanced"},
    ],
    ids=["penalty", "boundary", "scaling"],
)
@pytest.mark.filterwarnings("ignore:.*probably failed")
def test_unsupported_settings_get_one_geometry_at_a_time(batch_lattices, options):
    mmreg.register_batch(
        *make_pairs(PLANES), levels=[(8, 1, 1, 8)], device="cpu", alignment="none", **options
    )
    assert [lattice.geometries for lattice in batch_lattices] == [None] * 3


@pytest.mark.parametrize(("dimension", "max_batch_count"), [(3, 6), (2, 3)])
def test_acdc_training_patients_make_few_gpu_batches(data_directory, dimension, max_batch_count):
    patients = find_patients(data_directory / "acdc/train")
    rows = [
        (x.fixed, x.moving, None, x.spacing) for patient in patients for x in patient.read_pairs(dimension)
    ]
    geometries = list(groups._find_geometries(read_pairs(rows), Settings(), None, None))
    batches = list(groups._group_geometries(geometries, torch.device("cuda")))
    assert len(patients) == 59
    assert sum(x.item_count for batch in batches for x in batch) == len(rows)
    assert len(batches) <= max_batch_count < len(geometries)
