"""CEL's functions on texts."""

import re
from datetime import datetime, timedelta
from fractions import Fraction
from functools import lru_cache
from typing import Any

import regex

from turnstate.task.cel import times
from turnstate.task.cel.values import Failed, Rows, Type, as_dict, read, require_small, rounded

_PLACES_SHOWN = 30
# A pattern that backtracks could otherwise hold up the whole process.
MATCHING_SECONDS = 0.25
_CLAUSE = re.compile(r"%(?:\.([0-9]{1,3}))?(.?)", re.DOTALL)
_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[xpP]\{\^?\w+\}|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|\(\?<?[=!>]|\$"
    r"|\(\?[a-zA-Z]*U[-a-zA-Z]*[:)]|\{[0-9]+(?:,[0-9]*)?\}|\{",
    re.DOTALL,
)
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t\n\f\r "}
_ANCHORS = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)"}
_NOT_IN_RE2 = re.compile(r"\(\?<?[=!>]|\\[1-9]")
_IN_CLASS = re.compile(r"\\[xpP]\{\^?\w+\}|\\.|\[:\^?\w+:\]")


def as_text(value: Any) -> str:
    match value := read(value):
        case str():
            return value
        case bytes():
            return value.decode()
        case None:
            return "null"
        case bool():
            return "true" if value else "false"
        case Fraction():
            zeros = max(0, len(str(value.denominator)) - len(str(abs(value.numerator))) - 1)
            return _decimal(value, _PLACES_SHOWN + zeros).rstrip("0").removesuffix(".")
        case datetime() | timedelta():
            return times.as_text(value)
        case list():
            return f"[{', '.join(map(as_text, value))}]"
        case dict() | Rows():
            pairs = (f"{as_text(key)}: {as_text(part)}" for key, part in as_dict(value).items())
            return f"{{{', '.join(sorted(pairs))}}}"
    return value.name if isinstance(value, Type) else str(value)


def _decimal(number: int | Fraction, places: int) -> str:
    scaled = int(rounded(number, places) * 10**places)
    whole, rest = divmod(abs(scaled), 10**places)
    sign = "-" if scaled < 0 else ""
    return f"{sign}{whole}.{rest:0{places}}" if places else f"{sign}{whole}"


def formatted(template: str, values: list[Any]) -> str:
    left = list(reversed(values))

    def filled(clause: re.Match[str]) -> str:
        if clause[0] == "%%":
            return "%"
        if not left:
            raise Failed("format has fewer values than places")
        return _in_form(read(left.pop()), clause[2], int(clause[1] or 6))

    require_small(len(text := _CLAUSE.sub(filled, template)))
    return text


def _in_form(value: Any, form: str, places: int) -> str:
    is_number = type(value) in (int, Fraction)
    if form == "s" or (form == "d" and is_number):
        return as_text(value)
    if form == "f" and is_number:
        return _decimal(value, places)
    if form == "e" and is_number:
        return f"{float(value):.{places}e}"
    if form in ("b", "o", "x", "X") and isinstance(value, int):
        return format(value, form)
    if form in ("x", "X") and isinstance(value, str | bytes):
        digits = (value.encode() if isinstance(value, str) else value).hex()
        return digits if form == "x" else digits.upper()
    raise Failed(f"format cannot write that value as %{form}")


def _place_in(text: str, place: int) -> int:
    if not 0 <= place <= len(text):
        raise Failed(f"a text of {len(text)} characters has no place {place}")
    return place


def character(text: str, place: int) -> str:
    return text[_place_in(text, place) : place + 1]


def index_of(text: str, part: str, start: int = 0) -> int:
    return text.find(part, _place_in(text, start))


def last_index_of(text: str, part: str, start: int | None = None) -> int:
    return text.rfind(part, 0, None if start is None else _place_in(text, start) + len(part))


def substring(text: str, start: int, end: int | None = None) -> str:
    return (head := text if end is None else text[: _place_in(text, end)])[_place_in(head, start) :]


def replaced(text: str, old: str, new: str, most: int = -1) -> str:
    count = text.count(old) if most < 0 else min(most, text.count(old))
    require_small(count * (len(new) - len(old)))
    return text.replace(old, new, count)


def split(text: str, separator: str, most: int = -1) -> list[str]:
    if most == 0:
        return []
    if separator:
        return text.split(separator, most - 1)
    return [*text[: most - 1], text[most - 1 :]] if 0 < most < len(text) else [*text] or [""]


def joined(parts: list[Any], separator: str = "") -> str:
    if not all(isinstance(part, str) for part in parts):
        raise Failed("join takes a list of texts")
    require_small(sum(map(len, parts)) + len(separator) * len(parts))
    return separator.join(parts)


def matches(text: str, pattern: str) -> bool:
    try:
        return _compiled(pattern).search(text, timeout=MATCHING_SECONDS) is not None
    except regex.error as error:
        raise Failed(f"the pattern is not valid: {error}") from None
    except TimeoutError:
        raise Failed("the text is too hard to match against the pattern") from None


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    """Compile a pattern in RE2's syntax, where `$` is the very end and classes are ASCII."""
    has_lines = re.search(r"\(\?[a-zA-Z]*m[-a-zA-Z]*[:)]", pattern) is not None

    def translated(found: re.Match[str]) -> str:
        if _NOT_IN_RE2.fullmatch(token := found[0]):
            raise Failed(f"RE2 has no {token}")
        if token == "$":
            return "$" if has_lines else r"\Z"
        if token.startswith("{"):  # Unless it counts, a brace is only a character.
            return r"\{" if token == "{" else token
        if token.startswith("(?"):  # `U` changes which match is found, and not whether one is.
            return token.replace("U", "").replace("(?)", "")
        if token.startswith("["):
            return _IN_CLASS.sub(lambda x: _escape(x[0], is_in_class=True), token)
        if token.startswith(r"\Q"):
            return regex.escape(token[2:].removesuffix(r"\E"))
        return _escape(token, is_in_class=False)

    return regex.compile(_TOKEN.sub(translated, pattern))


def _escape(token: str, *, is_in_class: bool) -> str:
    if token.startswith(r"\x{"):
        return f"\\U{token[3:-1]:0>8}"
    if token.startswith("[:"):
        return _in_ascii(f"[{token}]")
    if is_in_class:
        return _in_ascii(token) if token[1].lower() in _CLASSES else token
    if members := _CLASSES.get(token[1].lower()):
        return f"[{members}]" if token[1].islower() else f"[^{members}]"
    return _ANCHORS.get(token, token)


def _in_ascii(a_class: str) -> str:
    """Return its members as RE2 has them, written for the inside of another class."""
    a_class = _escape(a_class, is_in_class=False) if a_class.startswith("\\") else a_class
    pattern = regex.compile(a_class, regex.ASCII)
    members = "".join(f"\\x{code:02x}" for code in range(128) if pattern.match(chr(code)))
    return members + (r"\x80-\U0010ffff" if pattern.match("é") else "")
