"""Validate a model's JSON against a Python type, and turn Python values into JSON."""

import re
import sys
import typing
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

import typing_extensions
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python

from turnstate.errors import USER_FAILURES, UsageError
from turnstate.protocols.schemas import admits, alternatives, type_of
from turnstate.protocols.values import JSON, Object, wellformed

T = TypeVar("T")

_COERCIONS = {"int_type", "float_type", "bool_type", "string_type"}
_ERRORS_SHOWN = 8
DATE_FORMATS = ("date", "date-time")
_SECONDS = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


class Invalid(Exception):
    """The JSON does not fit the type. The message is meant for the model."""


def validate(adapter: TypeAdapter[T], text: str, *, forbids_extra: bool = False) -> T:
    """Accept no value of the wrong JSON type: `true` is not 1 cent, and "10" is not a number."""
    extra: Literal["forbid"] | None = "forbid" if forbids_extra else None
    try:
        try:
            return adapter.validate_json(text, strict=True, extra=extra)
        except ValidationError as error:
            # Strict mode also trips over 10.0 for an integer, and over the output of "before"
            # validators. Both are right by the schema that the model saw.
            if any(map(_is_coercion, error.errors())):
                raise
        return adapter.validate_json(text, extra=extra)
    except ValidationError as error:
        found = [f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors()]
        raise Invalid("; ".join(found[:_ERRORS_SHOWN])) from None
    except USER_FAILURES as error:
        raise Invalid(f"validation raised {type(error).__name__}") from error


def _is_coercion(error: ErrorDetails) -> bool:
    is_whole = isinstance(error["input"], float) and error["input"].is_integer()
    return error["type"] in _COERCIONS and not (error["type"] == "int_type" and is_whole)


def to_json_data(value: Any) -> JSON:
    """Turn a value into JSON data. Whatever its serialisers raise is passed on."""
    if isinstance(value, str):
        return wellformed(str.__str__(value))
    return wellformed(to_jsonable_python(value))


def require_written_dates(value: JSON, schema: JSON, root: Object, path: str) -> None:
    """Refuse a number for a date: pydantic would take 20240102 for seconds, and so for 1970."""
    members = alternatives(schema, root)
    if isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            own = [_schema_at(member, name) for member in members if admits(member, type_of(value))]
            require_written_dates(part, {"anyOf": own}, root, f"{path}.{name}".lstrip("."))
    elif _SECONDS.fullmatch(str(value)) and any(x.get("format") in DATE_FORMATS for x in members):
        others = (x for x in members if x.get("format") not in DATE_FORMATS)
        if not any(admits(member, type_of(value)) for member in others):
            raise Invalid(f"{path}: write it as in 2030-01-31, or 2030-01-31T12:00:00Z with a time")


def _schema_at(schema: Object, name: str | int) -> JSON:
    if isinstance(name, str):
        return schema.get("properties", {}).get(name, schema.get("additionalProperties")) or {
            "type": "null"
        }
    return [*schema.get("prefixItems", ())[name:], schema.get("items")][0]


def with_usable_typed_dicts(annotation: Any, inside: tuple[Any, ...] = ()) -> Any:
    """Remake each `TypedDict` as one of `typing_extensions`, which pydantic needs before 3.12."""
    if sys.version_info >= (3, 12):
        return annotation
    if typing.is_typeddict(annotation):
        return _remade(annotation, inside)
    origin, parts = get_origin(annotation), get_args(annotation)
    usable = tuple(with_usable_typed_dicts(part, inside) for part in parts)
    if all(new is old for new, old in zip(usable, parts, strict=True)):
        return annotation
    remade: Any = Union if origin is UnionType else Annotated if origin is Annotated else origin
    return remade[usable]


def _remade(kind: Any, inside: tuple[Any, ...]) -> Any:
    if kind in inside:
        raise UsageError(
            f"{kind.__name__} refers to itself. On Python 3.11, import its TypedDict from "
            "typing_extensions."
        )
    fields = {}
    for name, hint in typing.get_type_hints(kind, include_extras=True).items():
        need: Any = Required if name in kind.__required_keys__ else NotRequired
        if get_origin(hint) in (Required, NotRequired):
            need, (hint,) = get_origin(hint), get_args(hint)
        fields[name] = need[with_usable_typed_dicts(hint, (*inside, kind))]
    make: Any = typing_extensions.TypedDict
    remade = make(kind.__name__, fields)
    remade.__doc__ = kind.__doc__
    return remade
