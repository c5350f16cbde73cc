"""`loss=callable` and `penalty=callable`, through `register`."""

import json

import numpy as np
import pytest
import torch

import mmreg
from mmreg.config.registry import LOSSES
from mmreg.core.labels import LV
from mmreg.evaluation import evaluate

GRIDS = {"2d": ((64, 72), (2.0, 2.0)), "3d": ((6, 40, 44), (12.0, 3.0, 3.5))}
each_grid = pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)


def compute_squared_error(warped, target):
    return (warped - target).square().flatten(1).mean(1)


def compute_small_penalty(displacement):
    return 1e-4 * displacement.square().flatten(1).mean(1)


CALLABLES = {"loss": compute_squared_error, "penalty": compute_small_penalty}


def compute_rms(field):
    return field.square().sum(0).mean().sqrt().item()


@each_grid
@pytest.mark.parametrize("name", LOSSES)
def test_every_registered_loss_improves_the_match(make_heart_pair, device, grid, name):
    pair = make_heart_pair(*grid)
    result = mmreg.register(pair.fixed, pair.moving, pair.spacing, loss=name, device=device)
    assert result.loss_after < result.loss_before
    assert (
        np.square(result.warp(pair.moving) - pair.fixed).mean()
        < np.square(pair.moving - pair.fixed).mean() / 2
    )


@each_grid
def test_callable_squared_error_equals_the_fused_one(make_heart_pair, device, grid):
    pair = make_heart_pair(*grid)
    actual, expected = (
        mmreg.register(pair.fixed, pair.moving, pair.spacing, loss=loss, device=device)
        for loss in (compute_squared_error, "mse")
    )
    assert compute_rms(actual.forward - expected.forward) < 0.01 < 0.5 < compute_rms(expected.forward)
    assert actual.loss_before == pytest.approx(expected.loss_before, rel=1e-4)
    assert actual.loss_after == pytest.approx(expected.loss_after, rel=1e-2)


def test_callable_squared_error_reaches_the_dice_of_mse_on_a_scan(data_directory):
    patient = min((data_directory / "acdc" / "train").iterdir())
    actual, expected = (
        evaluate(patient, loss=loss).as_dict()["total"]["after"]["forward"]["dice"]
        for loss in (compute_squared_error, "mse")
    )
    assert actual == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    "options", [{}, {"method": "unet"}, {"method": "siren", "levels": [(6, 60, 2, 3)]}], ids=str
)
def test_callable_loss_works_with_every_method_in_inference_mode(make_heart_pair, options):
    pair = make_heart_pair()
    cached_scales = {}
    feature_layer = torch.nn.Conv2d(1, 2, 1)
    torch.nn.init.ones_(feature_layer.weight)

    def compute_loss(warped, target):
        scale = cached_scales.setdefault(warped.shape, torch.ones_like(warped))
        return compute_squared_error(feature_layer(scale * warped), feature_layer(target))

    with torch.inference_mode():
        result = mmreg.register(
            pair.fixed, pair.moving, pair.spacing, loss=compute_loss, device="cpu", **options
        )
    assert result.loss_after < result.loss_before / 3
    assert feature_layer.weight.grad is None


def test_callable_loss_matches_inverted_contrast(make_heart_pair):
    pair = make_heart_pair(*GRIDS["2d"])
    result = mmreg.register(
        pair.fixed, -pair.moving, pair.spacing, loss=lambda a, b: compute_squared_error(1 - a, b)
    )
    expected = pair.fixed_labels == LV
    actual = result.warp_labels(pair.moving_labels) == LV
    assert (actual != expected).sum() < 0.1 * expected.sum()


def test_callable_loss_receives_zeros_outside_the_mask(make_heart_pair):
    pair = make_heart_pair()
    mask = np.zeros(pair.fixed.shape, bool)
    mask[:, :28] = True

    def compute_loss(warped, target):
        assert not torch.cat([warped, target])[..., -warped.shape[-1] // 3 :].any()
        return compute_squared_error(warped, target)

    assert mmreg.register(pair.fixed, pair.moving, pair.spacing, mask=mask, loss=compute_loss).forward.any()


@each_grid
def test_penalty_takes_the_forward_displacement_in_voxels_of_the_fixed_grid(make_heart_pair, device, grid):
    pair = make_heart_pair(*grid)
    landmark = tuple(n // 2 for n in pair.fixed.shape)
    expected = torch.tensor([0.3, -2.0, 1.5][-len(landmark) :])

    def compute_penalty(displacement):
        assert displacement.shape == (1, len(landmark), *pair.fixed.shape)
        return (displacement[:, :, *landmark] - expected.to(device)).square().sum(1)

    result = mmreg.register(
        pair.fixed, pair.fixed, pair.spacing, loss="mse", penalty=compute_penalty, device=device
    )
    torch.testing.assert_close(result.forward[:, *landmark], expected, rtol=0, atol=0.25)
    assert result.loss_before == pytest.approx(expected.square().sum().item())


def test_result_records_and_reloads_the_use_of_callables(make_heart_pair, tmp_path):
    pair = make_heart_pair()
    mmreg.register(pair.fixed, pair.moving, pair.spacing, **CALLABLES).save(tmp_path / "out", picture=False)
    record = json.loads((tmp_path / "out" / "result.json").read_text())
    assert (record["settings"]["loss"], record["has_penalty"]) == ("custom", True)
    loaded = mmreg.load(tmp_path / "out")
    assert loaded.has_penalty
    with pytest.raises(mmreg.InputError, match="pass that callable"):
        mmreg.register(pair.fixed, pair.moving, settings=loaded.settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"loss": lambda a, b: (a - b).square().mean()},
            r"loss must return one value per pair.*\(1,\), not \(\)",
        ),
        ({"loss": lambda a, b: 1.0}, "loss must return one value per pair.*not float"),
        ({"loss": lambda a, b: compute_squared_error(a.detach(), b)}, "loss must be differentiable"),
        ({"loss": lambda a, b: 1j * compute_squared_error(a, b)}, "loss must return real numbers"),
        ({"penalty": lambda u: u.square()}, "penalty must return one value per pair"),
        ({"penalty": lambda u: u.detach().flatten(1).sum(1)}, "penalty must be differentiable"),
        ({"penalty": 0.1}, "penalty must be a function"),
    ],
)
def test_invalid_callable_is_an_input_error(make_heart_pair, options, message):
    pair = make_heart_pair()
    with pytest.raises(mmreg.InputError, match=message):
        mmreg.register(pair.fixed, pair.moving, **options)


def test_nan_gradient_is_an_error_and_not_the_identity(make_heart_pair):
    pair = make_heart_pair()
    with pytest.raises(FloatingPointError, match="not finite"):
        mmreg.register(pair.fixed, pair.moving, penalty=lambda u: (u - 1).sqrt().flatten(1).sum(1))


@pytest.mark.parametrize("offset", [np.nan, np.inf])
@pytest.mark.parametrize("name", CALLABLES)
def test_non_finite_value_with_a_finite_gradient_is_an_error(make_heart_pair, name, offset):
    pair = make_heart_pair()
    options = {name: lambda *tensors: CALLABLES[name](*tensors) + offset}
    with pytest.raises(FloatingPointError, match=f"{name} returned a value that is not finite"):
        mmreg.register(pair.fixed, pair.moving, pair.spacing, levels=[(6, 2, 1, 4)], **options)


def test_float64_values_keep_their_precision(make_heart_pair, device):
    pair = make_heart_pair()
    offset = 1e7  # in float32 it would round the improvement away, and the result would be the identity

    def compute_penalty(displacement):
        assert displacement.dtype == torch.float32
        return compute_small_penalty(displacement).double()

    arguments = pair.fixed, pair.moving, pair.spacing
    expected = mmreg.register(*arguments, device=device, **CALLABLES)
    actual = mmreg.register(
        *arguments,
        device=device,
        loss=lambda a, b: compute_squared_error(a, b).double() + offset,
        penalty=compute_penalty,
    )
    assert compute_rms(actual.forward - expected.forward) < 0.01
    assert actual.loss_after - offset == pytest.approx(expected.loss_after, rel=1e-2)


def test_callables_treat_slices_and_batch_items_independently(make_heart_pair):
    volume = make_heart_pair(*GRIDS["3d"])
    mask = np.ones(volume.fixed.shape, bool)
    mask[..., 36:] = False
    options = {"device": "cpu", **CALLABLES}
    _, stacked = mmreg.register_batch(
        [volume.moving, volume.fixed],
        [volume.fixed, volume.moving],
        volume.spacing,
        mask=[None, mask],
        slices=True,
        **options,
    )
    single = mmreg.register(volume.fixed[2], volume.moving[2], volume.spacing[1:], mask=mask[2], **options)
    assert compute_rms(stacked.forward[1:, 2] - single.forward) < 0.01 < 0.5 < compute_rms(single.forward)


def test_autocast_applies_inside_a_callable_only_if_it_enables_it(make_heart_pair, device):
    pair = make_heart_pair()
    feature_layer = torch.nn.Conv2d(1, 1, 1, bias=False, device=device)
    torch.nn.init.ones_(feature_layer.weight)
    dtypes = []

    def compute_loss(warped, target):
        features = feature_layer(warped)
        dtypes.append(features.dtype)
        return compute_squared_error(features, feature_layer(target))

    arguments = pair.fixed, pair.moving, pair.spacing
    with torch.autocast(device, torch.bfloat16):
        expected = mmreg.register(*arguments, loss=compute_loss, device=device)
    assert set(dtypes) == {torch.float32}
    dtypes.clear()
    actual = mmreg.register(
        *arguments, loss=torch.autocast(device, torch.bfloat16)(compute_loss), device=device
    )
    assert set(dtypes) == {torch.bfloat16}
    assert compute_rms(actual.forward - expected.forward) < 0.1


@pytest.mark.parametrize("error_type", [ValueError, mmreg.InputError, RuntimeError, StopIteration])
@pytest.mark.parametrize("grad_enabled", [True, False], ids=["in the gradient", "in the value"])
@pytest.mark.parametrize("name", CALLABLES)
def test_exception_in_a_callable_reaches_the_caller_unchanged(
    make_heart_pair, name, grad_enabled, error_type
):
    pair = make_heart_pair()
    error = error_type("the feature cache is out of memory")  # resembles a GPU's allocation failure

    def compute_or_raise(*tensors):
        if torch.is_grad_enabled() == grad_enabled:
            raise error
        return CALLABLES[name](*tensors)

    options = {name: compute_or_raise, "levels": [(6, 2, 1, 4)], "device": "cpu"}
    with pytest.raises(error_type) as raised:
        mmreg.register_batch([pair.fixed] * 2, [pair.moving] * 2, pair.spacing, **options)
    assert raised.value is error
    assert torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()
