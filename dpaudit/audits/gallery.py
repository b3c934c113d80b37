"""Records that the user asked to see. They reach pictures and HTML only, never the JSON."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema


@dataclass(frozen=True)
class Shown:
    """A picture, as (channels, height, width)."""

    pixels: Any
    caption: str


Gallery = Annotated[SkipJsonSchema[list[Shown]], Field(exclude=True, repr=False)]
