"""A task machine as a table of numbers, which is worked out by running the real one.

A copy can be in only so many situations: a state, with or without a doubt or a failed look-up. Each
gets a number, and `Task.after` says which follows from which.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal, NamedTuple, get_args

from turnstate.checking.proving.shapes import Shape
from turnstate.checking.proving.tables import NO_KEY, Layout, Row, Table, any_table
from turnstate.checking.proving.terms import Term, all_of, any_of, choose, equal, identity, negated
from turnstate.checking.proving.unknowns import TEXT, unknown
from turnstate.checking.proving.values import Fields, Option, Value, World, known, single
from turnstate.checking.tools import KnownTool, Tools
from turnstate.checking.uses import NUMBERS
from turnstate.journal.ledger import Content, Entry, Status
from turnstate.machine.firing import GuardFailure, Machine
from turnstate.machine.spec import Guard, Vocabulary
from turnstate.task import tables
from turnstate.task.cel.values import Failed, as_key
from turnstate.task.policy import Copies
from turnstate.task.task import Move, Task

Answer = Literal["true", "false", "failed", "raised"]
"""Of a guard. Only one in Python can raise."""
_MOST_SITUATIONS = 2000
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]{0,999}")
LAYOUT = Layout(Shape({"int"}))


class TooLarge(Exception):
    pass


class _Unanswered(Exception):
    """Its argument is the guard that was asked."""


class _Branch(NamedTuple):
    source: int
    ending: str
    answers: tuple[tuple[str, Answer], ...]
    dest: int


class Situations:
    def __init__(self, task: Task, tools: Tools) -> None:
        self.task, self._key = task, "key" if task.per else ""
        self._answers: dict[str, Answer] = {}
        guards = {name: Guard(partial(self._answer, name)) for name in task.spec.guard_names}
        self._asking = Task(Machine(task.spec, Vocabulary(guards, {}), []), is_read=task.is_read)
        self._copies = [tables.Table()]
        self._numbers = {self._outline(self._copies[0]): 0}
        self.branches: dict[KnownTool, list[_Branch]] = {
            tool: [] for tool in tools.values() if task.name_for(tool.names) in task.tools
        }
        for number, copies in enumerate(self._copies):
            for tool in (tool for tool in self.branches if self.allows(number, tool)):
                self.branches[tool] += self._branches_from(number, copies, tool)

    def __len__(self) -> int:
        return len(self._copies)

    def state_in(self, number: int) -> str | None:
        """Return the state of a copy in no doubt."""
        copies = self._copies[number]
        return None if copies.doubts else self.task.state_in(copies, self._key)

    def has_moved(self, number: int) -> bool:
        return self._key in self._copies[number].rows

    def allows(self, number: int, tool: KnownTool) -> bool:
        task, copies = self.task, self._copies[number]
        try:
            task.require_certain(copies, self._key, self._entry(tool))
        except Failed:
            return False
        return task.allows(task.state_in(copies, self._key), task.name_for(tool.names))

    def as_read(self, number: int, tool: KnownTool | None, *, is_own: bool) -> str | bool | None:
        """Return what `states` shows to a call: a state, False for no such copy, or None."""
        entry = self._entry(tool)
        entry = entry if is_own else replace(entry, content=Content())
        with suppress(Failed):
            copies = Copies(self.task, self._copies[number], entry)
            return copies.has(self._key) and copies.row(self._key)
        return None

    def _entry(self, tool: KnownTool | None, status: Status = "succeeded") -> Entry:
        content = Content(arguments={str(self.task.per): self._key}, result=(None,))
        effect: Literal["read", "write"] = "write" if tool and tool.is_write else "read"
        return Entry("-1", tool.names if tool else ("",), effect, status, 0, (), content=content)

    def _answer(self, name: str, _: object) -> bool:
        if (answer := self._answers.get(name)) is None:
            raise _Unanswered(name)
        if answer in ("failed", "raised"):
            raise Failed if answer == "failed" else GuardFailure
        return answer == "true"

    def _outline(self, copies: tables.Table) -> object:
        doubt, failure = copies.doubts.get(self._key), copies.failed.get(self._key)
        cause = doubt and (doubt.state, doubt.cause.is_write or doubt.cause.names)
        return copies.rows.get(self._key, ""), cause, failure and failure.cause.names

    def _branches_from(
        self, number: int, copies: tables.Table, tool: KnownTool
    ) -> Iterator[_Branch]:
        mishap: Status = "errored" if tool.is_write else "failed"
        endings: dict[str, Status] = {"has_succeeded": "succeeded", "has_mishap": mishap}
        for ending, status in endings.items():
            move = Move(self._entry(tool, status), self.task.name_for(tool.names), bool, str)
            for answers in (open_answers := [dict[str, Answer]()]):
                self._answers = answers
                try:
                    after, _ = self._asking.after(copies, move)
                except _Unanswered as asked:
                    is_python = str(asked) in self.task.spec.own_guards
                    possible = get_args(Answer)[: 4 if is_python else 3]
                    open_answers += (answers | {str(asked): each} for each in possible)
                else:
                    yield _Branch(number, ending, tuple(answers.items()), self._number_of(after))
                if len(open_answers) + len(self._copies) > _MOST_SITUATIONS:
                    raise TooLarge(f"the machine {self.task.name} is too large to reason about")

    def _number_of(self, copies: tables.Table) -> int:
        number = self._numbers.setdefault(self._outline(copies), len(self._copies))
        if number == len(self._copies):
            self._copies.append(copies)
        return number

    def where(self, number: Term, holds: Callable[[int], object]) -> Term:
        """Return whether a copy is in one of the situations that pass a test."""
        found = [each for each in range(len(self)) if holds(each)]
        return True if len(found) == len(self) else any_of(*(equal(number, x) for x in found))

    def after(
        self,
        number: Term,
        tool: KnownTool,
        endings: Mapping[str, Term],
        answers: Callable[[str], Mapping[Answer, Term]],
    ) -> Term:
        ways: dict[int, list[Term]] = {}
        answers = cache(answers)
        for branch in (branch for branch in self.branches[tool] if branch.dest != branch.source):
            given = (answers(guard).get(answer, False) for guard, answer in branch.answers)
            way = all_of(equal(number, branch.source), endings[branch.ending], *given)
            ways.setdefault(branch.dest, []).append(way)
        for dest, conditions in ways.items():
            number = choose(any_of(*conditions), dest, number)
        return number


def situation_in(row: Row) -> Term:
    return row.value.options[0].content


def as_row(number: Term) -> Row:
    return Row(single("int", number), True)


def any_copies(world: World, situations: Situations) -> Table:
    return any_table(world, LAYOUT, lambda: as_row(world.whole(0, len(situations) - 1)))


def copy_key(world: World, key: Value, kind: str) -> Value:
    """Return a key as one of that kind, since 7 and "7" name one copy."""

    def converted(option: Option) -> Value:
        is_key = world.keys_in(Value([option]))[0]
        if is_key is False or option.kind in (NUMBERS if kind == "int" else ["string"]):
            return Value([option])
        if option.is_known and kind == "string":
            return known(world, str(as_key(option.content))).where(is_key)
        if option.is_known and _WHOLE_NUMBER.fullmatch(str(option.content)):
            return known(world, int(option.content)).where(is_key)
        # Nothing here says which text a number is, so it may be any.
        name = "copy key", kind, option.kind, identity(option.content)
        return world.once(name, lambda: unknown(world, Shape({kind}))).where(is_key)

    return world.joined(x for option in key.options for x in converted(option).options)


@dataclass(frozen=True)
class CopyRows(Fields):
    """A machine's copies as `states` shows them to a call."""

    situations: Situations
    table: Table
    tool: KnownTool | None
    own_key: Value
    key_kind: str

    def _shown(self, key: Value) -> Iterator[tuple[Term, str | bool]]:
        if key is not NO_KEY:
            key = copy_key(self.table.world, key, self.key_kind)
        is_key, code = self.table.code_of(key)
        has_own, own = self.table.world.keys_in(self.own_key)
        is_own, number = all_of(has_own, equal(code, own)), situation_in(self.table.row(code))
        for each in range(len(self.situations)):
            for holds, when in ((True, is_own), (False, negated(is_own))):
                if (shown := self.situations.as_read(each, self.tool, is_own=holds)) is not None:
                    yield all_of(is_key, when, equal(number, each)), shown

    def has(self, key: Value) -> Value:
        return self.table.world.joined(Option(x, "bool", bool(y)) for x, y in self._shown(key))

    def row(self, key: Value) -> Value:
        return self.table.world.joined(Option(x, "string", y) for x, y in self._shown(key) if y)

    def keys(self) -> Value:
        world = self.table.world
        world.leave_free("the keys of a machine's copies")
        keys = Shape({"list"}, element=Shape({*TEXT.kinds, "int"}))
        return world.once((self, "keys"), lambda: unknown(world, keys).where(world.truth()))

    @property
    def value(self) -> Value:
        return single("map", self) if self.situations.task.per else self.row(NO_KEY)
