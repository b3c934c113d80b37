"""Typer parameters from the declared options. Values pass through as text, and `Settings` parses them."""

import inspect
from dataclasses import dataclass
from typing import Any, get_origin

import typer

from dpaudit.config import PANELS, Settings


@dataclass(frozen=True)
class Declared:
    key: str
    metavar: str | None
    help: str
    default: str | None
    repeats: bool
    panel: str

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")


def declared(name: str) -> Declared:
    field = Settings.model_fields[name]
    extra: Any = field.json_schema_extra
    is_plain = isinstance(field.default, str | int | float) and not isinstance(field.default, bool)
    return Declared(
        key=field.alias or name,
        metavar=extra["metavar"],
        help=field.description or "",
        default=str(field.default) if is_plain else None,
        repeats=get_origin(field.annotation) in (list, dict),
        panel=next(panel.__doc__ or "" for panel in PANELS if name in panel.model_fields),
    )


def parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def option_parameter(option: Declared) -> inspect.Parameter:
    info = typer.Option(
        None,
        option.flag,
        help=option.help + (f" Default: {option.default}." if option.default else ""),
        metavar=option.metavar or " ",  # Or Typer would show <bool> beside a switch.
        show_default=False,
        rich_help_panel=option.panel,
    )
    annotation = bool | None if option.metavar == "" else list[str] | None if option.repeats else str | None
    return parameter(option.key, annotation, info)
