"""Evaluate expressions for one call, on what is known."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from turnstate.protocols.values import Object
from turnstate.task.cel.tree import Node
from turnstate.task.cel.values import Failed, as_key, quoted
from turnstate.task.definitions import Bound, Fact, Let

_MOST_SEEN = 12
# The evaluator copies each table that it is given, so it gets only the needed rows of a long one.
_LONG_TABLE = 64


@dataclass(frozen=True)
class Doubt:
    """What a receipt should have set and could not."""

    keys: frozenset[object]
    """Those of a table's rows. None stands for the whole fact."""
    cause: str


@dataclass(frozen=True)
class Known:
    """The facts. They are never changed in place, so that runs can share them."""

    values: Mapping[Fact, Any] = field(default_factory=dict)
    doubts: Mapping[Fact, Doubt] = field(default_factory=dict)
    number_keys: frozenset[tuple[str, str]] = frozenset()
    """By machine, the keys that were whole numbers. The journal has every key as text."""


class Scope:
    """What is in doubt is withheld from an expression that could take it for absent."""

    def __init__(self, known: Known, built_in: Mapping[str, Any]) -> None:
        self._known, self._built_in = known, built_in
        self._lets: dict[Let, Any] = {}

    @property
    def has_given(self) -> bool:
        return bool(self._built_in.get("given"))

    def with_item(self, item: Any) -> "Scope":
        return Scope(self._known, {**self._built_in, "item": item})

    def value(self, bound: Bound) -> Any:
        """Raises `Failed`."""
        expression, causes = bound.expression, list[Failed]()
        values = {x: self._built_in[x] for x in expression.variables if x in self._built_in}
        values["facts"] = facts = {}
        for named in bound.uses:
            is_asked_for = named.name in expression.fact_names
            try:
                facts[named.name] = values[named.name] = self._value_of(named, bound, is_asked_for)
            except Failed as cause:
                causes.append(cause)
                if is_asked_for and named in self._known.doubts:
                    values.pop("facts", None)
        if "states" in values:
            try:
                values["states"] = self._states_for(bound)
            except Failed as cause:
                causes.append(cause)
                del values["states"]
        try:
            return expression.evaluate(values)
        except Failed as failure:
            raise (
                next(iter(causes), failure) if "No value with name" in str(failure) else failure
            ) from None

    def _value_of(self, named: Fact | Let, bound: Bound, is_asked_for: bool) -> Any:
        if isinstance(named, Let):
            if named not in self._lets:
                try:
                    self._lets[named] = self.value(named.value)
                except Failed as failure:
                    self._lets[named] = failure
            if isinstance(value := self._lets[named], Failed):
                raise value
            return value
        table = Node("name", named.name)
        if (doubt := self._known.doubts.get(named)) and (
            None in doubt.keys or is_asked_for or self._may_miss(bound, table, doubt.keys)
        ):
            raise Failed(f"the fact {named.name} is in doubt: {doubt.cause}")
        if named not in self._known.values:
            raise Failed(f"the fact {named.name} is not known")
        value = self._known.values[named]
        if named.is_table and len(value) > _LONG_TABLE and not is_asked_for:
            with suppress(Failed):
                keys = [self._key(bound, path) for path, _ in bound.expression.reads_of(table)]
                return {key: value[key] for key in keys if key in value}
        return value

    def _states_for(self, bound: Bound) -> Object:
        """A state that is not known is None until here."""
        states, read = {}, bound.expression.fields_of("states")
        for name, state in self._built_in["states"].items():
            copies = state if isinstance(state, dict) else {}
            table = Node("field", name, (Node("name", "states"),))
            unknown = {key for key, each in copies.items() if each is None}
            if read & {name, None} and (
                state is None
                or (unknown and (None in read or self._may_miss(bound, table, unknown)))
            ):
                raise Failed(f"the state of {name} is not known")
            if state is not None:
                states[name] = {x: y for x, y in copies.items() if y} if copies else state
        return states

    def _may_miss(self, bound: Bound, table: Node, keys: Collection[object]) -> bool:
        """Whether it could find one of these rows absent. To look one up is an error anyway."""
        reads = bound.expression.reads_of(table)
        try:
            return any(self._key(bound, path) in keys for path, is_lookup in reads if not is_lookup)
        except Failed:
            return True

    def _key(self, bound: Bound, path: str | None) -> object:
        if path is None:
            raise Failed("it may be any key")
        return as_key(self.value(bound.part(path)))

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
                    value = self.value(each.part(path))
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
        exact: list[tuple[Fact, str | None]] = []
        possible: list[tuple[Fact, str | None]] = []
        for each in bound.with_lets:
            for name, path in each.expression.lookups:
                fact = each.names.get(name)
                if isinstance(fact, Fact) and fact.is_table and (name, path) not in tested:
                    with suppress(Failed):
                        key = self._key(each, path) if path else lacking[1]
                        if key not in self._known.values.get(fact, ()):
                            (exact if path else possible).append((fact, str(key)))
        return exact if lacking[1] in (key for _, key in exact) else exact + possible
