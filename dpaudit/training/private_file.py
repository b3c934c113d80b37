"""The private file beside a checkpoint. It holds what audits need to know of the rows, so it is as private as the data.

It is a safetensors file. Its header has the data's paths and options and the whole layout. Its tensors are a hash of
each training row, those of earlier stages, and the weights that the run began from.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field, ValidationError
from torch import Tensor

from dpaudit import notices
from dpaudit.data.dataset import Layout
from dpaudit.errors import InputError
from dpaudit.files import write_atomically
from dpaudit.models.model_files import open_model_file
from dpaudit.record import Record
from dpaudit.training import checksums
from dpaudit.training.header import Origin
from dpaudit.training.spec import SavingSpec

_KEY = "dpaudit-private"
_NOTICE = "PRIVATE: this file shows who was trained on. Keep it as you keep the data."


class PrivateHeader(Record):
    """What a checkpoint leaves out of its own header."""

    notice: str = _NOTICE
    model_checksum: str = ""  # Of the checkpoint that this file belongs to.
    layout: Layout  # With every category, and each column's least and greatest value.
    origin: Origin | None = None
    duplicate_rates: list[float] = Field(default_factory=list)  # Of the earlier stages.


@dataclass(frozen=True)
class PrivateFacts:
    """A private file's contents."""

    header: PrivateHeader
    tensors: Mapping[str, Tensor] = field(default_factory=dict)


def save_private(checkpoint: str | Path, facts: PrivateFacts) -> None:
    """Write the file that goes with this checkpoint."""
    content = checksums.as_safetensors(_KEY, facts.header.to_dict(), facts.tensors)
    write_atomically(SavingSpec.private_beside(checkpoint), content, private=True)


def open_private(checkpoint: str, model_checksum: str) -> PrivateFacts | None:
    """The file that goes with this checkpoint, if it is there."""
    path = SavingSpec.private_beside(checkpoint)
    if not Path(path).is_file():
        return None
    file = open_model_file(path, trust=False)
    checksums.verify(file.extras.get(_KEY), file.weights, path)
    try:
        header = PrivateHeader.model_validate_json(file.extras[_KEY])
    except ValidationError:
        raise InputError(f"{path} has a damaged header. Copy it again, or delete it and pass --data.") from None
    if header.model_checksum != model_checksum:
        notices.warn("private-file-stale", file=path)
        return None
    return PrivateFacts(header, file.weights)
