"""Facts as tables whose keys are not known, and what a call does to them, as in `task/facts.py`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import z3

from turnstate.checking.proving.shapes import Shape
from turnstate.checking.proving.terms import (
    Term,
    all_of,
    any_of,
    as_real,
    choose,
    combined,
    equal,
    identity,
    implies,
    is_symbolic,
    negated,
)
from turnstate.checking.proving.translation import SymbolicScope
from turnstate.checking.proving.unknowns import unknown
from turnstate.checking.proving.values import (
    FAILURE,
    Elements,
    Fields,
    Listed,
    Member,
    Value,
    World,
    single,
)
from turnstate.checking.uses import NUMBERS
from turnstate.task.cel.tree import path_text
from turnstate.task.definitions import Source

_MOST_ASKED, _DEEPEST_LISTS = 4, 3
NO_KEY = single("int", 0)
"""That of the one row of a fact without `key`, and of the one copy of a machine without `per`."""


class Row(NamedTuple):
    value: Value = FAILURE
    """It fails unless the row is there, and is in no doubt."""
    is_there: Term = False
    is_in_doubt: Term = False
    """Whether even its being there is in doubt."""
    is_doubted_by_write: Term = False
    has_failed: Term = False
    """Whether its latest look-up failed."""


def either_row(world: World, condition: Term, then: Row, otherwise: Row) -> Row:
    if not is_symbolic(condition):
        return then if condition else otherwise
    flags = (choose(condition, *pair) for pair in zip(then[1:], otherwise[1:], strict=True))
    return Row(world.either(condition, then.value, otherwise.value), *flags)


@dataclass
class Layout:
    """What a table may hold."""

    row: Shape = field(default_factory=Shape)
    key: Shape = field(default_factory=Shape)
    is_counted: bool = False
    """Whether some expression takes its size, or loops over it."""
    is_summed: bool = False

    @property
    def kind_of_sum(self) -> str | None:
        """That of the sum of its rows, if a proof keeps track of that."""
        if not (self.is_summed and self.row.kinds and self.row.kinds <= {*NUMBERS}):
            return None
        return "int" if self.row.kinds == {"int"} else "number"

    def shares_of(self, row: Row) -> list[Term]:
        """Return what a row adds to each of `Table.counts`."""
        is_unsure = any_of(row.is_in_doubt, all_of(row.is_there, row.has_failed))
        lacks_value = all_of(row.is_there, negated(row.value.exists))
        flags = row.is_there, row.is_in_doubt, is_unsure, lacks_value
        amount = self.zeros[-1]
        for option in row.value.of_kind(*NUMBERS) if self.kind_of_sum else ():
            own = option.content if self.kind_of_sum == "int" else as_real(option.content)
            amount = choose(option.when, own, amount)
        return [*(choose(flag, 1, 0) for flag in flags), amount]

    @property
    def zeros(self) -> tuple[Term, ...]:
        return 0, 0, 0, 0, as_real(0) if self.kind_of_sum == "number" else 0


@dataclass(frozen=True, eq=False)
class Table:
    world: World
    layout: Layout
    base: Callable[[Term], Row]
    """Gives the row for a key's code, before the changes."""
    changes: tuple[tuple[Term, Term, Row], ...] = ()
    is_in_doubt: Term = False
    counts: tuple[Term, ...] = ()
    """If it is counted: its rows, those in doubt, those in doubt or whose look-up has failed, those
    without a value, and their sum."""
    keys: tuple[Member, ...] = ()
    """All of them, in a search."""

    def row(self, code: Term) -> Row:
        def find() -> Row:
            row = self.base(code)
            for when, other, changed in self.changes:
                row = either_row(self.world, all_of(when, equal(code, other)), changed, row)
            return row

        return self.world.once((self, identity(code)), find)

    def code_of(self, key: Value) -> tuple[Term, Term]:
        is_key, code = self.world.keys_in(key)
        if key is not NO_KEY:
            self.world.keys.setdefault(identity(code), (code, key))
        return is_key, code

    def changed(self, when: Term, key: Value, change: Callable[[Row], Row]) -> "Table":
        is_key, code = self.code_of(key)
        if (when := all_of(when, is_key)) is False:
            return self
        after = change(before := self.row(code))
        table = replace(self, changes=(*self.changes, (when, code, after)))
        if not self.layout.is_counted:
            return table
        shares = zip(self.counts, *map(self.layout.shares_of, (before, after)), strict=True)
        counts = (
            choose(when, combined(operator.add, count, combined(operator.sub, new, old)), count)
            for count, old, new in shares
        )
        added = Member(all_of(when, after.is_there, negated(before.is_there)), key)
        return replace(table, counts=tuple(counts), keys=(*self.keys, added))

    def replaced(self, when: Term, other: "Table") -> "Table":
        """Return the other table where the condition holds. A search cannot count the result."""
        return Table(
            self.world,
            self.layout,
            lambda code: either_row(self.world, when, other.row(code), self.row(code)),
            is_in_doubt=choose(when, other.is_in_doubt, self.is_in_doubt),
            counts=tuple(choose(when, *x) for x in zip(other.counts, self.counts, strict=True)),
        )


def first_table(world: World, layout: Layout, initial: Value | None = None) -> Table:
    row, counts = Row() if initial is None else Row(initial, True), layout.zeros
    return Table(world, layout, lambda _: row, counts=counts if layout.is_counted else ())


def any_table(world: World, layout: Layout, make: Callable[[], Row] | None = None) -> Table:
    """Return a table of which nothing is known, except that one key has one row."""
    made: list[tuple[Term, Row]] = []
    counts: list[Term] = []
    if layout.is_counted:
        any_sum = world.unknown(z3.Real if layout.kind_of_sum == "number" else z3.Int)
        counts = [*(world.whole(0) for _ in layout.zeros[1:]), any_sum if layout.kind_of_sum else 0]

    def any_row() -> Row:
        is_there, is_in_doubt, is_doubted_by_write, has_failed = (world.truth() for _ in range(4))
        is_sure = all_of(is_there, negated(is_in_doubt), negated(is_doubted_by_write))
        value = unknown(world, layout.row).where(is_sure)
        row = Row(value, is_there, is_in_doubt, is_doubted_by_write, has_failed)
        world.assume(implies(any_of(is_in_doubt, is_doubted_by_write), is_there))
        if layout.is_counted:
            shares = zip(counts[:-1], layout.shares_of(row), strict=False)
            world.assume(*(count >= share for count, share in shares))
        return row

    def base(code: Term) -> Row:
        def find() -> Row:
            row = own = (make or any_row)()
            for other, earlier in reversed(made):
                row = either_row(world, equal(code, other), earlier, row)
            made.append((code, own))
            return row

        return world.once((base, identity(code)), find)

    is_in_doubt = False if make else world.truth()
    return Table(world, layout, base, is_in_doubt=is_in_doubt, counts=tuple(counts))


@dataclass(frozen=True)
class FactRows(Fields):
    """A fact as expressions see it."""

    table: Table
    heeds_failures: bool

    def _found(self, key: Value) -> tuple[Term, Row]:
        is_key, code = self.table.code_of(NO_KEY if key.identity == NO_KEY.identity else key)
        row = self.table.row(code)
        has_failed = all_of(self.heeds_failures, row.has_failed)
        is_unsure = any_of(self.table.is_in_doubt, row.is_in_doubt, has_failed)
        return all_of(is_key, negated(is_unsure)), row

    def has(self, key: Value) -> Value:
        is_sure, row = self._found(key)
        return single("bool", row.is_there, is_sure)

    def row(self, key: Value) -> Value:
        is_sure, row = self._found(key)
        return row.value.where(is_sure)

    def total(self) -> Value | None:
        table = self.table
        if table.world.is_search or not (kind := table.layout.kind_of_sum):
            return None
        *_, without_value, amount = table.counts
        return single(kind, amount, all_of(self.keys().exists, equal(without_value, 0)))

    def keys(self) -> Value:
        table = self.table
        unsure = table.counts[2 if self.heeds_failures else 1]
        is_sure = all_of(negated(table.is_in_doubt), equal(unsure, 0))
        if table.world.is_search:
            return single("list", Listed(table.world, table.keys), is_sure)
        return single("list", table.world.once((table, "keys"), lambda: _Keys(table)), is_sure)


class _Keys(Elements):
    """A table's keys in a proof: one sample for each loop, and each key that was asked for."""

    is_whole = False

    def __init__(self, table: Table) -> None:
        self._table, self.length = table, table.counts[0]
        self._samples: dict[object, Value] = {}

    def members(self, purpose: object) -> Sequence[Member]:
        table, world = self._table, self._table.world
        sample = self._sample(purpose)
        asked = (key for _, key in world.keys.values() if key not in self._samples.values())
        plain = [key for key in asked if len(key.of_kind("string", "int")) == len(key.options)]
        keys = [
            sample,
            *(x for x in self._samples.values() if x is not sample),
            *plain[:_MOST_ASKED],
        ]
        found = ((key, *table.code_of(key)) for key in keys)
        return [Member(all_of(fits, table.row(code).is_there), key) for key, fits, code in found]

    def at(self, place: Term) -> Value:
        return self._sample(identity(place))

    def _sample(self, purpose: object) -> Value:
        table, world = self._table, self._table.world
        if purpose not in self._samples:
            self._samples[purpose] = key = unknown(world, table.layout.key)
            world.assume(implies(self.length > 0, table.row(table.code_of(key)[1]).is_there))
        return self._samples[purpose]


class Ending(NamedTuple):
    """How a call ends. Its conditions include that the call is made."""

    is_write: bool
    has_result: Term
    lacks_result: Term
    """It succeeded without one, or its result is withheld. For a read, also that it failed."""
    is_unsure: Term
    """A write may have happened, and may not."""


class _Update(NamedTuple):
    when: Term
    key: Value
    is_meant: Term
    is_certain: Term
    """Whether `when` holds, and has not failed."""
    value: Value


ScopeFor = Callable[[Value | None], SymbolicScope]
"""Makes the scope for an `item`."""


def after_call(table: Table, source: Source, scope_for: ScopeFor, ending: Ending) -> Table:
    world, has_ended = table.world, any_of(*ending[1:])
    if source.each and not world.is_search:
        world.place = str(source.place)
        world.leave_free("the rows that 'each' makes")
        return table.replaced(has_ended, any_table(world, table.layout))
    if not (ending.is_write or _names_its_row(source)):
        table = _with_earlier_look_ups(table, has_ended, ending)
    for update in updates_of(world, source, scope_for):
        if ending.is_write:
            table = _after_write(table, source, update, ending)
        else:
            table = _after_read(table, update, ending)
    return table


def updates_of(world: World, source: Source, scope_for: ScopeFor) -> Iterator[_Update]:
    scope = scope_for(None)
    if source.each is None:
        yield _update(True, source, scope)
        return
    is_meant = True
    if source.when and not source.when.reads_item:
        is_meant = negated(scope.value(source.when).is_false)
    listed = Value(scope.value(source.each).of_kind("list"))
    yield _Update(all_of(is_meant, negated(listed.exists)), FAILURE, True, False, FAILURE)
    for when, item in _flattened(listed, is_meant, _DEEPEST_LISTS):
        yield _update(when, source, scope_for(item))


def _flattened(value: Value, when: Term, depth: int) -> Iterator[tuple[Term, Value]]:
    lists = value.of_kind("list") if depth else []
    for option in lists:
        for member in option.content.members("each"):
            yield from _flattened(member.value, all_of(when, option.when, member.when), depth - 1)
    if others := [option for option in value.options if option.kind != "list" or not depth]:
        item = Value(others) if lists else value
        yield all_of(when, item.exists), item


def _update(when: Term, source: Source, scope: SymbolicScope) -> _Update:
    test = scope.value(source.when) if source.when else single("bool", True)
    key = scope.value(source.key) if source.key else NO_KEY
    return _Update(when, key, negated(test.is_false), test.is_true, scope.value(source.value))


def _after_write(table: Table, source: Source, update: _Update, ending: Ending) -> Table:
    world, when = table.world, all_of(update.when, update.is_meant, any_of(*ending[1:]))
    has_failed = negated(all_of(update.is_certain, update.value.exists))
    lacks_only_value = all_of(
        ending.lacks_result, update.is_certain, _fails_only_for_result(world, source)
    )

    def change(before: Row) -> Row:
        is_doubted = any_of(ending.is_unsure, has_failed)
        keeps_doubt = all_of(has_failed, before.is_doubted_by_write)
        is_in_doubt = choose(
            keeps_doubt, before.is_in_doubt, all_of(is_doubted, negated(lacks_only_value))
        )
        return Row(update.value.where(negated(is_doubted)), True, is_in_doubt, is_doubted)

    names_no_row = all_of(when, negated(world.keys_in(update.key)[0]))
    table = replace(table, is_in_doubt=any_of(table.is_in_doubt, names_no_row))
    return table.changed(when, update.key, change)


def _fails_only_for_result(world: World, source: Source) -> Term:
    if "result" not in source.value.variables:
        return False
    path = path_text(source.value.expression.tree, frozenset()) or ""
    return True if path.partition(".")[0] == "result" and "[" not in path else world.truth()


def _after_read(table: Table, update: _Update, ending: Ending) -> Table:
    world = table.world
    is_sure = all_of(update.is_certain, update.value.exists)

    def change(before: Row) -> Row:
        is_doubted_by_write = all_of(negated(is_sure), before.is_doubted_by_write)
        is_in_doubt = choose(is_doubted_by_write, before.is_in_doubt, negated(is_sure))
        new = Row(update.value.where(is_sure), True, is_in_doubt, is_doubted_by_write)
        kept = before._replace(has_failed=ending.lacks_result)
        return either_row(world, all_of(ending.has_result, update.is_meant), new, kept)

    has_effect = any_of(ending.has_result, all_of(ending.lacks_result, update.is_meant))
    return table.changed(all_of(update.when, has_effect), update.key, change)


def _names_its_row(source: Source) -> bool:
    """Return whether a look-up with the same arguments is always for the same row."""
    key, when = (bound.variables if bound else set() for bound in (source.key, source.when))
    reads_facts = any(bound and bound.facts for bound in (source.key, source.when))
    is_plain = key <= {"args", "tool"} and when <= {"args", "tool", "result"}
    return is_plain and not (reads_facts or source.each)


def _with_earlier_look_ups(table: Table, has_ended: Term, ending: Ending) -> Table:
    """Allow for the rows that the same look-up gave before. A search avoids such a failure."""
    world = table.world
    if world.is_search:
        world.preferences.append(negated(ending.lacks_result))
        return table
    other = any_table(world, table.layout)

    def base(code: Term) -> Row:
        return table.row(code)._replace(has_failed=other.row(code).has_failed)

    counts = (*table.counts[:2], *other.counts[2:3], *table.counts[3:])
    return table.replaced(has_ended, replace(table, base=base, changes=(), counts=counts))
