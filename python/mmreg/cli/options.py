"""Command-line options generated from the fields of a dataclass such as `Settings`.

Typer reads options only from a function's signature, so the decorators here extend that signature.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from typing import Annotated, Any

from typer import Option

from mmreg.config.defaults import DIMENSION_DEFAULTS, get_defaults
from mmreg.config.settings import METHOD_SPECIFIC_FIELDS, Settings
from mmreg.core.errors import InputError

Command = Callable[..., None]
DefaultGetter = Callable[[str, int], Any]  # (field name, dimension) -> value, or None if there is no default


def with_settings(*, without: Collection[str] = (), method: str = "direct") -> Callable[[Command], Command]:
    """Return `with_options` for `Settings`.

    Args:
        without: The names of the fields that get no option.
        method: The method whose defaults the help shows. For a field that does not apply to it, the help
            shows the default of the first method to which the field applies.
    """

    def get_default(name: str, dimension: int) -> Any:
        methods = METHOD_SPECIFIC_FIELDS.get(name, (method,))
        return get_defaults(method if method in methods else methods[0], dimension).get(name)

    return with_options(Settings, get_default, without)


def with_options(
    options_type: type, get_default: DefaultGetter, without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `**keywords` with one option for each field.

    The command receives only the options whose value differs from the field's default.

    Args:
        options_type: A dataclass whose fields come from `make_option`.
        get_default: Returns, for the help, the value that a field left at None takes in 2D or 3D.
        without: The names of the fields that get no option.
    """
    options = {x.name: _make_parameter(x, get_default) for x in fields(options_type) if x.name not in without}

    def add_options(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            for name, option in options.items():
                if arguments[name] == option.default:
                    del arguments[name]
            command(**arguments)

        parameters = [x for x in inspect.signature(command).parameters.values() if x.kind != x.VAR_KEYWORD]
        run_command.__signature__ = inspect.Signature([*parameters, *options.values()])  # type: ignore[attr-defined]
        return run_command

    return add_options


def _make_parameter(field: Field, get_default: DefaultGetter) -> inspect.Parameter:
    """Return the keyword parameter from which typer builds the option for `field`."""
    value_type = field.type
    flag = "--" + field.name.replace("_", "-")
    if value_type == bool | None:
        flag += f"/--no-{flag[2:]}"
    option = Option(flag, help=field.metadata["description"] + _format_default(field.name, get_default))
    if choices := field.metadata.get("choices") or field.metadata.get("listed_choices"):
        value_type = str | None  # the dataclass validates it, so that a wrong choice exits with status 1
        option.metavar = "|".join(choices)
    elif field.name == "levels":
        value_type = str | None
        option.metavar = "VOXEL,ITERATIONS,STEPS,DETAIL/..."
        option.callback = _parse_levels
    annotation = Annotated[value_type, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
    )


def _format_default(name: str, get_default: DefaultGetter) -> str:
    """Return the suffix of the help text that gives the default of the field `name`, if it has one."""
    if get_default(name, 2) is None:
        return ""
    text_2d, text_3d = (_format_value(get_default(name, dimension)) for dimension in (2, 3))
    return (
        f"  [default: {text_2d}]" if text_2d == text_3d else f"  [default: {text_2d} in 2D, {text_3d} in 3D]"
    )


def _format_value(value: Any) -> str:
    """Return `value` in the syntax of the command line."""
    match value:
        case str():
            return value
        case bool():
            return "yes" if value else "no"
        case [tuple(), *_]:
            return "/".join(",".join(map(_format_value, level)) for level in value)
        case tuple():
            return " ".join(map(_format_value, value))
        case _:
            return f"{value:g}"


def _parse_levels(text: str | None) -> list[list[float]] | None:
    """Return the numbers of each level in the value of `--levels`. `Settings` validates them."""
    if text is None:
        return None
    try:
        return [
            [int(x) if x.isdecimal() else float(x) for x in level.split(",")] for level in text.split("/")
        ]
    except ValueError:
        example = _format_value(DIMENSION_DEFAULTS[2]["levels"])
        raise InputError(f"--levels must look like {example}, not {text!r}") from None
