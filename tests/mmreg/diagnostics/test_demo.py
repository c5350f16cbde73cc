import re
from functools import cache

import numpy as np
import pytest
from matplotlib.image import imread

import mmreg
from mmreg.core.errors import InputError
from mmreg.core.labels import MYOCARDIUM
from mmreg.diagnostics.demo import make_phantom_pair, run_pair_demo
from mmreg.evaluation import score_pair, summarize_scores
from mmreg.metrics import endpoint_error
from mmreg.phantom import Phantom

STACK_SHAPE = (12, 96, 96)  # 10 mm slices


@cache
def register_phantom(shape, device):
    phantom = Phantom(shape, noise=0.02, seed=1)
    pair = make_phantom_pair(phantom)
    return phantom, pair, mmreg.register(pair.fixed, pair.moving, pair.spacing, device=device)


@pytest.mark.parametrize("shape", [(128, 128), STACK_SHAPE], ids=["2d", "3d"])
def test_register_recovers_in_plane_phantom_motion_in_both_directions(device, shape):
    phantom, forward_pair, result = register_phantom(shape, device)
    directions = [
        (forward_pair, result.forward, phantom.displacement(0, phantom.es_frame)),
        (forward_pair.swap_images(), result.inverse, phantom.displacement(phantom.es_frame, 0)),
    ]
    for pair, field, true_field in directions:
        actual = field.cpu().numpy()[-2:]
        expected = true_field[-2:]
        myocardium = pair.fixed_labels == MYOCARDIUM
        error_mm = endpoint_error(actual, expected, pair.spacing[-2:])[myocardium].mean()
        motion_mm = endpoint_error(np.zeros_like(expected), expected, pair.spacing[-2:])[myocardium].mean()
        summary = summarize_scores([score_pair(pair, field)])
        assert error_mm < motion_mm / 3
        assert summary["dice"] > 0.9
        assert summary["folded"] == 0


def test_register_recovers_over_half_of_basal_descent_through_thick_slices(device):
    phantom, pair, result = register_phantom(STACK_SHAPE, device)
    myocardium = pair.fixed_labels == MYOCARDIUM
    basal_index = np.flatnonzero(myocardium.any((1, 2)))[0]

    def compute_descent(field):
        """Return the mean through-plane displacement of the basal myocardium, in slices."""
        return field[0, basal_index][myocardium[basal_index]].mean()

    true_descent = compute_descent(phantom.displacement(0, phantom.es_frame))
    descent = compute_descent(result.forward.cpu().numpy())
    assert true_descent > 1
    assert 0.5 * true_descent < descent < 1.5 * true_descent


def test_run_pair_demo_reports_smaller_error_and_replaces_only_its_figure(tmp_path):
    output_directory = tmp_path / "new" / "demo"
    figure_path = output_directory / "demo.png"
    run_pair_demo(output_directory)
    (output_directory / "notes.txt").write_text("unrelated")
    inode = figure_path.stat().st_ino
    report = run_pair_demo(output_directory)
    table = np.array(re.findall(r"(?m)  ([\d.]+) +([\d.]+)$", report), float)
    (error_before, error_after), (dice_before, dice_after), (_, folds_after) = table
    assert error_after < error_before / 3
    assert dice_before < 0.7 < 0.9 < dice_after
    assert folds_after == 0
    assert str(figure_path) in report
    assert imread(figure_path).std() > 0.1
    assert figure_path.stat().st_ino != inode
    assert (output_directory / "notes.txt").read_text() == "unrelated"


def test_run_pair_demo_rejects_invalid_dimension(tmp_path):
    with pytest.raises(InputError, match="dimension must be 2 or 3"):
        run_pair_demo(tmp_path, dimension=1)


def test_run_pair_demo_keeps_a_file_of_the_user(tmp_path):
    (tmp_path / "demo.png").write_text("user")
    with pytest.raises(FileExistsError, match="is kept"):
        run_pair_demo(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user"]
