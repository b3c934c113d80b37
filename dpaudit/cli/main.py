"""The entry point: builds the commands, and turns every outcome into an exit code."""

import atexit
import contextlib
import gc
import inspect
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

from dpaudit import notices, progress
from dpaudit.api.options import Checked, read_options
from dpaudit.cli.commands import COMMANDS, MORE, Command
from dpaudit.cli.display import ProgressDisplay
from dpaudit.cli.parameters import NO_VALUE, Group, Subcommand, last_columns, parameters_of
from dpaudit.cli.ranks import SHARED_COMMAND, help_rank_zero, is_idle, joined
from dpaudit.cli.streams import harden_streams, say, write_error, write_result
from dpaudit.config.files import sample_names, sample_text
from dpaudit.config.launcher import launched_rank
from dpaudit.errors import InputError, RankError, brief, is_out_of_memory
from dpaudit.version import __version__

app = typer.Typer(
    cls=Group,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # They would print local variables, which hold private data.
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_given: bool) -> None:
    if is_given:
        print(f"dpaudit {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", metavar=NO_VALUE, callback=_print_version, help="Show the version.", is_eager=True)


@app.callback()
def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """Audit differentially private models: who pays for the privacy, why, and what can be done.

    Start with `dpaudit audit`, which needs no data.

    Exit codes: 0 passed, 1 a gate failed, 2 bad input, 3 a gate was undecided, 4 internal error.
    """


def _read(command: Command, argument: str | None, config: str | None, flags: dict[str, Any]) -> Checked:
    given = {key: value for key, value in flags.items() if value not in ([], False)}
    with notices.collect() as warnings:
        given = last_columns(command, given)
        if command.name != SHARED_COMMAND and launched_rank() is not None:
            notices.warn("ranks-unused")
    checked = read_options(command.name, given, config, kind=argument if command.argument == "KIND" else None)
    settings = checked.settings.with_defaults(out=command.default_out)
    return Checked(settings, checked.file, (*warnings, *checked.warnings))


def _run(command: Command, argument: str | None, config: str | None, flags: dict[str, Any]) -> int:
    if command.argument == "[CONFIG]":
        argument, config = None, argument
    read = partial(_read, command, argument, config, flags)
    with joined(command.name) as ranks:
        if ranks and not ranks.leads:
            flags["json"] = False  # Stdout is rank 0's, also after a failure.
            help_rank_zero(ranks, read)
            return 0
        checked = replace(read(), ranks=ranks)
        flags["json"] = checked.settings.as_json  # A config can ask for it too, which a failure from here on must know.
        return _answer(command, [] if argument is None else [argument], checked)


def _answer(command: Command, arguments: list[str], checked: Checked) -> int:
    from dpaudit.report.machine import render_json
    from dpaudit.report.terminal import render_text

    settings = checked.settings
    # Whatever a library or the user's model prints must not end up among the results.
    with progress.listen(None if settings.quiet else ProgressDisplay()), contextlib.redirect_stdout(sys.stderr):
        result = command.function(*arguments, config=checked)
    if not settings.quiet:
        for warning in result.warnings:
            say("Warning", warning)
    if settings.as_json:
        write_result(render_json(result))
    else:
        for text in (command.printed and command.printed(result)) or [render_text(result)]:
            write_result(text)
    return result.exit_code


def _exit_code_of(work: Callable[[], int | None], report: Callable[[str, str, int], None] | None = None) -> int:
    """`report` is told of a failure's code, message and exit code."""
    try:
        return work() or 0
    except InputError as error:
        kind, failure = "Error", ("bad-input", str(error), 2)
    except RankError as error:
        advice = "If the run has saved itself, --resume finishes it, on any number of ranks."
        kind, failure = "Stopped", ("rank-failed", f"{str(error).rstrip('.')}. {advice}", 4)
    except KeyboardInterrupt:
        kind, failure = "Stopped", ("interrupted", "interrupted.", 130)
    except Exception as error:
        if is_out_of_memory(error):
            advice = "Out of memory. Use less data, a lower --image-size or a smaller --chunk-size."
            kind, failure = "Error", ("out-of-memory", advice, 2)
        else:
            if os.environ.get("DPAUDIT_DEBUG"):
                traceback.print_exc()
            message = f"{type(error).__name__}: {brief(error)}. DPAUDIT_DEBUG=1 shows where; please report it."
            kind, failure = "Internal error", ("internal", message, 4)
    say(kind, failure[1])
    if report:
        report(*failure)
    return failure[2]


def _register(command: Command) -> None:
    def function(argument: str | None = None, config: str | None = None, help_all: bool = False, **flags: Any) -> None:
        def report(code: str, message: str, exit_code: int) -> None:
            if flags.get("json"):
                write_error(command.name, code, message, exit_code)

        raise typer.Exit(_exit_code_of(lambda: _run(command, argument, config, flags), report))

    parameters = parameters_of(command)
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    text = f"{command.question}\n\nExample: dpaudit {command.example}"
    register = app.command(
        command.name, cls=Subcommand, help=text, short_help=command.question, rich_help_panel=command.panel
    )
    register(function)


for _command in COMMANDS.values():
    _register(_command)


@app.command(cls=Subcommand, rich_help_panel=MORE)
def samples(name: Annotated[str | None, typer.Argument(metavar="NAME", help="The sample to print.")] = None) -> None:
    """List the sample configs and policies, or print one. Any command takes the paths listed."""

    def show() -> None:
        write_result(sample_text(name) if name else "\n".join(sample_names()) + "\n")

    raise typer.Exit(_exit_code_of(show))


@app.command(cls=Subcommand, rich_help_panel=MORE)
def schema() -> None:
    """Print the JSON Schema that every result follows."""
    from dpaudit.cli.generate import result_schema

    raise typer.Exit(_exit_code_of(lambda: write_result(json.dumps(result_schema(), indent=1) + "\n")))


def main() -> None:
    """Run the command that `sys.argv` names."""
    if is_idle(sys.argv[1:]):
        return
    harden_streams()
    # torch and SciPy make many lasting objects. Searching them for cycles at exit takes seconds.
    # Until then the collector keeps its pace: torchattacks leaves each chunk's tensors in a cycle.
    atexit.register(gc.freeze)
    # Unwinding, instead of dying on the spot, removes draft files and stops workers.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    app(prog_name="dpaudit")
