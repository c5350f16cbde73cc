import math
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pytest

import mmreg
from mmreg.core.validators import (
    make_option,
    validate_choice,
    validate_count,
    validate_dimension,
    validate_fields,
    validate_flag,
    validate_non_negative,
    validate_non_negative_count,
    validate_option_names,
    validate_path,
    validate_positive,
)

INVALID_VALUES = {
    validate_positive: [0, -1, 1e9, math.inf, math.nan, "1", None],
    validate_non_negative: [-1e-9, 1e300, math.inf, math.nan, "0"],
    validate_count: [0, 2.0, "2"],
    validate_non_negative_count: [-1, 0.5],
    validate_flag: ["no", 2, None],
    validate_path: [3, b"a.nii"],
}


@dataclass(frozen=True)
class Options:
    mode: str = make_option("The mode.", ("fast", "exact"), "fast")
    step_count: int | None = make_option("The number of steps.", validate_count, unit="steps")


@pytest.mark.parametrize(
    ("validate", "value", "expected"),
    [
        (validate_positive, np.float32(0.5), 0.5),
        (validate_positive, 2, 2.0),
        (validate_non_negative, 0, 0.0),
        (validate_count, np.int64(1), 1),
        (validate_non_negative_count, 0, 0),
        (validate_flag, np.True_, True),
        (validate_flag, 0, False),
        (validate_path, Path("a.nii"), "a.nii"),
    ],
)
def test_validator_returns_a_plain_python_value(validate, value, expected):
    actual = validate("argument", value)
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("validate", "value"),
    [(validate, value) for validate, values in INVALID_VALUES.items() for value in values],
)
def test_validator_error_gives_the_name_and_the_value(validate, value):
    with pytest.raises(mmreg.InputError, match=r"^argument must be") as raised:
        validate("argument", value)
    assert str(raised.value).endswith(f"not {value!r}")


def test_validate_choice_rejects_an_unhashable_value():
    assert validate_choice("mode", "fast", {"fast": 1}) == "fast"
    with pytest.raises(mmreg.InputError, match=r"mode must be one of \('fast',\), not \['fast'\]"):
        validate_choice("mode", ["fast"], {"fast": 1})


def test_validate_dimension_accepts_only_2_and_3():
    validate_dimension(2)
    validate_dimension(3)
    with pytest.raises(mmreg.InputError, match="dimension must be 2 or 3, not 4"):
        validate_dimension(4)


def test_make_option_stores_the_description_rule_and_metadata():
    mode, step_count = fields(Options)
    assert mode.metadata == {"description": "The mode.", "choices": ("fast", "exact")}
    assert (step_count.metadata["validator"], step_count.metadata["unit"]) == (validate_count, "steps")


def test_validate_fields_normalizes_a_frozen_dataclass():
    options = Options(step_count=np.int64(3))
    validate_fields(options)
    assert type(options.step_count) is int


def test_validate_fields_accepts_none_only_where_it_is_the_default():
    validate_fields(Options(step_count=None))
    with pytest.raises(mmreg.InputError, match=r"mode must be one of .* not None"):
        validate_fields(Options(mode=None))


@pytest.mark.parametrize(
    ("name", "message"),
    [("stepcount", r"unknown setting 'stepcount'; did you mean 'step_count'\?$"), ("xyz", "setting 'xyz'$")],
)
def test_validate_option_names_suggests_only_a_close_match(name, message):
    validate_option_names(["mode", "window"], Options, mmreg.Settings)
    with pytest.raises(mmreg.InputError, match=message):
        validate_option_names([name], Options)
