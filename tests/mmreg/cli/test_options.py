from typing import Any

import pytest
import typer
from typer.testing import CliRunner

from mmreg.cli.options import with_settings


def invoke_command(decorator, arguments):
    """Return the output of a command that prints the keywords which `decorator` passes to it."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)

    @app.command()
    @decorator
    def print_options(**options: Any):
        print(dict(sorted(options.items())))

    return " ".join(CliRunner().invoke(app, arguments.split(), catch_exceptions=False).stdout.split())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ("--method direct", {}),
        ("--slices --refine 0 --bounds 0.2 8", {"bounds": (0.2, 8.0), "refine": 0, "slices": True}),
        ("--levels 6,3,1,4.5/3,2,2,3", {"levels": [[6, 3, 1, 4.5], [3, 2, 2, 3]]}),
    ],
)
def test_with_settings_passes_only_changed_options(arguments, expected):
    assert invoke_command(with_settings(), arguments) == str(expected)


def test_with_settings_help_shows_choices_and_defaults_of_method():
    help_text = invoke_command(with_settings(without=("slices",), method="unet"), "--help")
    assert "--slices" not in help_text
    assert "--integrator rk4|euler" in help_text
    assert "[default: 0.08 4 in 2D, 0.02 4 in 3D]" in help_text  # bounds
    assert "[default: 4,10,2,1.5 in 2D, 6,20,2,3/6,8,2,1.5 in 3D]" in help_text  # levels
    assert "[default: 48]" in help_text  # width, which only the SIREN has
