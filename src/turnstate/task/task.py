"""A business's own machine: receipts move it, and it says which tools are legal."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from turnstate.journal.ledger import Entry, Receipt
from turnstate.journal.task_records import TaskMoved, TaskStart
from turnstate.machine import paths
from turnstate.machine.firing import GuardFailure, Machine
from turnstate.machine.graph import Graph
from turnstate.support.cached import cached_property
from turnstate.task.cel.values import Failed, as_key
from turnstate.task.facts import why_unsure
from turnstate.task.tables import (
    Doubt,
    InDoubt,
    Lack,
    Misspelt,
    NoResult,
    Table,
    lack_behind,
    shown,
)


class _ReceiptWithoutResult(Receipt):
    """For guards, which so fail only if they need the result."""

    def __getattribute__(self, name: str) -> Any:
        if name == "result":
            raise NoResult
        return super().__getattribute__(name)


@dataclass(frozen=True)
class Move:
    """What the guards of a task machine are asked about."""

    entry: Entry
    tool: str
    holds: Callable[[str], bool]
    """Evaluates a row's `when`, by its name as a guard. Raises `Failed`."""
    notice: Callable[[str], str]
    """Evaluates a state's `tells_user`, by the state's name."""

    @cached_property
    def receipt(self) -> Receipt:
        receipt = replace(self.entry.receipt, name=self.tool).copy()
        if self.entry.content.result is not None:
            return receipt
        return _ReceiptWithoutResult(receipt.id, self.tool, receipt.arguments, None, receipt.effect)


class Task:
    """One task file. Its copies are the rows of a table, in which a state in doubt is None."""

    def __init__(self, machine: Machine, *, is_read: bool = False) -> None:
        self.is_read = is_read
        """Whether an expression reads its state."""
        self.machine, self.spec, self.name = machine, machine.spec, machine.spec.name
        self.per, self.lasts = self.spec.business.per, self.spec.business.lasts
        self._moves = paths.moves(self.spec)
        self.moving_tools = {row.trigger for row in self._moves}
        self.tools = {tool for state in self.spec.states.values() for tool in state.triggers}

    @cached_property
    def graph(self) -> dict[str, Any]:
        return Graph.of(self.spec).to_dict()

    def shares_a_tool_with(self, graph: dict[str, Any]) -> bool:
        """Return whether it may be the file that was drawn so, under another name."""
        theirs = _tools_in(graph)
        return not theirs or not theirs.isdisjoint(_tools_in(self.graph))

    def start(self) -> TaskStart:
        return TaskStart(self.name, self.spec.initial, self.per, lasts=self.lasts)

    def name_for(self, names: tuple[str, ...]) -> str:
        """Return the one of a tool's names that the file uses, or else the first."""
        return next((name for name in names if name in self.tools), names[0])

    def governs(self, tool: str, *, is_inner: bool) -> bool:
        """Return whether the machine rules on a tool. One for the whole agent rules on all."""
        return tool in self.tools or bool(self.spec.states and not (self.per or is_inner))

    def key_in(self, entry: Entry) -> str:
        """Return which copy of the machine a call is about. Raises `Failed`."""
        return str(as_key(entry.content.arguments.get(self.per))) if self.per else ""

    def state_in(self, copies: Table, key: str) -> str:
        """Return where a copy is or, if that is in doubt, where it would be without the doubt."""
        doubt = copies.doubts.get(key)
        return str(doubt.state if doubt else copies.rows.get(key, self.spec.initial))

    def allows(self, state: str, tool: str) -> bool:
        return tool in self.spec.states[state].triggers

    def always_allows(self, tool: str) -> bool:
        return all(self.allows(state, tool) for state in self.spec.states)

    def require_certain(self, copies: Table, key: str, entry: Entry) -> None:
        """Raise `Failed` if the call could be legal only through a doubt or a spelling."""
        if (earlier := copies.other_spelling(key)) is not None:
            raise Misspelt(key, earlier)
        if not entry.is_write or self.always_allows(tool := self.name_for(entry.names)):
            return
        doubt, state = copies.doubt_on(key), self.state_in(copies, key)
        if not doubt and self.allows(state, tool) and (failure := copies.failed.get(key)):
            dests = self._dests(state, self.name_for(failure.cause.names))
            doubt = None if all(self.allows(dest, tool) for dest in dests) else failure
        if doubt:
            raise InDoubt(f"the state of {self.name}{self._about(key)}", doubt)

    def after(self, copies: Table, move: Move) -> tuple[Table, TaskMoved | None]:
        """Return the copies after a call to one of the machine's tools, and its move if any."""
        entry = move.entry
        is_waived = subject_of(self.name) in entry.waived
        try:
            key = self.key_in(entry)
        except Failed:
            if _may_have_written(entry) and not is_waived:
                why = f"{entry.name} ran without its {self.per}"
                return copies.wholly_in_doubt(Doubt(entry, why, lacks="waiver")), None
            return copies, None
        earlier = copies.other_spelling(key)
        key = key if earlier is None else str(earlier)
        state = self.state_in(copies, key)
        if earlier is None and self.allows(state, move.tool):
            return self._after_legal(copies, key, state, move)
        if not _may_have_written(entry):
            return copies, None
        if not is_waived:
            why = f"{entry.name} ran, which {self.name} would not have allowed"
            return self._in_doubt(copies, key, move, why, "waiver")
        # A person has vouched for the write, so the steps before it are taken as made.
        goals = [name for name in self.spec.states if self.allows(name, move.tool)]
        if (way := paths.between(state, goals, self._moves)) is None:
            return copies, None
        return self._after_legal(copies, key, str(way[-1].dest) if way else state, move)

    def _after_legal(
        self, copies: Table, key: str, state: str, move: Move
    ) -> tuple[Table, TaskMoved | None]:
        entry, tool = move.entry, move.tool
        if not self._dests(state, tool):
            return copies, None
        if entry.status == "failed":
            return copies.with_look_up(key, Doubt(entry, f"{entry.name} gave no result")), None
        unsure = why_unsure(entry)
        try:
            dest = self.machine.fire(state, tool, move).dest
        except (GuardFailure, Failed) as failure:
            cause = failure.__cause__ if isinstance(failure, GuardFailure) else failure
            is_guards = not isinstance(cause, Failed)
            why = str(failure) if is_guards else f"A row for {tool} could not be evaluated: {cause}"
            lacks = "evidence" if unsure else lack_behind(cause)
            if lacks == "waiver" and subject_of(self.name) in entry.waived:
                return self._moved(copies, key, state, self._dests(state, tool)[0], move)
            if is_guards or not self._may_stay(state, move):
                return self._in_doubt(copies, key, move, unsure or why.rstrip("."), lacks)
            stayed = TaskMoved(
                entry.at, self.name, state, tool, state, entry.call_id, f"{why}.", key
            )
            return copies, stayed
        if not unsure:
            return self._moved(copies, key, state, dest, move)
        if dest in (None, state):
            return copies, None
        return self._in_doubt(copies, key, move, unsure)

    def _moved(
        self, copies: Table, key: str, state: str, dest: str | None, move: Move
    ) -> tuple[Table, TaskMoved | None]:
        entry, doubt = move.entry, copies.doubts.get(key)
        if doubt and (doubt.cause.is_write or doubt.cause.names != entry.names):
            return copies.with_row(key, None, entry, replace(doubt, state=dest or state)), None
        # What a look-up left open, the same look-up has now cleared up.
        failure = copies.failed.get(key)
        if failure and failure.cause.names == entry.names:
            copies = copies.with_look_up(key, None)
        if dest is None:
            return copies.with_row(key, state, entry) if doubt else copies, None
        there = self.spec.states[dest]
        moved = TaskMoved(
            entry.at,
            self.name,
            state,
            move.tool,
            dest,
            entry.call_id,
            key=key,
            ends_run=there.ends_run,
            tells_model=there.tells_model,
            tells_user=move.notice(dest),
        )
        return copies.with_row(key, dest, entry), moved

    def _in_doubt(
        self, copies: Table, key: str, move: Move, why: str, lacks: Lack = "evidence"
    ) -> tuple[Table, TaskMoved | None]:
        entry, state = move.entry, self.state_in(copies, key)
        if (before := copies.doubts.get(key)) and (before.cause.is_write or not entry.is_write):
            return copies, None
        moved = TaskMoved(
            entry.at, self.name, state, move.tool, None, entry.call_id, f"{why}.", key
        )
        return copies.with_row(key, None, entry, Doubt(entry, why, state, lacks)), moved

    def _dests(self, state: str, tool: str) -> list[str]:
        return [row.dest for row in self.spec.groups.get((state, tool), ()) if row.dest]

    def _may_stay(self, state: str, move: Move) -> bool:
        """Return whether staying allows no more than any of a read's rows, but to look again."""
        here = self.spec.states[state]
        legal = {*here.triggers} - {move.tool}
        return not (self.is_read or move.entry.is_write) and all(
            legal <= {*there.triggers} and (there.is_accepting or not here.is_accepting)
            for there in map(self.spec.states.__getitem__, self._dests(state, move.tool))
        )

    def _way(self, state: str, goals: list[str], without: Collection[str]) -> str | None:
        rows = [row for row in self._moves if row.trigger not in without]
        path = paths.between(state, goals, rows)
        steps = (
            f"{row.trigger} ({row.guard_label})" if row.is_guarded else row.trigger
            for row in path or ()
        )
        return None if path is None else ", then ".join(steps)

    def _about(self, key: str) -> str:
        return f" for {self.per} {shown(key)}" if self.per and key else ""

    def refusal(self, state: str, key: str, tool: str) -> str:
        """Return what the model is told about a call that is not legal now."""
        goals = [name for name in self.spec.states if self.allows(name, tool)]
        if way := self._way(state, goals, ()):
            return f"{tool} is not allowed yet{self._about(key)}. This must succeed first: {way}."
        scope = "conversation" if self.lasts else "task"
        return f"{tool} is not allowed any more{self._about(key)} in this {scope}."

    def obligations(self, copies: Table, denied: Collection[str]) -> Iterator[str]:
        """Say what the model must do before it answers, unless a person has denied all of that."""
        if not (own := {name for name, spec in self.spec.states.items() if spec.is_models_turn}):
            return
        goals = [name for name in self.spec.states if name not in own]
        keys = [str(key) for key in copies.rows] if self.per else [""]
        for key in sorted(key for key in keys if self.state_in(copies, key) in own):
            way = self._way(self.state_in(copies, key), goals, denied)
            if way and not copies.doubt_on(key):
                yield f"It is still your turn{self._about(key)}. This must succeed first: {way}."

    def is_done_in(self, states: Iterable[str | None]) -> bool:
        """Return whether the task is done when the copies that have moved are in `states`."""
        goals = {name for name, spec in self.spec.states.items() if spec.is_accepting}
        return ({*states} - {None} or {self.spec.initial}) <= goals

    def shortfalls(
        self, copies: Table, task: str, denied: Collection[str]
    ) -> list[tuple[str, bool]]:
        """Say why the task is not done, and whether the model can still get it done.

        An earlier task's doubt does not count if the machine is done in every state.
        """
        goals = [name for name, spec in self.spec.states.items() if spec.is_accepting]
        if len(goals) == len(self.spec.states):
            keys = [key for key, doubt in copies.doubts.items() if task in doubt.cause.tasks]
        else:
            keys = [key for key, state in copies.rows.items() if state not in goals]
            keys = keys if copies.rows or self.spec.initial in goals else [""]
        return [self._shortfall(copies, str(key), goals, denied) for key in sorted(keys, key=str)]

    def _shortfall(
        self, copies: Table, key: str, goals: list[str], denied: Collection[str]
    ) -> tuple[str, bool]:
        if key in copies.doubts:
            return f"The task's state{self._about(key)} is not known.", False
        state = self.state_in(copies, key)
        undone = f"The task is not done{self._about(key)}: it is {state!r}"
        if way := self._way(state, goals, denied):
            return f"{undone}. This must succeed first: {way}.", True
        why = ", and a person denied what it needs" if self._way(state, goals, ()) else " for good"
        return f"{undone}{why}.", False


def subject_of(machine: str) -> str:
    return f"machine {machine}"


def _may_have_written(entry: Entry) -> bool:
    """Return whether the call itself may have changed something, apart from any inner run."""
    return entry.is_write and entry.inner_run is None and entry.status != "repeated"


def _tools_in(graph: dict[str, Any]) -> set[str]:
    in_states = {tool for state in graph.get("states", ()) for tool in state["tools"]}
    return in_states | {guarded["tool"] for guarded in graph.get("guarded", ())}
