"""The values of expressions: JSON data, exact fractions, times and tables.

Data is never converted as a whole. A binary number becomes a fraction when it is read.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pydantic_core import to_jsonable_python

from turnstate.protocols.values import JSON

MOST_PARTS = 1_000_000
"""In a value that an expression builds. A character of a text counts as one."""
MOST_DIGITS = 1000
_TOO_LARGE = 10**MOST_DIGITS
_QUOTE = 200
_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?\s*")


class Failed(Exception):
    """An expression has no value. The message may quote data."""

    @property
    def causes(self) -> "list[Failed]":
        return [self]


class Failures(Failed):
    """Several parts of an expression have no value. The message is that of the first."""

    def __init__(self, failures: Sequence[Failed]) -> None:
        super().__init__(str(failures[0]))
        self._causes = list(dict.fromkeys(x for failure in failures for x in failure.causes))

    @property
    def causes(self) -> list[Failed]:
        return self._causes


class Rows(ABC):
    """A map that may not know all of itself. Each method raises `Failed` where that matters."""

    @abstractmethod
    def row(self, key: Any) -> Any: ...

    @abstractmethod
    def has(self, key: Any) -> bool: ...

    @abstractmethod
    def all_keys(self) -> list[Any]: ...

    def count(self) -> int:
        return len(self.all_keys())


@dataclass(frozen=True)
class Type:
    name: str


class BuiltList(list[Any]):
    """A list that an expression made. Parts that are shared count each time in its `weight`."""

    __slots__ = ("weight",)

    def __init__(self, parts: Iterable[Any], weight: int | None = None) -> None:
        super().__init__(parts)
        self.weight: int = require_small(sum(map(weight_of, self)) if weight is None else weight)


class BuiltMap(dict[Any, Any]):
    __slots__ = ("weight",)

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        for key, value in pairs:
            if type(key) not in (str, int, bool):
                raise Failed("a key must be a text or a whole number")
            if key in self:
                raise Failed(f"the key {key!r} stands twice in a map")
            self[key] = value
        self.weight: int = require_small(sum(map(weight_of, self.values())))


KINDS: dict[type, str] = {
    type(None): "null_type",
    bool: "bool",
    int: "int",
    Fraction: "double",
    str: "string",
    bytes: "bytes",
    list: "list",
    BuiltList: "list",
    dict: "map",
    BuiltMap: "map",
    datetime: "timestamp",
    timedelta: "duration",
    Type: "type",
}


def kind_of(value: Any) -> str:
    """Return CEL's name for the value's type. What is not listed is `Rows`."""
    return KINDS.get(type(value), "map")


def weight_of(value: Any) -> int:
    if isinstance(value, BuiltList | BuiltMap):
        return 1 + value.weight
    return 1 + len(value) if isinstance(value, str | bytes | list | dict) else 1


def require_small(weight: int) -> int:
    if weight > MOST_PARTS:
        raise Failed(f"its value has more than {MOST_PARTS:,} parts")
    return weight


def bounded(number: int | Fraction) -> int | Fraction:
    if abs(number.numerator) >= _TOO_LARGE or number.denominator >= _TOO_LARGE:
        raise Failed(f"a number has more than {MOST_DIGITS:,} digits")
    return number


def exact(text: str) -> Fraction:
    """Read a number as it is written, so that 0.1 is a tenth."""
    if len(text) > MOST_DIGITS or not _NUMBER.fullmatch(text):
        raise Failed(f"{text[:_QUOTE]!r} is no number, or is too large")
    return Fraction(text)


def rounded(number: int | Fraction, places: int = 0) -> Fraction:
    """Round to that many decimal places, a half away from zero."""
    if abs(places) > MOST_DIGITS:
        raise Failed(f"a number has {MOST_DIGITS:,} places at most")
    unit = Fraction(10) ** -places
    size = Fraction(math.floor(abs(number / unit) + Fraction(1, 2))) * unit
    return size if number >= 0 else -size


def read(part: Any) -> Any:
    """Return a part of some data as an expression sees it."""
    return exact(str(part)) if type(part) is float or type(part) is Decimal else part


def as_key(value: object) -> str | int:
    if isinstance(value := read(value), Fraction) and value.denominator == 1:
        return value.numerator
    if not isinstance(value, str | int):
        raise Failed("a key must be a text or a whole number")
    return value


def as_dict(value: dict[Any, Any] | Rows) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {key: value.row(key) for key in value.all_keys()}


def are_equal(one: Any, other: Any) -> bool:
    """Compare as CEL does: 1 equals 1.0, and `true` equals neither."""
    kinds = kind_of(one := read(one)), kind_of(other := read(other))
    if kinds == ("list", "list"):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if kinds == ("map", "map"):
        one, other = as_dict(one), as_dict(other)
        return one.keys() == other.keys() and all(are_equal(one[x], other[x]) for x in one)
    return (kinds[0] == kinds[1] or {*kinds} == {"int", "double"}) and bool(one == other)


def as_python(value: Any) -> Any:
    """Return a plain copy, in which a fraction is the nearest float."""
    if isinstance(value, dict | Rows):
        return {key: as_python(part) for key, part in as_dict(value).items()}
    if isinstance(value, list):
        return list(map(as_python, value))
    if isinstance(value, Decimal):
        return number if math.isfinite(number := float(value)) else str(value)
    if isinstance(value, Fraction):
        return float(value) if -1e308 < value < 1e308 else int(value)
    return value.name if isinstance(value, Type) else value


def quoted(value: Any) -> JSON:
    """Return the value for the journal: plain JSON, and not too long."""
    data = to_jsonable_python(as_python(value), bytes_mode="hex")
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return data if len(text) <= _QUOTE else f"{text[:_QUOTE]}…"
