"""Writing results to stdout and messages to stderr."""

import io
import os
import sys

from dpaudit.errors import InputError
from dpaudit.report.blocks import printable


def say(kind: str, message: str) -> None:
    """One unwrapped line on stderr, so that logs can be searched."""
    if sys.stderr is not None:
        print(f"{kind}: {printable(message)}", file=sys.stderr)


def write_result(text: str) -> None:
    """Write to stdout. A reader that leaves early is no error, since that must not change the verdict."""
    if sys.stdout is None:
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes stdout again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"Cannot write the result: {error.strerror}. Check where stdout leads.") from None
