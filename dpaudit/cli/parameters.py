"""A command's Typer parameters. Values pass through as text, and `Settings` parses them."""

import inspect
import os
from itertools import takewhile
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from dpaudit import notices
from dpaudit.cli.commands import Command
from dpaudit.cli.streams import write_error
from dpaudit.config.settings import Described, describe_option

NO_VALUE = " "  # As a metavar. Typer would otherwise show <bool> beside a switch.
_ARGUMENTS = {
    "MODEL": "A model file, or a Hugging Face folder or name.",
    "[MODEL]": "A model file, or a Hugging Face folder or name.",
    "[SCRIPT]": "A Python script or notebook that trains with PyTorch.",
    "[CONFIG]": "A YAML file of options. Unless it says what to vary, ε is varied.",
    "KIND": "The kind of mechanism.",
}


class _PlainHelpSwitch:
    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.metavar = NO_VALUE
        return option


class Group(_PlainHelpSwitch, TyperGroup):
    """The program itself."""


class Subcommand(_PlainHelpSwitch, TyperCommand):
    """One of its commands."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = list(takewhile(lambda word: word != "--", args))
        asks_for_json, passed_on = "--json" in own, args[len(own) + 1 :]
        try:
            rest = super().parse_args(ctx, args)
        except Exception as error:  # Typer keeps its own click's classes to itself.
            if asks_for_json and hasattr(error, "format_message"):
                write_error(str(self.name), "bad-input", error.format_message(), 2)
            raise
        # With no script before `--`, a module's first argument has been taken for one.
        if "args" in ctx.params and [ctx.params["argument"], *(ctx.params["args"] or ())] == passed_on:
            is_module = ctx.params["module"] or (ctx.params["config"] and not os.path.isfile(passed_on[0]))
            ctx.params |= {"argument": None, "args": passed_on} if is_module else {}
        return rest


def parameters_of(command: Command) -> list[inspect.Parameter]:
    """Its argument and flags. The common flags come first, and the others are hidden until --help-all."""
    parameters = []
    if command.argument:
        default = None if command.argument.startswith("[") else ...
        info = typer.Argument(
            default, metavar=command.argument.strip("[]"), show_default=False, help=_ARGUMENTS[command.argument]
        )
        parameters.append(_parameter("argument", str | None, info))
    if command.argument == "[SCRIPT]":
        info = typer.Argument(None, metavar="[-- ARGS]", show_default=False, help="The script's own arguments.")
        parameters.append(_parameter("args", list[str] | None, info))
    common = command.common.split()
    for name in dict.fromkeys([*common, *command.options]):
        option = describe_option(name)
        if option.metavar is not None:
            parameters.append(_flag(option, is_common=name in common))
    if command.argument != "[CONFIG]":
        info = typer.Option(None, metavar="FILE", help="A YAML file of options. Flags override it.")
        parameters.append(_parameter("config", str | None, info))
    info = typer.Option(
        False, "--help-all", metavar=NO_VALUE, help="Show every option and exit.", callback=_show_all, is_eager=True
    )
    return [*parameters, _parameter("help_all", bool, info)]


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(option: Described, is_common: bool) -> inspect.Parameter:
    info = typer.Option(
        None,
        option.flag,
        help=f"{option.help} Default: {option.default}." if option.default else option.help,
        metavar=option.metavar or NO_VALUE,
        show_default=False,
        hidden=not is_common,
        rich_help_panel=None if is_common else option.panel,
    )
    if not option.metavar:
        return _parameter(option.key, bool | None, info)
    return _parameter(option.key, list[str] | None if option.repeats or _names_one_column(option) else str | None, info)


def _names_one_column(option: Described) -> bool:
    return option.metavar == "COL" and not option.repeats


def last_columns(command: Command, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, with the last value of each flag that names one column. --group repeats, so people repeat others."""
    given = dict(given)
    for option in map(describe_option, command.options):
        if _names_one_column(option) and (values := given.get(option.key)):
            if len(set(values)) > 1:
                notices.warn("option-repeated", flag=option.flag, values=list(values))
            given[option.key] = values[-1]
    return given


def _show_all(context: typer.Context, is_given: bool) -> None:
    if not is_given:
        return
    parameter: Any
    for parameter in context.command.params:
        parameter.hidden = False
    typer.echo(context.get_help())
    raise typer.Exit
