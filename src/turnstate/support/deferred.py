"""Dataclass instances that are made when they are first looked at."""

import copyreg
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import fields
from functools import cache
from typing import Any, TypeVar

_set = object.__setattr__
_depth = ContextVar("depth", default=0)
"""How many instances are being made, each inside the one before."""
_DEEPEST = 8


class Deferrable:
    """The base of a dataclass with slots, whose instances `deferred` can stand in for."""

    __slots__ = ("_source",)
    _source: list[Any]
    """The function that makes the instance, and after it what that has returned."""


T = TypeVar("T", bound=Deferrable)


def deferred(kind: type[T], make: Callable[[], T], known: dict[str, Any]) -> T:
    """Return an instance with the known fields, which calls `make` once another is asked for.

    It then turns into an ordinary instance, so that no later use is any slower. `make` may be cut
    short and called again.
    """
    instance: T = object.__new__(_stand_in_for(kind))  # type: ignore[arg-type]
    _set(instance, "_source", [make])
    for name, value in known.items():
        _set(instance, name, value)
    return instance


def is_deferred(instance: Deferrable) -> bool:
    return isinstance(instance, _StandIn)


class _TooDeep(BaseException):
    """Cuts short a chain that would overflow the stack. It has the instances, the deepest last."""


def fill(instance: Deferrable) -> None:
    """Make a deferred instance now. Threads may do so at once, and all get the same fields."""
    if (depth := _depth.get()) == _DEEPEST:
        raise _TooDeep(instance)
    waiting, token = [instance], _depth.set(depth + 1)
    try:
        while waiting:
            try:
                _fill_one(waiting[-1])
                waiting.pop()
            except _TooDeep as deeper:
                if depth:
                    raise _TooDeep(instance, *deeper.args) from None
                waiting += deeper.args
    finally:
        _depth.reset(token)


def _fill_one(instance: Deferrable) -> None:
    if not (is_deferred(instance) and (source := instance._source)):
        return
    source.append(source[0]())
    made = source[1]
    for field in fields(made):
        try:
            object.__getattribute__(instance, field.name)
        except AttributeError:
            _set(instance, field.name, getattr(made, field.name))
    _set(instance, "__class__", type(made))
    _set(instance, "_source", [])


class _StandIn(Deferrable):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        fill(self)
        return object.__getattribute__(self, name)

    def __eq__(self, other: object) -> bool:
        fill(self)
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        fill(self)
        reduce = copyreg.dispatch_table.get(type(self))
        return reduce(self) if reduce else self.__reduce_ex__(protocol)


@cache
def _stand_in_for(kind: type) -> Any:
    return type(kind.__name__, (_StandIn, kind), {"__slots__": ()})
