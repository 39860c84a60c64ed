"""Fold receipts into facts. The latest wins."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from turnstate.task.cel.values import Failed, as_key
from turnstate.task.definitions import Fact, Source
from turnstate.task.scope import Doubt, Known, Scope

_IN_DOUBT = object()
_Update = tuple[object, Any]
"""A key, or None for the whole fact, and its new value."""


def before_any_call(facts: Iterable[Fact]) -> Known:
    values: dict[Fact, Any] = {}
    for fact in facts:
        try:
            if fact.is_table or fact.initial:
                values[fact] = Scope(Known(), {}).value(fact.initial) if fact.initial else {}
        except Failed as failure:
            raise fact.place.error(f"'initial' has no value: {failure}.") from None
    return Known(values)


def learn(
    known: Known, sources: Iterable[tuple[Fact, Source]], scope: Scope, *, only_read: bool
) -> Known:
    """Every source sees the facts as they were before."""
    values, doubts = dict(known.values), dict(known.doubts)
    for fact, source in sources:
        causes: list[Failed] = []
        updates = list(_updates(source, scope, causes))
        before = doubts.pop(fact, Doubt(frozenset(), ""))
        doubted = set(before.keys)
        if not fact.is_table:
            for _, value in updates:
                values[fact], doubted = value, {None} if value is _IN_DOUBT else set()
        elif updates and fact in values:
            rows = values[fact] = dict(values[fact])
            for key, value in updates:
                # A read that names no row is as good as one that was never made.
                if value is _IN_DOUBT and not (key is None and only_read):
                    doubted.add(key)
                    rows.pop(key, None)
                elif value is not _IN_DOUBT:
                    doubted.discard(key)
                    rows[key] = value
        if None in doubted:
            values.pop(fact, None)
        if doubted:
            doubts[fact] = Doubt(frozenset(doubted), before.cause or f"{source.place}: {causes[0]}")
    return replace(known, values=values, doubts=doubts)


def _updates(source: Source, scope: Scope, causes: list[Failed]) -> Iterator[_Update]:
    if source.each is None:
        yield from _update(source, scope, causes)
        return
    with suppress(Failed):
        if source.when and not scope.holds(source.when):
            return
    try:
        if not isinstance(elements := scope.value(source.each), list):
            raise Failed("'each' is not a list")
    except Failed as cause:
        causes.append(cause)
        yield None, _IN_DOUBT
        return
    for item in _flattened(elements):
        yield from _update(source, scope.with_item(item), causes)


def _update(source: Source, scope: Scope, causes: list[Failed]) -> Iterator[_Update]:
    def key() -> object:
        return source.key and as_key(scope.value(source.key))

    try:
        if source.when is None or scope.holds(source.when):
            yield key(), scope.value(source.value)
    except Failed as cause:
        causes.append(cause)
        try:
            yield key(), _IN_DOUBT
        except Failed:
            yield None, _IN_DOUBT


def _flattened(elements: list[Any]) -> Iterator[Any]:
    for element in elements:
        yield from _flattened(element) if isinstance(element, list) else [element]
