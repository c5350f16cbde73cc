"""The command line: its commands, its global options, and how it reports errors and warnings.

A command imports torch and NumPy inside its function, so that `--help` loads neither.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer import Option

from mmreg.cli import (
    apply,
    batch,
    build_template,
    check,
    cine,
    correct_motion,
    demo,
    evaluate,
    register,
    segment,
    train,
)
from mmreg.core.errors import USER_ERRORS, format_error

# In the order of `--help`. Each function's name, with hyphens, is that of its command.
COMMANDS = (
    demo.demo,
    register.register,
    apply.apply,
    cine.cine,
    segment.segment,
    correct_motion.correct_motion,
    build_template.build_template,
    batch.batch,
    evaluate.evaluate,
    train.train,
    check.check,
)
LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

logger = logging.getLogger(__name__)
package_logger = logging.getLogger("mmreg")


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit.

    A warning or one of `USER_ERRORS` is printed as one line on standard error. Any other exception is a bug,
    and propagates with its traceback.

    Args:
        arguments: The command line without the program's name. The default is `sys.argv[1:]`.

    Raises:
        SystemExit: With status 0 on success, 1 after one of `USER_ERRORS`, and 2 after a usage error.
    """
    command_group = _make_command_group()
    with warnings.catch_warnings(), _restore_logging_on_exit():
        warnings.showwarning = lambda message, *_: _print_diagnostic("warning", message)
        try:
            with _convert_gpu_memory_error():
                command_group(arguments, prog_name="mmreg")
        except USER_ERRORS as error:
            logger.debug("the command failed", exc_info=True)
            for message in format_error(error), *getattr(error, "__notes__", ()):
                _print_diagnostic("error", message)
            sys.exit(1)


@contextmanager
def _convert_gpu_memory_error() -> Iterator[None]:
    """Give a remedy for a failed GPU allocation outside the solver and the trainer, which give their own."""
    try:
        yield
    except RuntimeError as error:
        torch = sys.modules.get("torch")
        if torch and isinstance(error, torch.OutOfMemoryError):
            raise MemoryError(
                "the GPU is out of memory: free some of its memory, or use --device cpu"
            ) from error
        raise


def _print_diagnostic(severity: str, message: object) -> None:
    line = " ".join(str(message).splitlines())
    print(f"mmreg: {severity}: {line}", file=sys.stderr)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from mmreg._version import __version__

        print(f"mmreg {__version__}")
        raise typer.Exit


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _enable_debug_logging(is_requested: bool) -> None:
    if is_requested:
        handler = _StandardErrorHandler()
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        # The only handler, so that a record is printed once even if --verbose is given twice.
        package_logger.handlers = [handler]
        package_logger.propagate = False
        package_logger.setLevel(logging.DEBUG)


@contextmanager
def _restore_logging_on_exit() -> Iterator[None]:
    """Undo `_enable_debug_logging` at the end of the block."""
    handlers = package_logger.handlers
    propagate = package_logger.propagate
    level = package_logger.level
    try:
        yield
    finally:
        package_logger.handlers = handlers
        package_logger.propagate = propagate
        package_logger.setLevel(level)


def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    verbose: Annotated[
        bool,
        Option(
            "--verbose",
            callback=_enable_debug_logging,
            is_eager=True,  # before the callbacks of other options, which may raise
            expose_value=False,  # not an argument of the command's function
            help="Print debug messages, and the traceback of an error, on standard error.",
        ),
    ] = False,
) -> None:
    """Fold-free registration of cardiac MRI by the moving-mesh method."""


def _make_command_group() -> Any:
    """Return the Click group of `COMMANDS`, in which the group and each command accept `--verbose`."""
    app = typer.Typer(
        callback=_declare_global_options, add_completion=False, no_args_is_help=True, rich_markup_mode=None
    )
    for function in COMMANDS:
        app.command()(function)
    group: Any = typer.main.get_command(app)
    (verbose_option,) = (option for option in group.params if option.name == "verbose")
    for command in group.commands.values():
        command.params.append(verbose_option)
    return group
