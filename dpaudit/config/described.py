"""An option as flags, keywords and the reference page describe it."""

from dataclasses import dataclass
from typing import Any, get_origin

from dpaudit.config.settings import PANELS, Settings


@dataclass(frozen=True)
class Described:
    """`key` is the config key and the Python keyword. A `metavar` of None means that there is no flag."""

    key: str
    metavar: str | None
    help: str
    default: str | None
    annotation: Any
    panel: str

    @property
    def flag(self) -> str:
        """Its name on the command line."""
        return flag_of(self.key)

    @property
    def repeats(self) -> bool:
        """Whether its flag can be given several times."""
        return get_origin(self.annotation) in (list, dict)


def flag_of(key: str) -> str:
    """The flag of a config key."""
    return "--" + key.replace("_", "-")


def describe_option(name: str) -> Described:
    """The field of `Settings` with this name."""
    field = Settings.model_fields[name]
    extra: Any = field.json_schema_extra
    is_plain = isinstance(field.default, str | int | float) and not isinstance(field.default, bool)
    return Described(
        key=field.alias or name,
        metavar=extra["metavar"],
        help=field.description or "",
        default=str(field.default) if is_plain else None,
        annotation=field.annotation,
        panel=next(panel.__doc__ or "" for panel in PANELS if name in panel.model_fields),
    )
