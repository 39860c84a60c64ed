"""Evaluate expressions for one call, on what is known."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

from turnstate.journal.ledger import Content, Entry
from turnstate.protocols.values import JSON, Object, Unreadable, copied, parse_exactly
from turnstate.task.cel.evaluation import Frame, Program, run, truth
from turnstate.task.cel.values import Failed, Rows, quoted, read
from turnstate.task.definitions import Bound, Fact, Let
from turnstate.task.tables import Doubt, InDoubt, Key, NoResult, Table, shown

_MOST_SEEN = 12

Facts = Mapping[Fact, Table]


class Missing(Failed):
    """A look-up would supply what is lacking."""

    def __init__(self, fact: Fact, key: Key, failure: Doubt | None = None) -> None:
        what = f"the fact {fact.name}" if key is None else f"{fact.name}[{shown(key)}]"
        cause = (
            f"in doubt, since call {failure.cause.call_id} gave no result"
            if failure
            else "not known"
        )
        super().__init__(f"{what} is {cause}")
        self.fact, self.key = fact, key


class FactRows(Rows):
    """A fact as expressions see it. What is in doubt is never taken for absent."""

    def __init__(self, fact: Fact, table: Table, *, heeds_failures: bool = True) -> None:
        self._fact, self._table, self._heeds_failures = fact, table, heeds_failures

    def has(self, key: Key) -> bool:
        table = self._table
        if (doubt := table.doubt_on(key)) and doubt.lacks != "value":
            raise InDoubt(f"the fact {self._fact.name}", doubt)
        if self._heeds_failures and (failure := table.failed.get(key)):
            raise Missing(self._fact, key, failure)
        table.require_spelling(key)
        return key in table.rows

    def row(self, key: Key) -> Any:
        if not self.has(key):
            raise Missing(self._fact, key)
        if doubt := self._table.doubt_on(key):
            raise InDoubt(f"the fact {self._fact.name}", doubt)
        return self._table.rows[key]

    def count(self) -> int:
        table = self._table
        for doubt in table.all_doubts() if table.whole_doubt or table.doubts else ():
            if doubt.lacks != "value" and not any(doubt is x for x in table.failed.values()):
                raise InDoubt(f"the fact {self._fact.name}", doubt)
        # To fail to look up what was never known takes no row away, as after a slip of the pen.
        for key in sorted((x for x in table.failed if x in table.rows), key=repr):
            self.has(key)
        return len(table.rows)

    def all_keys(self) -> list[Key]:
        return self._table.keys_in_order() if self.count() else []


class _NamedFacts(Rows):
    """The variable `facts`. It is always followed by a fact's name."""

    def __init__(self, names: Mapping[str, Fact | Let], rows: Callable[[Fact], FactRows]) -> None:
        self._names, self._rows = names, rows

    def has(self, key: str) -> bool:
        fact = self._fact(key)
        return fact.is_table or self._rows(fact).has(None)

    def row(self, key: str) -> Any:
        fact = self._fact(key)
        return self._rows(fact) if fact.is_table else self._rows(fact).row(None)

    def _fact(self, name: str) -> Fact:
        fact = self._names[name]
        assert isinstance(fact, Fact), "a file that names anything else there is refused"
        return fact

    def all_keys(self) -> list[Any]:
        raise Failed("'facts' has no value of its own")


class Scope:
    """`tool` is the file's name for the entry's tool. `states` is None for a fact."""

    def __init__(self, facts: Facts, entry: Entry, tool: str, states: Rows | None = None) -> None:
        self._facts, self.entry, self.tool, self._states = facts, entry, tool, states
        self._kept: dict[object, Any] = {}
        self._item: Any = None
        self._item_reads = 0
        self._kept_for_item: dict[object, Any] = {}

    def use_item(self, item: Any) -> None:
        self._item, self._kept_for_item = item, {}

    def value(self, bound: Bound) -> Any:
        """Raises `Failed`."""
        return self._run(bound.expression.program, bound)

    def holds(self, bound: Bound) -> bool:
        return truth(self.value(bound))

    def _run(self, program: Program, bound: Bound) -> Any:
        return run(program, Frame(partial(self._variable, bound.names), self._once))

    def _variable(self, names: Mapping[str, Fact | Let], name: str) -> Any:
        if isinstance(named := names.get(name), Let):
            return self._once(named, partial(self.value, named.value))
        if named:
            return read(_NamedFacts(names, self._rows).row(name))
        match name:
            case "args":
                return self._arguments
            case "result":
                return self._result
            case "item":
                self._item_reads += 1
                return read(self._item)
            case "given":
                return self.entry.content.given
            case "now":
                return datetime.fromtimestamp(self.entry.at, UTC)
            case "facts":
                return _NamedFacts(names, self._rows)
        return self.tool if name == "tool" else self._states

    def _rows(self, fact: Fact) -> FactRows:
        # A look-up's own rules and sources must not wait for that very look-up to succeed.
        is_own = not self.entry.is_write and _supplies(self.entry.names, fact)
        return FactRows(fact, self._facts[fact], heeds_failures=not is_own)

    def _once(self, key: object, work: Callable[[], Any]) -> Any:
        """Work that does not read `item` is done once for all the rows of an `each`."""
        if key in self._kept:
            value = self._kept[key]
        elif key in self._kept_for_item:
            self._item_reads += 1
            value = self._kept_for_item[key]
        else:
            reads = self._item_reads
            try:
                value = work()
            except Failed as failure:
                value = failure
            (self._kept if reads == self._item_reads else self._kept_for_item)[key] = value
        if isinstance(value, Failed):
            raise value.with_traceback(None)
        return value

    @cached_property
    def _arguments(self) -> Object:
        return exact_arguments(self.entry.content)

    @cached_property
    def _result(self) -> Any:
        if self.entry.content.result is None:
            raise NoResult
        return read(_parsed(*self.entry.content.result))

    def seen_by(self, bound: Bound) -> Object:
        """Return the values that it reads, and those that its plain lets are made of."""
        seen: Object = {}
        for each in (readers := [bound]):
            for path, program in each.expression.paths.items():
                with suppress(Failed):
                    value = self._run(program, each)
                    seen.setdefault(path, quoted(value))
                    let = each.names.get(path)
                    is_plain = not isinstance(value, dict | list | Rows)
                    if is_plain and isinstance(let, Let) and let.value not in readers:
                        readers.append(let.value)
                if len(seen) == _MOST_SEEN:
                    return seen
        return seen


def _supplies(tools: Collection[str], fact: Fact) -> bool:
    return any(tool in source.tools for source in fact.sources for tool in tools)


def exact_arguments(content: Content) -> Object:
    """Return the arguments with every digit of the decimals that a float cannot hold."""
    arguments: Object = copied(content.arguments) if content.exact else content.arguments
    for number in content.exact:
        holder: Any = arguments
        for step in number.path[:-1]:
            holder = holder[step]
        holder[number.path[-1]] = Decimal(number.text)
    return arguments


def _parsed(result: JSON) -> Any:
    """Many tools return an object or a list as JSON text."""
    if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
        with suppress(ValueError, Unreadable, ArithmeticError):
            parse_exactly(result)
            return json.loads(result, parse_float=Decimal)
    return result
