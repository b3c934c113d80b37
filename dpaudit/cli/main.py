"""The entry point: builds the commands, and turns every outcome into an exit code."""

import contextlib
import inspect
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dpaudit import __version__, progress
from dpaudit.cli.commands import COMMANDS, MORE, Command
from dpaudit.cli.display import ProgressDisplay, say
from dpaudit.cli.parameters import declared, option_parameter, parameter
from dpaudit.config import build_settings
from dpaudit.errors import InputError, brief

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # They would print local variables, which hold private data.
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dpaudit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Audit differentially private models: who pays for the privacy, why, and what can be done.

    Start with `dpaudit audit`, which needs no data.

    Exit codes: 0 passed, 1 a gate failed, 2 bad input, 3 a gate was undecided, 4 internal error.
    """


def _run(command: Command, argument: str | None, config: str | None, flags: dict[str, Any]) -> int:
    if command.argument == "CONFIG":
        argument, config = None, argument
    kind = argument if command.argument == "KIND" else None
    settings = build_settings({key: value for key, value in flags.items() if value not in ([], False)}, config, kind)
    if command.name == "train" and settings.out is None:
        settings = settings.replace(out="model.pt")
    from dpaudit import api
    from dpaudit.audits import commands

    function = getattr(commands, command.name.replace("-", "_"))
    # Whatever a library or the user's model prints must not end up among the results.
    with (
        progress.listen(None if settings.quiet else ProgressDisplay()),
        contextlib.redirect_stdout(sys.stderr),
    ):
        result = api.run(function, commands.Request(settings, argument), config)
    for warning in [] if settings.quiet else result.warnings:
        say("Warning", warning)
    if settings.as_json:
        from dpaudit.report.machine import render_json

        _write(render_json(result))
    else:
        from dpaudit.report.terminal import render_text

        _write(render_text(result))
    return result.exit_code


def _write(text: str) -> None:
    if sys.stdout is None:
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes stdout again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader that leaves early must not change the verdict.
            raise InputError(f"Cannot write the result: {error.strerror}. Check where stdout leads.") from None


def _guarded(work: Callable[[], int]) -> int:
    try:
        return work()
    except InputError as error:
        say("Error", str(error))
        return 2
    except MemoryError:
        say("Error", "Out of memory. Use less data, a lower --image-size or a smaller --chunk-size.")
        return 2
    except KeyboardInterrupt:
        say("Stopped", "interrupted.")
        return 130
    except Exception as error:
        if os.environ.get("DPAUDIT_DEBUG"):
            traceback.print_exc()
        say(
            "Internal error",
            f"{type(error).__name__}: {brief(error)}. DPAUDIT_DEBUG=1 shows where; please report it.",
        )
        return 4


def _register(command: Command) -> None:
    def function(argument: str | None = None, config: str | None = None, **flags: Any) -> None:
        raise typer.Exit(_guarded(lambda: _run(command, argument, config, flags)))

    parameters = [option_parameter(option) for option in map(declared, command.options) if option.metavar is not None]
    if command.argument != "CONFIG":
        info = typer.Option(None, metavar="FILE", help="A YAML file of options. Flags override it.")
        parameters.insert(0, parameter("config", str | None, info))
    if command.argument:
        default = None if command.argument.startswith("[") else ...
        info = typer.Argument(default, metavar=command.argument.strip("[]"), show_default=False)
        parameters.insert(0, parameter("argument", str | None, info))
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    text = f"{command.question}\n\nExample: dpaudit {command.example}"
    app.command(command.name, help=text, short_help=command.question, rich_help_panel=command.panel)(function)


for _command in COMMANDS:
    _register(_command)


@app.command(rich_help_panel=MORE)
def schema() -> None:
    """Print the JSON Schema that every result follows."""
    from dpaudit.report.schema import result_schema

    _write(json.dumps(result_schema(), indent=1) + "\n")


def main() -> None:
    # Unwinding, instead of dying on the spot, removes draft files and stops workers.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    app(prog_name="dpaudit")
