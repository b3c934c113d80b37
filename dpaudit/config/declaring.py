"""How an option is declared. One declaration gives the flag, its help, the config key and the Python keyword."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


def option(default: Any, metavar: str | None, help: str) -> Any:
    """Declare an option. Switches have an empty `metavar`; with None it is a config key and no flag."""
    return Field(default, description=help, json_schema_extra={"metavar": metavar})


class Options(BaseModel):
    """A group of options. Each subclass's docstring is its heading in help."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
