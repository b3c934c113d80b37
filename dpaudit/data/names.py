"""When two spellings are one name, and when a name means that a value is missing."""

import re
import unicodedata
from decimal import Decimal

MISSING = "(missing)"
# NA, NaN and None are left out on purpose: they are also real names (Namibia, "no degree").
_MISSING_MARKS = {"", "?", "n/a", "#n/a", "null", "<na>", "\\n", MISSING}
# These usually mean missing too, but not beside a `+`.
DASHES = {"-", "--", "\u2013", "\u2014"}
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0{1,2}|([+-]?\d+)\.0*")
_SCIENTIFIC = re.compile(r"[+-]?\d(\.\d{1,30})?[eE][+-]\d{1,2}")
_LEADING_ZEROS = re.compile(r"^0+(?=\d+$)")
_NEVER_NEEDED = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{{2,4}}|\d\d?[-/. ]+{_MONTH}[-/, ]+\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:[ T,]+\d.*)?",
    re.IGNORECASE,
)
_BOOLEANS = {"false": "0", "true": "1"}


def visible(text: str) -> str:
    """The text without zero-width spaces, direction marks and the like, or spaces at its ends."""
    if not text.isascii():
        text = "".join(each for each in text if unicodedata.category(each) != "Cf" and not "\ufe00" <= each <= "\ufe0f")
    return text.strip()


def trimmed(text: str) -> str:
    """The text to show. Joiners stay, since emoji and some scripts need them."""
    return _NEVER_NEEDED.sub("", text).strip()


def name_key(name: str, keep_case: bool = False) -> str:
    """Spellings with the same key are one name: `Male` and ` male`, `1`, `01` and `1.0`, `?` and a blank.

    `keep_case` keeps leading zeros too.
    """
    text = " ".join(unicodedata.normalize("NFKC", visible(name)).split())
    if text.casefold() in _MISSING_MARKS:
        return MISSING
    if _SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text).normalize():f}"
    if whole := _WHOLE_NUMBER.fullmatch(text):
        text = whole[1] or whole[2]
    text = text.removesuffix(".") or text  # The Adult test file ends each label with one.
    return text if keep_case else _LEADING_ZEROS.sub("", text.casefold())


def value_key(name: str) -> str:
    """A looser key, for names that two programs wrote: `True` is `1`, and `0.50` is `0.5`."""
    key = name_key(name)
    if re.fullmatch(r"[+-]?\d{0,25}\.?\d{1,25}", key):
        return f"{Decimal(key).normalize() + 0:f}"
    return _BOOLEANS.get(key, name_key(name, keep_case=True))


def looks_missing(name: str) -> bool:
    """Whether this is a mark that people write for no value."""
    return name_key(name) in {MISSING, *DASHES}


def is_date(text: str) -> bool:
    """Whether this is a date, in any of the usual spellings."""
    return bool(_DATE.fullmatch(text.strip()))


def sort_names(names: set[str]) -> list[str]:
    """Numbers in numeric order, then words in alphabetical order, then the missing name."""

    def order(name: str) -> tuple[int, float, str, str]:
        if re.fullmatch(r"[+-]?\d+(\.\d+)?", name) or _SCIENTIFIC.fullmatch(name):
            return 0, float(name), "", name
        return 1 + (name == MISSING), 0.0, name.casefold(), name

    return sorted(names, key=order)
