from dataclasses import fields

import pytest

import mmreg
from mmreg.config.defaults import DIMENSION_DEFAULTS, MIN_HEART_EXTENT
from mmreg.config.settings import Settings, SettingsKeywords
from mmreg.solver.resolve import resolve_settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loss", "ssd"),
        ("bounds", (1.5, 3)),
        ("bounds", 2),
        ("window", float("nan")),
        ("rate", -1),
        ("steps", 2.5),
        ("steps", 2**32),  # would wrap around to 0 in the kernel, and give the identity
        ("levels", []),
        ("levels", [(6, 10)]),
        ("slices", "no"),
    ],
)
def test_invalid_setting_is_named_in_the_error(name, value):
    with pytest.raises(mmreg.InputError, match=name):
        Settings(**{name: value})


def test_small_image_scales_default_lengths_but_not_explicit_ones():
    settings = resolve_settings(Settings(window=7), 2, MIN_HEART_EXTENT / 4).settings
    assert settings.window == 7
    assert settings.smoothness == DIMENSION_DEFAULTS[2]["smoothness"] / 4
    assert settings.levels[0].voxel == DIMENSION_DEFAULTS[2]["levels"][0].voxel / 4


def test_explicit_setting_overrides_a_preset_even_with_the_default_value():
    thesis = resolve_settings(Settings(method="siren", preset="thesis", scaling="once"), 2).settings
    assert (thesis.scaling, thesis.boundary, thesis.bounds) == ("once", "dirichlet", (0.2, 8))
    assert (thesis.width, thesis.depth, thesis.frequency, thesis.rate) == (512, 5, 10, 5e-4)
    assert [(level.iterations, level.steps) for level in thesis.levels] == [(500, 10)]


def test_setting_of_another_method_is_rejected():
    with pytest.raises(mmreg.InputError, match="refine is a setting of unet, not of direct"):
        Settings(refine=3)


def test_typed_keywords_are_the_fields_of_settings():
    assert SettingsKeywords.__optional_keys__ == {field.name for field in fields(Settings)}


def test_misspelt_keyword_is_an_input_error_with_a_suggestion():
    with pytest.raises(mmreg.InputError, match="unknown setting 'smoothnes'; did you mean 'smoothness'"):
        mmreg.register([[0]], [[0]], smoothnes=8)


def test_keywords_override_a_settings_object(make_heart_pair):
    pair = make_heart_pair()
    base = Settings(method="unet", refine=1, window=7, loss="mse")
    actual = mmreg.register(pair.fixed, pair.moving, pair.spacing, settings=base, refine=2).settings
    assert (actual.method, actual.refine, actual.window, actual.loss) == ("unet", 2, 7, "mse")


def test_cubic_activation_with_other_bounds_is_an_input_error():
    with pytest.raises(mmreg.InputError, match="cubic activation"):
        resolve_settings(Settings(activation="cubic"), 2)
