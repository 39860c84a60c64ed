"""The operators and functions of expressions, by the types of their arguments.

The evaluator and the type check both read `OVERLOADS`.
"""

import math
import operator
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from turnstate.task.cel import prose, texts, times
from turnstate.task.cel.tree import INDEX, USER_SAID
from turnstate.task.cel.values import (
    KINDS,
    BuiltList,
    Failed,
    Rows,
    Type,
    are_equal,
    as_key,
    bounded,
    exact,
    kind_of,
    read,
    require_small,
    rounded,
    weight_of,
)

Number = int | Fraction


class Overload(NamedTuple):
    function: Callable[..., Any]
    returns: str | None
    """None if that depends on the values."""


OVERLOADS: dict[str, dict[tuple[str, ...], Overload]] = {}
_GROUPS = {"number": ("int", "double"), "any": tuple(dict.fromkeys(KINDS.values()))}


def _define(name: str, signatures: str, returns: str | None, function: Callable[..., Any]) -> None:
    """Add overloads. In `signatures`, a comma stands between two, and the first that fits wins."""
    for signature in signatures.split(","):
        for kinds in product(*(_GROUPS.get(word, (word,)) for word in signature.split())):
            OVERLOADS.setdefault(name, {}).setdefault(kinds, Overload(function, returns))


def row_of(rows: dict[Any, Any] | Rows, key: Any) -> Any:
    if not isinstance(rows, dict):
        return read(rows.row(key))
    if key not in rows:
        raise Failed(f"there is no key {str(key)[:100]!r}")
    return read(rows[key])


def has_row(rows: dict[Any, Any] | Rows, key: Any) -> bool:
    return key in rows if isinstance(rows, dict) else rows.has(key)


def _element(elements: list[Any], place: Number) -> Any:
    if place.denominator != 1 or not 0 <= place < len(elements):
        raise Failed(f"a list of {len(elements)} has no element {texts.as_text(place)}")
    return read(elements[int(place)])


def _is_among(value: Any, elements: list[Any]) -> bool:
    if not is_quick_to_find(value):
        return any(are_equal(value, x) for x in elements)
    # To Python, 1 is also `true`.
    return value in elements and (
        are_equal(value, elements[elements.index(value)])
        or any(are_equal(value, x) for x in elements)
    )


def is_quick_to_find(value: Any) -> bool:
    return type(value) is str or (type(value) is int and abs(value) < 2**53)


def _quotient(dividend: int, divisor: int) -> int:
    return math.trunc(Fraction(dividend, divisor))


def _remainder(dividend: Number, divisor: Number) -> Number:
    return dividend - divisor * math.trunc(Fraction(dividend, divisor))


def _joined(one: Any, other: Any) -> Any:
    weight = require_small(weight_of(one) + weight_of(other) - 2)
    return BuiltList(one + other, weight) if isinstance(one, list) else one + other


def _sum(numbers: list[Any]) -> Number:
    total: Number = 0
    for number in map(read, numbers):
        if type(number) not in (int, Fraction):
            raise Failed("sum takes a list of numbers")
        total = bounded(total + number)
    return total


def _picked(pick: Callable[[list[Number]], Number], elements: list[Any]) -> Number:
    numbers = list(map(read, elements))
    if not numbers or any(type(number) not in (int, Fraction) for number in numbers):
        raise Failed(f"{pick.__name__} takes a list of at least one number")
    return pick(numbers)


def _zipped(one: list[Any], other: list[Any]) -> BuiltList:
    if len(one) != len(other):
        raise Failed(f"zip takes lists of one size, and got {len(one)} and {len(other)}")
    return BuiltList(map(BuiltList, zip(one, other, strict=True)))


def _range(*bounds: int) -> BuiltList:
    numbers = range(*bounds)
    return BuiltList(numbers, require_small(len(numbers)))


def _whole(text: str) -> int:
    if not text.strip().lstrip("+-").isdigit():
        raise Failed(f"{text[:100]!r} is no whole number")
    return int(exact(text))


def _unsigned(value: Number | str) -> int:
    if (whole := _whole(value) if isinstance(value, str) else math.trunc(value)) < 0:
        raise Failed("uint takes no negative number")
    return whole


def _truth(text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise Failed(f"{text[:100]!r} is neither true nor false")
    return text.lower() in ("1", "t", "true")


def _same(value: Any) -> Any:
    return value


def _define_operators() -> None:
    _define("!_", "bool", "bool", operator.not_)
    _define("_==_", "any any", "bool", are_equal)
    _define("_!=_", "any any", "bool", lambda one, other: not are_equal(one, other))
    ordered = "number number, string string, bytes bytes, bool bool"
    ordered += ", timestamp timestamp, duration duration"
    for sign, compare in {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}.items():
        _define(f"_{sign}_", ordered, "bool", getattr(operator, compare))
    _define("@in", "any list", "bool", _is_among)
    _define("@in", "any map", "bool", lambda key, rows: has_row(rows, as_key(key)))
    _define(INDEX, "list number", None, _element)
    _define(INDEX, "map any", None, lambda rows, key: row_of(rows, as_key(key)))
    for kind in ("string", "bytes", "list"):
        _define("_+_", f"{kind} {kind}", kind, _joined)
    _define("_+_", "timestamp duration, duration timestamp", "timestamp", operator.add)
    _define("_+_", "duration duration", "duration", operator.add)
    _define("_-_", "timestamp duration", "timestamp", operator.sub)
    _define("_-_", "timestamp timestamp, duration duration", "duration", operator.sub)


def _define_arithmetic() -> None:
    for signature, returns in {"int int": "int", "number number": "double"}.items():
        _define("_+_", signature, returns, lambda one, other: bounded(one + other))
        _define("_-_", signature, returns, lambda one, other: bounded(one - other))
        _define("_*_", signature, returns, lambda one, other: bounded(one * other))
        _define("_%_", signature, returns, _remainder)
    _define("_/_", "int int", "int", _quotient)
    _define("_/_", "number number", "double", lambda one, other: bounded(one / other))
    for kind in ("int", "double", "duration"):
        _define("-_", kind, kind, operator.neg)
        _define("abs", kind, kind, abs)
    _define("sum", "list", None, _sum)
    for name, pick in {"min": min, "max": max}.items():
        _define(name, "number number", None, pick)
        _define(name, "list", None, partial(_picked, pick))
    _define("zip", "list list", "list", _zipped)
    _define("range", "int, int int", "list", _range)
    _define("round", "number, number int", "double", rounded)


def _define_conversions() -> None:
    _define("dyn", "any", None, _same)
    _define("type", "any", "type", lambda value: Type(kind_of(value)))
    for kind in ("bool", "bytes", "duration", "timestamp"):
        _define(kind, kind, kind, _same)
    _define("bool", "string", "bool", _truth)
    _define("bytes", "string", "bytes", str.encode)
    _define("int", "number", "int", math.trunc)
    _define("int", "string", "int", _whole)
    _define("int", "timestamp", "int", lambda moment: math.floor(moment.timestamp()))
    _define("uint", "number, string", "int", _unsigned)
    _define("double", "number", "double", Fraction)
    _define("double", "string", "double", exact)
    _define("string", "string, number, bool, bytes, timestamp, duration", "string", texts.as_text)
    _define("timestamp", "string", "timestamp", times.timestamp)
    _define("timestamp", "int", "timestamp", lambda seconds: datetime.fromtimestamp(seconds, UTC))
    _define("date", "string, timestamp, timestamp string", "timestamp", times.date)
    _define("duration", "string", "duration", times.duration)
    _define("size", "string, bytes, list", "int", len)
    _define(
        "size", "map", "int", lambda rows: len(rows) if isinstance(rows, dict) else rows.count()
    )


def _define_times() -> None:
    for name, part_of in times.CALENDAR.items():
        _define(name, "timestamp, timestamp string", "int", times.in_zone(part_of))
    for name, seconds in {"getHours": 3600, "getMinutes": 60, "getSeconds": 1}.items():
        _define(name, "duration", "int", times.counting(timedelta(seconds=seconds)))
    _define("getMilliseconds", "duration", "int", times.milliseconds)


def _define_texts() -> None:
    _define("contains", "string string", "bool", operator.contains)
    _define("startsWith", "string string", "bool", str.startswith)
    _define("endsWith", "string string", "bool", str.endswith)
    _define("matches", "string string", "bool", texts.matches)
    _define("charAt", "string int", "string", texts.character)
    _define("indexOf", "string string, string string int", "int", texts.index_of)
    _define("lastIndexOf", "string string, string string int", "int", texts.last_index_of)
    _define("substring", "string int, string int int", "string", texts.substring)
    _define("replace", "string string string, string string string int", "string", texts.replaced)
    _define("split", "string string, string string int", "list", texts.split)
    _define("join", "list, list string", "string", texts.joined)
    _define("format", "string list", "string", texts.formatted)
    _define("lowerAscii", "string", "string", lambda text: text.encode().lower().decode())
    _define("upperAscii", "string", "string", lambda text: text.encode().upper().decode())
    _define("reverse", "string", "string", lambda text: text[::-1])
    _define("amounts", "string", "list", prose.amounts)
    _define("links", "string", "list", prose.links)
    # It gives the text to look for. The evaluator then asks the conversation.
    _define(USER_SAID, "string, number", "bool", texts.as_text)
    _define("trim", "string", "string", str.strip)


_define_operators()
_define_arithmetic()
_define_conversions()
_define_times()
_define_texts()
