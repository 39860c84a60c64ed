"""Evaluate expressions for one call, on what is known."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from turnstate.protocols.values import Object
from turnstate.task.cel.values import Failed, as_key, quoted
from turnstate.task.definitions import Bound, Fact, Let

_MOST_SEEN = 12


@dataclass(frozen=True)
class Known:
    """The facts. They are never changed in place, so that runs can share them."""

    values: Mapping[Fact, Any] = field(default_factory=dict)
    doubts: Mapping[Fact, frozenset[object]] = field(default_factory=dict)
    """What a receipt should have set and could not: a table's keys, or None for a whole fact."""


class _Reading:
    """One way to read the facts: with all that is in doubt absent, or there and null."""

    def __init__(self, known: Known, built_in: Mapping[str, Any], *, has_doubtful: bool) -> None:
        self._known, self._built_in, self._has_doubtful = known, built_in, has_doubtful
        self._lets: dict[Let, Any] = {}

    def value(self, bound: Bound) -> Any:
        expression, causes = bound.expression, list[Failed]()
        values = {x: self._built_in[x] for x in expression.variables if x in self._built_in}
        facts = {}
        for named in bound.uses:
            try:
                facts[named.name] = values[named.name] = self._value_of(named)
            except Failed as cause:
                causes.append(cause)
        try:
            return expression.evaluate(values | {"facts": facts})
        except Failed as failure:
            raise (
                next(iter(causes), failure) if "No value with name" in str(failure) else failure
            ) from None

    def _value_of(self, named: Fact | Let) -> Any:
        if isinstance(named, Let):
            if named not in self._lets:
                try:
                    self._lets[named] = self.value(named.value)
                except Failed as failure:
                    self._lets[named] = failure
            if isinstance(value := self._lets[named], Failed):
                raise value
            return value
        doubts = self._known.doubts.get(named, frozenset()) if self._has_doubtful else frozenset()
        if None in doubts:
            return None
        if named not in self._known.values:
            raise Failed(f"the fact {named.name} is not known")
        value = self._known.values[named]
        return value | dict.fromkeys(doubts) if doubts else value


class Scope:
    def __init__(self, known: Known, built_in: Mapping[str, Any]) -> None:
        self._known, self._built_in = known, built_in
        self._plain = _Reading(known, built_in, has_doubtful=False)

    def with_item(self, item: Any) -> "Scope":
        return Scope(self._known, {**self._built_in, "item": item})

    def value(self, bound: Bound) -> Any:
        """Raises `Failed`, also if the value depends on something that is in doubt."""
        value = self._plain.value(bound)
        if doubtful := [fact.name for fact in bound.facts if fact in self._known.doubts]:
            with suppress(Failed):
                if _Reading(self._known, self._built_in, has_doubtful=True).value(bound) == value:
                    return value
            raise Failed(f"a receipt has left the fact {doubtful[0]} in doubt")
        return value

    def holds(self, bound: Bound) -> bool:
        if not isinstance(value := self.value(bound), bool):
            raise Failed("its value is neither true nor false")
        return value

    def seen_by(self, bound: Bound) -> Object:
        """The values that it reads, and those that its plain lets are made of."""
        seen: Object = {}
        for each in (readers := [bound]):
            for path in each.expression.paths:
                with suppress(Failed):
                    value = self._plain.value(each.part(path))
                    seen.setdefault(path, quoted(value))
                    let = each.names.get(path)
                    if isinstance(let, Let) and not isinstance(value, dict | list):
                        readers += [let.value] * (let.value not in readers)
                if len(seen) == _MOST_SEEN:
                    return seen
        return seen

    def missing_for(self, bound: Bound, failure: Failed) -> list[tuple[Fact, str | None]]:
        """The facts whose lack it failed for, each with the key if it is a table's row."""
        expressions = [each.expression for each in bound.with_lets]
        tested = {test for expression in expressions for test in expression.tests}
        if str(failure).startswith("the fact "):
            unknown = (fact for fact in bound.facts if fact not in self._known.values)
            return [(fact, None) for fact in unknown if (fact.name, None) not in tested]
        lacking = re.fullmatch("Key not found in map : [\"']?(.*?)[\"']?", str(failure))
        if not lacking or any(lacking[1] in expression.field_names for expression in expressions):
            return []
        missing: list[tuple[Fact, str | None]] = []
        for each in bound.with_lets:
            for name, path in each.expression.lookups:
                fact = each.names.get(name)
                if isinstance(fact, Fact) and fact.is_table and (name, path) not in tested:
                    with suppress(Failed):
                        key = as_key(self._plain.value(each.part(path))) if path else lacking[1]
                        missing += [(fact, str(key))] * (
                            key not in self._known.values.get(fact, ())
                        )
        return missing
