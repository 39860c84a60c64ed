"""JSON data as expressions see it."""

import json
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from pydantic_core import to_jsonable_python

from turnstate.protocols.values import JSON, Unreadable, parse_exactly

MOST_VALUES = 1_000_000
"""In what an expression yields. A character of a text counts as one."""
_QUOTE = 200
_INT64 = range(-(2**63), 2**63)


class Failed(Exception):
    """An expression has no value. The message may quote data."""


def for_cel(value: JSON) -> Any:
    """The evaluator would end a text at a NUL, and refuse a whole map for one huge number."""
    if isinstance(value, str):
        return value.replace("\0", "\N{SYMBOL FOR NULL}")
    if isinstance(value, dict):
        return {for_cel(name): for_cel(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(for_cel, value))
    return str(value) if type(value) is int and value not in _INT64 else value


def result_for_cel(result: JSON) -> Any:
    """Many tools return an object or a list as JSON text."""
    if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
        with suppress(ValueError, Unreadable):
            result = parse_exactly(result)
    return for_cel(result)


def as_key(value: object) -> str | int:
    if isinstance(value, float) and value.is_integer() and int(value) in _INT64:
        return int(value)
    if not isinstance(value, str | int):
        raise Failed("a key must be a text or a whole number")
    return value


def with_type(value: Any) -> tuple[Any, str]:
    """The evaluator takes a time only where it is declared, so one among other things is text."""
    if isinstance(value, datetime | timedelta):
        return value, "timestamp" if isinstance(value, datetime) else "duration"
    if not isinstance(value, list | dict):
        return value, "dyn"
    parts = list(map(with_type, value.values() if isinstance(value, dict) else value))
    kind = parts[0][1] if len({kind for _, kind in parts}) == 1 else "dyn"
    values = [part if kind != "dyn" else _times_as_text(part) for part, _ in parts]
    if isinstance(value, list):
        return values, kind if kind == "dyn" else f"list<{kind}>"
    return dict(zip(value, values, strict=True)), kind if kind == "dyn" else f"map<dyn,{kind}>"


def _times_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _times_as_text(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(_times_as_text, value))
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    return value.isoformat() if isinstance(value, datetime) else value


def require_small(value: Any) -> None:
    size, left = 0, [value]
    for part in left:
        if isinstance(part, str | bytearray | list | dict):
            if (size := size + len(part)) > MOST_VALUES:
                raise Failed(f"its value has more than {MOST_VALUES:,} parts")
            left += part.values() if isinstance(part, dict) else part if type(part) is list else ()
        elif not isinstance(part, int | float | bytes | datetime | timedelta | None):
            raise Failed("its value is a type. Compare it in the same expression")


def quoted(value: Any) -> JSON:
    """For the journal: plain JSON, and not too long."""
    data = to_jsonable_python(value, fallback=str, inf_nan_mode="strings", bytes_mode="hex")
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return data if len(text) <= _QUOTE else f"{text[:_QUOTE]}…"
