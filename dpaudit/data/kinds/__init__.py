"""The kinds of data. Code elsewhere asks a kind what it can do, and never compares its name."""

from dpaudit.data.dataset import Layout, Source
from dpaudit.data.kinds.array import ArrayKind
from dpaudit.data.kinds.base import Kind
from dpaudit.data.kinds.image import ImageKind
from dpaudit.data.kinds.patches import PatchKind
from dpaudit.data.kinds.table import TableKind
from dpaudit.data.kinds.text import TextKind

KINDS: dict[str, Kind] = {kind.name: kind for kind in (TableKind(), ArrayKind(), ImageKind(), PatchKind(), TextKind())}


def kind_of(data: Layout | Source) -> Kind:
    """The kind that a layout or a source names."""
    return KINDS[data.kind]
