"""The JSON Schema of every command's result."""

import pkgutil
from typing import Any

from pydantic.json_schema import models_json_schema

from dpaudit.commands.registry import COMMANDS
from dpaudit.results import ErrorResult


def result_schema() -> dict[str, Any]:
    """One schema, which any result follows."""
    results = [pkgutil.resolve_name(command.result) for command in COMMANDS.values()] + [ErrorResult]
    references, schema = models_json_schema([(result, "validation") for result in results])
    for definition in schema["$defs"].values():
        for field in definition["properties"].values():
            field.pop("title", None)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A dpaudit result",
        "required": ["schema_version", "command"],
        "oneOf": list(references.values()),
        **schema,
    }
