"""Turning the bytes of a user's file into text."""

import json
import logging
import re
from typing import Any, NamedTuple

from dpaudit import notices
from dpaudit.errors import InputError

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # What it would log is raised here as an error.
# Control characters could drive a terminal, and direction marks could disguise a name.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Decoded(NamedTuple):
    """A file's text, and whether its encoding had to be guessed."""

    text: str
    is_guess: bool


def decode_text(content: bytes, name: str, encoding: str | None = None, likely: str | None = None) -> Decoded:
    """The text in `encoding`, or else in Unicode, or else by a guess that is reported. No character is replaced.

    The guess is `likely`, or by default Windows-1252.
    """
    if not content:
        return Decoded("", is_guess=False)
    decoded = (
        _as_declared(content, name, encoding) if encoding else _as_detected(content, name, likely or "windows-1252")
    )
    if "\0" in decoded.text[:4000]:
        raise InputError(f"{name} is not a text file. Check that it is the file you meant.")
    return decoded._replace(text=decoded.text.lstrip("\ufeff").rstrip("\x1a"))


def _as_declared(content: bytes, name: str, encoding: str) -> Decoded:
    try:
        return Decoded(content.decode(encoding), is_guess=False)
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeError:
        raise InputError(f"{name} is not {encoding} text. Check --encoding, or save it as UTF-8.") from None


def _as_detected(content: bytes, name: str, likely: str) -> Decoded:
    from bs4.dammit import UnicodeDammit

    # The standard library tells the forms of Unicode apart, also where they have no byte-order mark.
    found = UnicodeDammit(content, [json.detect_encoding(content)], user_encodings=[likely])
    encoding = str(found.original_encoding)
    is_guess = not encoding.startswith("utf")
    is_garbled = found.contains_replacement_characters and found.markup
    if found.unicode_markup is None or is_garbled or (is_guess and encoding != likely.lower()):
        raise InputError(
            f"{name} is not UTF-8, and its encoding could not be told. Pass --encoding, or save it as UTF-8."
        )
    if is_guess:
        _refuse_mixed_lines(content, name)
        notices.warn("encoding-guessed", file=name, encoding=encoding.title())
    return Decoded(found.unicode_markup, is_guess)


def _refuse_mixed_lines(content: bytes, name: str) -> None:
    """One line in another encoding must not change how the others are read."""
    lines = [(number, line) for number, line in enumerate(content.splitlines(), 1) if not line.isascii()]
    others = [number for number, line in lines if line.decode(errors="ignore").encode() != line]
    if others and len(others) < len(lines):
        raise InputError(
            f"{name}, line {others[0]}: this is not UTF-8, though other lines are. Save the whole file as UTF-8, "
            "or name its one encoding with --encoding."
        )


def printable(text: str) -> str:
    """The text with its control characters escaped."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless it begins with a quote."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    if is_formula and not re.fullmatch(r"[+-]?[\d.]+", value):
        value = "'" + value
    return printable(value) if isinstance(value, str) else value
