"""Facts: how expressions read them for one call, and what an entry of the ledger does to them."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from turnstate.journal.ledger import Content, Entry
from turnstate.protocols.values import JSON, Object, Unreadable, copied, parse_exactly
from turnstate.support.cached import cached_property
from turnstate.task.cel.evaluation import Frame, Program, run, truth
from turnstate.task.cel.prose import stands_whole
from turnstate.task.cel.values import Failed, Rows, as_key, quoted, read
from turnstate.task.definitions import BoundExpression, Fact, Let, Source
from turnstate.task.tables import Doubt, InDoubt, Key, Lack, NoResult, Table, lack_behind, shown

_MOST_SEEN = 12

Facts = Mapping[Fact, Table]


_NO_CALL = Entry("", ("",), "read", "void", 0, ())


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
        self.fact, self.key, self.failure = fact, key, failure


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


@dataclass(frozen=True)
class Dialogue:
    """What rules know of a conversation beyond its ledger. Each part is worked out if asked."""

    user_texts: Callable[[], Iterable[str]] = list
    """The messages that the user wrote."""
    shown: Callable[[], Iterable[str]] = list
    """The tools whose output the model has read."""
    calls: Callable[[], list[Object]] = list
    """The `tool` and `args` of each call of the latest response."""
    text: str = ""
    """What the user would see, for a rule about text."""
    agreement: Mapping[str, Any] = field(default_factory=dict)
    """For a promise: `approved`, `confirmed` and `roles`."""


_NO_DIALOGUE = Dialogue()


class _UserWords(Rows):
    """What `user_said` looks in."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = list(texts)

    def has(self, key: str) -> bool:
        return any(stands_whole(key, text) for text in self._texts)

    def row(self, key: Any) -> Any:
        return self.all_keys()

    def all_keys(self) -> list[Any]:
        raise Failed("user_said is a function")


class Scope:
    """`tool` is the file's name for the entry's tool. `states` is None for a fact."""

    def __init__(
        self,
        facts: Facts,
        entry: Entry,
        tool: str,
        states: Rows | None = None,
        dialogue: Dialogue = _NO_DIALOGUE,
    ) -> None:
        self._facts, self.entry, self.tool, self._states = facts, entry, tool, states
        self._dialogue = dialogue
        self._kept: dict[object, Any] = {}
        self._item: Any = None
        self._item_reads = 0
        self._kept_for_item: dict[object, Any] = {}

    def use_item(self, item: Any) -> None:
        self._item, self._kept_for_item = item, {}

    def value(self, bound: BoundExpression) -> Any:
        """Evaluate an expression. Raises `Failed`."""
        return self._run(bound.expression.program, bound)

    def holds(self, bound: BoundExpression) -> bool:
        return truth(self.value(bound))

    def text(self, bound: BoundExpression) -> str:
        """Evaluate an expression to words for the user. Raises `Failed`."""
        if not (isinstance(words := self.value(bound), str) and words.strip()):
            raise Failed("its value is no text, or is empty")
        return words

    def _run(self, program: Program, bound: BoundExpression) -> Any:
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
                return datetime.fromtimestamp(self.entry.now or self.entry.at, UTC)
            case "facts":
                return _NamedFacts(names, self._rows)
            case "text":
                return self._dialogue.text
            case "approved" | "confirmed" | "roles":
                return self._dialogue.agreement[name]
            case "calls":
                return self._once(name, self._dialogue.calls)
            case "shown":
                return self._once(name, lambda: sorted({*self._dialogue.shown()}))
            case "user_said":
                return self._once(name, lambda: _UserWords(self._dialogue.user_texts()))
        return self.tool if name == "tool" else self._states

    def _rows(self, fact: Fact) -> FactRows:
        heeds = heeds_failures(fact, self.entry.names, is_write=self.entry.is_write)
        return FactRows(fact, self._facts[fact], heeds_failures=heeds)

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

    def seen_by(self, bound: BoundExpression) -> Object:
        """Return the values that an expression reads, also through its plain lets."""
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


def heeds_failures(fact: Fact, names: Collection[str], *, is_write: bool) -> bool:
    """Return False for a look-up's own facts, or its rules would wait for it to succeed."""
    return is_write or not any(name in source.tools for source in fact.sources for name in names)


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
    """Parse a result that is an object or a list as JSON text, as many tools' are."""
    if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
        with suppress(ValueError, Unreadable, ArithmeticError):
            parse_exactly(result)
            return json.loads(result, parse_float=Decimal)
    return result


class _Update(NamedTuple):
    key: Key
    value: Any = None
    failure: str | None = None
    """Why there is no value."""
    names_row: bool = True
    is_meant: bool = True
    """False where `when` does not hold."""
    lacks: Lack = "waiver"


def before_any_call(fact: Fact) -> Table:
    if fact.initial is None:
        return Table()
    try:
        return Table().with_row(None, Scope({}, _NO_CALL, "").value(fact.initial), _NO_CALL)
    except Failed as failure:
        raise fact.place.error(f"'initial' has no value: {failure}.") from None


def why_unsure(entry: Entry) -> str | None:
    """Say why a write cannot be taken for one that happened. None if it can."""
    if entry.status == "started":
        return f"{entry.name} was started, and its effect is not known"
    if entry.status == "errored":
        return f"{entry.name} reported an error, possibly after some effect"
    if entry.server_id is not None and not entry.is_settled:
        return f"the server ran a tool of its own that is named {entry.name}"
    return None


def after_write(table: Table, fact: Fact, source: Source, scope: Scope) -> Table:
    entry = scope.entry
    unsure = why_unsure(entry)
    for update in (update for update in _updates(source, scope) if update.is_meant):
        if unsure:
            doubt: Doubt | None = Doubt(entry, unsure)
        elif update.failure and update.lacks == "waiver" and fact.subject in entry.waived:
            continue
        else:
            doubt = Doubt(entry, update.failure, lacks=update.lacks) if update.failure else None
        if doubt and not update.names_row:
            table = table.wholly_in_doubt(doubt)
        else:
            table = _with_update(table, update, entry, doubt)
    return table


def after_read(
    table: Table, source: Source, scope: Scope, listed_before: Sequence[Key]
) -> tuple[Table, list[Key]]:
    """Return the table, and the rows that the look-up is for.

    `listed_before` are those that the same look-up gave last time. Where keys come from the result,
    nothing else says which rows a look-up that fails was for.
    """
    entry, updates = scope.entry, list(_updates(source, scope))
    keys = [update.key for update in updates if update.names_row and update.is_meant]
    names_no_row = any(update.is_meant and not update.names_row for update in updates)
    if entry.content.result is None or (names_no_row and not keys):
        keys, failure = [*keys, *listed_before], Doubt(entry, f"{entry.name} gave no result")
        for key in dict.fromkeys(keys):
            table = table.with_look_up(key, failure)
        return table, list(dict.fromkeys(keys))
    if table.failed:
        for key in [*listed_before, *(update.key for update in updates if update.names_row)]:
            table = table.with_look_up(key, None)
    for update in (update for update in updates if update.is_meant and update.names_row):
        doubt = Doubt(entry, update.failure) if update.failure else None
        table = _with_update(table, update, entry, doubt)
    return table, keys or list(listed_before)


def _with_update(table: Table, update: _Update, entry: Entry, doubt: Doubt | None) -> Table:
    # A value that is built on the one before stays in doubt for the same cause.
    before = table.doubts.get(update.key) if update.failure and doubt else None
    if before and before.cause.is_write:
        doubt = before
    return table.with_row(update.key, update.value, entry, doubt)


def keys_set_by(source: Source, scope: Scope) -> list[Key]:
    """Return the keys that a source sets, as far as they are known before the result."""
    updates = _updates(replace(source, value=source.key), scope) if source.key else ()
    return [update.key for update in updates if update.names_row and update.is_meant]


def _updates(source: Source, scope: Scope) -> Iterator[_Update]:
    if source.each is None:
        yield _update(source, scope)
        return
    with suppress(Failed):
        if source.when and not source.when.reads_item and not scope.holds(source.when):
            return
    try:
        if not isinstance(elements := scope.value(source.each), list):
            raise Failed("'each' is not a list")
    except Failed as failure:
        yield _Update(
            None, failure=f"{source.place}: {failure}", names_row=False, lacks=lack_behind(failure)
        )
        return
    for item in _flattened(elements):
        scope.use_item(item)
        yield _update(source, scope)


def _update(source: Source, scope: Scope) -> _Update:
    update = _Update(None)
    try:
        update = _Update(as_key(scope.value(source.key)) if source.key else None)
    except Failed as cause:
        update = _failed(update._replace(names_row=False), source, cause)
    try:
        if source.when and not scope.holds(source.when):
            return update._replace(failure=None, is_meant=False)
    except Failed as cause:
        return _failed(update, source, cause)
    try:
        return update._replace(value=scope.value(source.value))
    except Failed as cause:
        is_set = not update.failure and all(isinstance(x, NoResult) for x in cause.causes)
        update = _failed(update, source, cause)
        return update._replace(lacks="value") if is_set else update


def _failed(update: _Update, source: Source, cause: Failed) -> _Update:
    """Mark an update as failed, unless it has failed already."""
    if update.failure:
        return update
    return update._replace(failure=f"{source.place}: {cause}", lacks=lack_behind(cause))


def _flattened(elements: list[Any]) -> Iterator[Any]:
    for element in elements:
        yield from _flattened(element) if isinstance(element, list) else [element]
