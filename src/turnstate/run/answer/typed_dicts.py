"""Before Python 3.12, pydantic takes only the `TypedDict` of `typing_extensions`."""

import sys
import typing
from types import UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin

import typing_extensions

from turnstate.errors import UsageError


def with_usable_typed_dicts(annotation: Any, inside: tuple[Any, ...] = ()) -> Any:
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
