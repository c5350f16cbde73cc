"""Dataclasses of options, whose fields declare their description and validator.

A validator takes a field's name and value. It returns the value as a plain Python type or
raises `InputError`.
"""

import difflib
import math
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import field, fields
from numbers import Integral, Real
from typing import Any

from mmreg.core.errors import InputError

MAX_COUNT = 2**31 - 1  # the kernels take counts as 32-bit integers
MAX_REAL = 10**6  # no length in millimetres, weight or rate is larger, and its powers are finite in float32

Validator = Callable[[str, Any], Any]


def make_option(
    description: str, rule: Validator | Collection[str], default: Any = None, **metadata: Any
) -> Any:
    """Return a dataclass field for `validate_fields` and for the command line.

    Args:
        description: The text of `--help` and of the API reference.
        rule: A validator, or the strings that the value may be.
        default: If this is None, a value of None is not validated.
        metadata: Further entries of the field's metadata.
    """
    key = "validator" if callable(rule) else "choices"
    return field(default=default, metadata={"description": description, key: rule, **metadata})


def validate_fields(options: Any) -> None:
    """Validate and normalise every field of a frozen dataclass whose fields come from `make_option`."""
    for option in fields(options):
        value = getattr(options, option.name)
        if value is None and option.default is None:
            continue
        if "choices" in option.metadata:
            validate_choice(option.name, value, option.metadata["choices"])
        else:
            object.__setattr__(options, option.name, option.metadata["validator"](option.name, value))


def validate_option_names(names: Iterable[str], *option_types: type) -> None:
    """Raise `InputError` if one of `names` is not a field of any of the dataclasses `option_types`."""
    field_names = [option.name for option_type in option_types for option in fields(option_type)]
    for name in names:
        if name not in field_names:
            matches = difflib.get_close_matches(name, field_names, 1)
            suggestion = f"; did you mean {matches[0]!r}?" if matches else ""
            raise InputError(f"unknown setting {name!r}{suggestion}")


def validate_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {tuple(choices)}, not {value!r}")
    return value


def validate_dimension(dimension: Any) -> None:
    if dimension not in (2, 3):
        raise InputError(f"dimension must be 2 or 3, not {dimension!r}")


def validate_positive(name: str, value: Any, maximum: float = MAX_REAL) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}")
    _check_maximum(name, value, maximum)
    return float(value)


def validate_non_negative(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be zero or a positive number, not {value!r}")
    _check_maximum(name, value, MAX_REAL)
    return float(value)


def validate_count(name: str, value: Any, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    _check_maximum(name, value, maximum)
    return int(value)


def validate_non_negative_count(name: str, value: Any) -> int:
    return validate_count(name, value, minimum=0)


def validate_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def validate_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be the path of a file, not {value!r}")
    return os.fspath(value)


def _check_maximum(name: str, value: Any, maximum: float) -> None:
    if value > maximum:
        raise InputError(f"{name} must be at most {maximum}, not {value!r}")
