"""Flags over a config file over defaults."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dpaudit.config.data_options import SyntheticOptions
from dpaudit.config.settings import CODE_OPTIONS, INPUT_PATHS, RIVALS, Settings
from dpaudit.config.yaml_file import read_mapping
from dpaudit.errors import InputError, suggest

_MOST_PROBLEMS = 5


def build_settings(flags: Mapping[str, Any], config: str | Path | None = None, kind: str | None = None) -> Settings:
    """Validate `flags` on top of the config file. A value of None means that it was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    stored = _read_config(Path(config), given) if config is not None else {}
    try:
        settings = Settings.model_validate(stored | given, context=kind)
    except ValidationError as error:
        problems = [_explain(problem, given, config) for problem in error.errors()[:_MOST_PROBLEMS]]
        if error.error_count() > _MOST_PROBLEMS:
            problems.append(f"There are {error.error_count() - _MOST_PROBLEMS:,} more problems.")
        raise InputError(" ".join(dict.fromkeys(problems))) from None
    settings._flags = frozenset(given)
    return settings


def _read_config(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    # A config that is not Unicode was most likely saved as its table was.
    stored = read_mapping(path, likely_encoding=flags.get("encoding"))
    if not stored:
        raise InputError(f"The config {path} is empty. Add options to it, or leave it out.")
    # A key with no value is harmless only where the default is also nothing.
    optional = {name for name, field in Settings.model_fields.items() if field.default in (None, [], {})}
    stored = {key: value for key, value in stored.items() if value is not None or key not in optional}
    refuse_code(
        {key: value for key, value in stored.items() if key not in CODE_OPTIONS or key not in flags},
        path,
        flags.get("trust"),
    )
    stored = without_rivals(stored, flags)
    for key in INPUT_PATHS:
        value = stored.get(key)
        if isinstance(value, str) and not os.path.exists(value) and os.path.exists(path.parent / value):
            stored[key] = str(path.parent / value)
    return stored


def refuse_code(values: Mapping[str, Any], where: object, trust: object) -> None:
    """Only the command line can ask for code to run."""
    if "trust" in values:
        raise InputError(f"{where} sets `trust`, which a file cannot grant. Pass --trust on the command line.")
    for name in CODE_OPTIONS:
        if ":" in str(values.get(name, "")) and not trust:
            raise InputError(
                f"{where} names code to run ({name}: {values[name]}). Pass that --{name} yourself, or --trust."
            )


def without_rivals(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, less the options that `overrides` would exclude."""
    beaten = {name for rivals in RIVALS if any(overrides.get(name) for name in rivals) for name in rivals}
    return {key: value for key, value in values.items() if key not in beaten}


def _keys(options: type[Settings] | type[SyntheticOptions]) -> list[str]:
    return [field.alias or name for name, field in options.model_fields.items()]


def _explain(problem: Any, flags: Mapping[str, Any], config: str | Path | None) -> str:
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    location = problem["loc"]
    if not location:
        return f"{message}."
    from_flag = location[0] in flags
    if problem["type"] == "extra_forbidden":
        known = _keys(Settings if len(location) == 1 else SyntheticOptions)
        where = "Unknown option" if from_flag else f"{config} has an unknown key"
        return f"{where} {location[-1]!r}. {suggest(str(location[-1]), known)}"
    key = ".".join(part for part in location if isinstance(part, str))
    name = "--" + location[0].replace("_", "-") if from_flag else f"{key} in {config}"
    if problem["type"] == "missing":
        message = "it has too few values"
    return f"Bad value {str(problem['input'])[:60]!r} for {name}: {message}."
