import json
import warnings

import numpy as np
import pytest
from scipy import ndimage

import mmreg


def make_texture(shape, seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).random(shape), 1)


@pytest.mark.parametrize(
    ("shape", "spacing", "options"),
    [((48, 56), (3, 3), {}), ((6, 40, 44), (12, 3, 3.5), {}), ((6, 40, 44), (12, 3, 3.5), {"slices": True})],
)
def test_good_fit_has_no_flag_and_a_higher_similarity(make_heart_pair, shape, spacing, options):
    pair = make_heart_pair(shape, spacing)
    with warnings.catch_warnings(action="error"):
        result = mmreg.register(pair.fixed, pair.moving, spacing, **options)
    assert result.flags == ()
    assert result.describe_flags() == ""
    assert result.similarity_before < 0.9 < result.similarity_after <= 1


@pytest.mark.parametrize("value", [None, 0.0])
def test_identical_images_have_similarity_one_and_no_flag(make_heart_pair, value):
    image = make_heart_pair().fixed if value is None else np.full((20, 20), value)
    result = mmreg.register(image, image, 3)
    assert (result.similarity_before, result.similarity_after) == pytest.approx((1, 1), abs=1e-4)
    assert result.flags == ()


@pytest.mark.parametrize("case", ["unrelated", "inverted", "constant"])
def test_failed_fit_is_flagged_with_a_warning(make_heart_pair, tmp_path, case):
    pair = make_heart_pair()
    images = {"unrelated": make_texture((48, 56), 0), "inverted": -pair.moving, "constant": 0 * pair.moving}
    loss = "mse+lncc" if case == "inverted" else None
    with pytest.warns(UserWarning, match="probably failed.*poor_match") as caught:
        result = mmreg.register(pair.fixed, images[case], pair.spacing, loss=loss)
    assert [warning.filename for warning in caught] == [__file__]
    assert "poor_match" in result.flags

    pytest.importorskip("nibabel")
    result.save(tmp_path, outputs=["fields"])
    assert json.loads((tmp_path / "result.json").read_text())["flags"] == list(result.flags)
    assert mmreg.load(tmp_path).flags == result.flags


def test_fit_that_does_not_move_is_flagged(make_heart_pair):
    pair = make_heart_pair()
    with pytest.warns(UserWarning, match="no better than before"):
        result = mmreg.register(pair.fixed, pair.moving, pair.spacing, rate=1e-6, refit="never")
    assert "no_improvement" in result.flags


def test_similarity_ignores_voxels_outside_the_mask(make_heart_pair):
    pair = make_heart_pair()
    mask = np.zeros((48, 56), bool)
    mask[:, :32] = True
    result = mmreg.register(pair.fixed, np.where(mask, pair.fixed, make_texture((48, 56), 0)), 3, mask=mask)
    assert result.similarity_before == pytest.approx(1, abs=1e-4)


def test_batch_warns_once_and_names_the_first_flagged_pair(make_heart_pair):
    pair = make_heart_pair()
    moving = [pair.moving, make_texture((48, 56), 0), make_texture((48, 56), 1)]
    with pytest.warns(UserWarning, match="2 of 3 results have flags. For pair 1") as caught:
        results = mmreg.register_batch([pair.fixed] * 3, moving, pair.spacing)
    assert len(caught) == 1
    assert [bool(result.flags) for result in results] == [False, True, True]
