"""The errors that users can act on, and helpers for wording them."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad usage or input. The message names the cause and the remedy."""


class DivergedError(InputError):
    """Training produced a loss or weight that is not finite."""


class ModelError(InputError, RuntimeError):
    """The user's own network raised an error, or returned no scores."""


class RankError(RuntimeError):
    """Another of the processes that share a run has failed or died."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, a GPU or torch's CPU allocator has run out. This needs no import of torch."""
    is_of_torch = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError) or is_of_torch


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Quote a few names for a message: `'a', 'b' and 3 more`."""
    quoted = [repr(str(name)[:60]) for name in names]
    rest = f" and {len(quoted) - limit:,} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def counted(count: int, noun: str) -> str:
    """As in `1 run` or `1,200 runs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest right name, or lists the choices."""
    by_key = {name.casefold(): name for name in known}
    close = get_close_matches(wrong.casefold(), by_key, n=1, cutoff=0.6)
    return f"Did you mean {by_key[close[0]]!r}?" if close else f"Choose from {listing(by_key.values(), 20)}."


def brief(error: BaseException) -> str:
    """The first line of another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return (lines[0][:200] if lines else type(error).__name__).rstrip(".")


def type_and_brief(error: BaseException) -> str:
    """The same after its type, for an error in the user's own code."""
    return f"{type(error).__name__}: {brief(error)}"
