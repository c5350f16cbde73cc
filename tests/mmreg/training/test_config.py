from dataclasses import fields
from typing import get_type_hints

import pytest

from mmreg.config.settings import Settings
from mmreg.core.errors import InputError
from mmreg.training.config import TrainingConfig, TrainingKeywords, resolve_training_config


def test_keywords_have_names_and_types_of_config_fields():
    expected_names = {field.name for field in (*fields(TrainingConfig), *fields(Settings))} - {"method"}
    keyword_types = get_type_hints(TrainingKeywords)
    assert keyword_types.keys() == expected_names
    assert keyword_types.items() >= get_type_hints(TrainingConfig).items()


@pytest.mark.parametrize("preset", [None, "paper", "thesis"])
@pytest.mark.parametrize("dimension", [2, 3])
def test_resolved_config_has_value_for_every_field(dimension, preset):
    values = vars(resolve_training_config(TrainingConfig(), dimension, preset))
    assert list(values) == [field.name for field in fields(TrainingConfig)]
    assert None not in values.values()


def test_user_values_override_preset():
    config = resolve_training_config(TrainingConfig(batch=3), 2, "thesis")
    assert (config.batch, config.updates, config.learning_rate) == (3, 50_000, 1e-4)


@pytest.mark.parametrize("held_out", [0, 1])
def test_held_out_must_be_between_0_and_1(held_out):
    with pytest.raises(InputError, match="held_out must be"):
        TrainingConfig(held_out=held_out)
