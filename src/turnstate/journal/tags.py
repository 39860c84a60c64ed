"""The tag under which each kind of record is stored, and records as plain data.

Tags, field names and the order of the fields without a default are the format, and class names are
not. A field at its default is left out. So is one with `compare=False`: it belongs to one process,
as an exception does, whose text may hold secrets.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from typing import Any, ClassVar, TypeVar, dataclass_transform

import pydantic

from turnstate.protocols.values import Object

T = TypeVar("T")

KINDS: dict[str, type] = {}
"""By tag."""
_TAGS: dict[type, str] = {}
# Unknown fields are refused: a run must not go on without what a newer release recorded.
_CONFIG = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)


class Record:
    """Something that happened in a run, as its journal holds it."""

    __slots__ = ()


class Triggering(Record):
    """A record that is also a trigger of a machine."""

    __slots__ = ()
    trigger: ClassVar[str]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def tagged(tag: str, *, trigger: str | None = None) -> Callable[[type[T]], type[T]]:
    """Make a class a frozen dataclass that is stored under the tag.

    The tag of a `Triggering` record is its trigger too, unless `trigger` names another.
    """

    def register(plain: type[T]) -> type[T]:
        assert tag not in KINDS, f"two kinds of record are tagged {tag!r}"
        kind = dataclasses.dataclass(frozen=True, slots=True)(plain)
        KINDS[tag], _TAGS[kind] = kind, tag
        if issubclass(kind, Triggering):
            kind.trigger = trigger or tag
        return kind

    return register


@cache
def _defaults(kind: type) -> list[tuple[str, object]]:
    return [
        (x.name, x.default_factory() if callable(x.default_factory) else x.default)
        for x in dataclasses.fields(kind)
        if x.compare
    ]


@cache
def required_fields(tag: str) -> list[str]:
    leading = takewhile(lambda field: field[1] is dataclasses.MISSING, _defaults(KINDS[tag]))
    return [name for name, _ in leading]


def to_data(instance: object) -> Object:
    """Return the stored fields of any dataclass, one level deep, with its tag if it has one."""
    kind: type = type(instance)
    data = {"tag": _TAGS[kind]} if kind in _TAGS else {}
    for name, default in _defaults(kind):
        if (value := getattr(instance, name)) != default:
            data[name] = value
    return data


@cache
def _adapter(kind: type) -> pydantic.TypeAdapter[list[Any]]:
    # In a list, since pydantic takes no config for a bare dataclass.
    return pydantic.TypeAdapter(list[kind], config=_CONFIG)  # type: ignore[valid-type]


def read_as(kind: type, fields: Object) -> Any:
    return _adapter(kind).validate_python([fields])[0]


def from_data(data: Object) -> Any:
    """Make a record of its data.

    Data that is no record of this release raises `ValueError`, `LookupError` or `TypeError`.
    """
    fields = dict(data)
    return read_as(KINDS[fields.pop("tag")], fields)
