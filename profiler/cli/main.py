"""The `dispatch-profiler` command, and its exit statuses."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ..core.errors import ProfilerError
from ..core.files import describe_os_error
from .annotate import annotate
from .bench import bench
from .clean import clean
from .compare import compare
from .compile import compile_
from .doctor import doctor
from .export import export
from .generate import generate
from .groups import as_command
from .kernelbench_convert import convert
from .kernelbench_run import run
from .merge import merge
from .profile import profile
from .profile_model import profile_model
from .report import report
from .show import show
from .submit import submit
from .tune import tune
from .tune_model import tune_model

COMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate,
    "compile": compile_,
    "profile": profile,
    "tune": tune,
    "tune-model": tune_model,
    "profile-model": profile_model,
    "annotate": annotate,
    "export": export,
    "report": report,
    "show": show,
    "bench": bench,
    "compare": compare,
    "submit": submit,
    "merge": merge,
    "doctor": doctor,
    "clean": clean,
}


_PASS_FLAGS_ON = ("tune-model", "profile-model", "annotate")


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"dispatch-profiler {version('dispatch-profiler')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that stand before a command."""


def main(command: str | None = None) -> None:
    """Run the command that the arguments name, or `command` as a program of its own."""
    app = typer.Typer(
        help="Generate, compile, verify, time and tune dispatches and models for IREE.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [command] if command else COMMANDS:
        settings = {
            "help_option_names": ["-h", "--help"],
            "ignore_unknown_options": name in _PASS_FLAGS_ON,
        }
        app.command(name, context_settings=settings)(as_command(COMMANDS[name]))
    if not command:
        app.callback()(_options)
        kernelbench = typer.Typer(
            help="Convert, check and benchmark PyTorch kernels.", rich_markup_mode=None
        )
        kernelbench.command()(as_command(convert))
        # Flags that it does not know are taken as arguments, and passed on to the compiler.
        kernelbench.command(context_settings={"ignore_unknown_options": True})(as_command(run))
        app.add_typer(kernelbench, name="kernelbench")
    try:
        app()
    except (ProfilerError, OSError) as error:
        message = describe_os_error(error) if isinstance(error, OSError) else error
        print(f"error: {message}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 2))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
