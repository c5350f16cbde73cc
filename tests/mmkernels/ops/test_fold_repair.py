import pytest
import torch

from mmkernels import blur, count_folds
from mmkernels.ops.fields import mark_folds
from mmkernels.ops.fold_repair import repair_folds


def test_repair_changes_only_neighborhood_of_fold(device, make_smooth_noise):
    displacement = 0.2 * make_smooth_noise((2, 2, 24, 24)).to(device)
    displacement[0, 0, 6, 6] = 3
    assert (count_folds(displacement) > 0).tolist() == [True, False]
    repaired = repair_folds(displacement, "slide", blur, mark_folds)
    assert not count_folds(repaired).any()
    assert torch.equal(repaired[1], displacement[1])
    assert torch.equal(repaired[0, :, 12:], displacement[0, :, 12:])


@pytest.mark.parametrize("boundary", ["slide", "dirichlet"])
@pytest.mark.parametrize("amplitude", [2, 1e3])
def test_repair_removes_any_fold_and_keeps_boundary_condition(amplitude, boundary, grid, make_smooth_noise):
    inner = amplitude * make_smooth_noise((3, len(grid), *grid))
    displacement = torch.nn.functional.pad(inner, [1, 1] * len(grid))
    assert count_folds(displacement).all()
    repaired = repair_folds(displacement, boundary, blur, mark_folds)
    assert not count_folds(repaired).any()
    for axis in range(len(grid)):
        faces = repaired.movedim(2 + axis, 0)[[0, -1]]
        assert not (faces[:, :, axis] if boundary == "slide" else faces).any()
