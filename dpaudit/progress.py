"""Progress of long work. Library code reports it here; it is shown only if a caller listens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

# Called with the units of work done so far and a short status.
Update = Callable[[int, str], None]
Listener = Callable[[str, int], AbstractContextManager[Update]]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listen(listener: Listener | None) -> Iterator[None]:
    """Send progress to `listener`, or nowhere, inside this block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def is_watched() -> bool:
    """Whether anyone would see a status, and so whether one is worth computing."""
    return _listener.get() is not None


@contextmanager
def task(title: str, total: int) -> Iterator[Update]:
    """Report on `total` units of work, through the function that this yields."""
    listener = _listener.get()
    if listener is None:
        yield lambda done, status: None
    else:
        with listener(title, total) as update:
            yield update
