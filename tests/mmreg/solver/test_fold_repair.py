from dataclasses import replace

import pytest
import torch

import mmkernels
from mmreg.config.settings import Settings
from mmreg.core.interpolation import make_grid_points
from mmreg.core.lattice import Lattice
from mmreg.solver.fold_repair import STEP_COUNT_FACTOR, repair_folds
from mmreg.solver.objective import integrate_fields
from mmreg.solver.resolve import resolve_settings

CONFIG = resolve_settings(Settings(smoothness=6), 2).moving_mesh.deformation


def integrate(fields, lattice, step_count):
    return integrate_fields(fields, lattice, lattice, step_count, CONFIG)


def make_noise_fields(shape, amplitudes, device):
    """Return fields with μ = 1 and white noise for γ, one pair for each of `amplitudes`."""
    fields = torch.randn(
        len(amplitudes), 2 * len(shape) - 2, *shape, generator=torch.Generator().manual_seed(0)
    )
    fields[:, 0] = 0
    return (fields * torch.tensor(amplitudes).view(-1, *[1] * (1 + len(shape)))).to(device)


@pytest.mark.parametrize("shape", [(40, 40), (8, 24, 24)], ids=["2d", "3d"])
def test_repair_changes_only_folded_pairs_and_as_reported(device, shape):
    lattice = Lattice(shape, (1.0,) * len(shape))
    fields = make_noise_fields(shape, [0.01, 5.0, 1000.0], device)
    displacement, repairs = repair_folds(fields, integrate, lattice, CONFIG)
    assert repairs[0] is None
    assert repairs[1].scale == 1 > repairs[2].scale
    assert not any(mmkernels.count_folds(field).any() for field in displacement.chunk(2, 1))
    for index, repair in enumerate(repairs):
        expected_fields = fields[index : index + 1]
        if repair is not None:
            expected_fields = mmkernels.blur(expected_fields, repair.blur_mm) * repair.scale
        step_count = CONFIG.step_count * (1 if repair is None else STEP_COUNT_FACTOR)
        torch.testing.assert_close(displacement[index], integrate(expected_fields, lattice, step_count)[0])


def test_fold_of_the_integration_is_removed_by_more_steps_without_a_repair(device):
    lattice = Lattice((41, 41), (1.0, 1.0))
    radius = (make_grid_points(lattice.shape, device) - 20).norm(dim=0)
    mu = mmkernels.monitor(-5 * torch.exp(-((radius / 8) ** 2))[None, None], bounds=(0.02, 4), scaling="once")
    fields = torch.cat([mu - 1, 0 * mu], 1)
    assert mmkernels.count_folds(integrate(fields, lattice, 1).view(2, 2, 41, 41)).any()
    displacement, repairs = repair_folds(fields, integrate, lattice, replace(CONFIG, step_count=1))
    assert repairs == [None]
    assert torch.equal(displacement, integrate(fields, lattice, STEP_COUNT_FACTOR))


@pytest.mark.parametrize("axis", [0, 2])
def test_repair_blurs_a_thick_stack_only_near_its_folds(device, axis):
    spacing = [1.0, 1.0]
    spacing.insert(axis, 8.0)
    fields = make_noise_fields((12, 48, 48), [0.01], device)
    fields[0, 1 + axis, 3, 8:14, 8:14] *= 500
    fields = fields.movedim(2, 2 + axis).contiguous()
    lattice = Lattice.from_image(fields.shape[2:], spacing, 1.4)
    attempts = []

    def record_and_integrate(attempt, lattice, step_count):
        attempts.append(attempt.movedim(2 + axis, 2))
        return integrate_fields(attempt, lattice, lattice, step_count, CONFIG)

    displacement, (repair,) = repair_folds(fields, record_and_integrate, lattice, CONFIG)
    assert repair.local
    assert not any(mmkernels.count_folds(field).any() for field in displacement.chunk(2, 1))
    for distant_region in (..., slice(7, None), slice(None), slice(None)), (..., slice(32, None)):
        torch.testing.assert_close(attempts[-1][distant_region], attempts[0][distant_region])


def test_repair_rejects_non_finite_fields(device):
    lattice = Lattice((9, 9), (1.0, 1.0))
    with pytest.raises(FloatingPointError, match="not finite"):
        repair_folds(make_noise_fields((9, 9), [torch.nan], device), integrate, lattice, CONFIG)
