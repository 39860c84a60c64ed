"""A business's own machine: receipts move it, and it says which tools are legal."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from turnstate.journal.beginnings import States, TaskStart
from turnstate.journal.receipts import Receipt
from turnstate.machine import paths
from turnstate.machine.firing import GuardFailure, Machine
from turnstate.machine.graph import Graph
from turnstate.protocols.values import Object
from turnstate.task.cel.values import Failed, as_key


@dataclass(frozen=True)
class Move:
    """What the guards of a task machine are asked about."""

    receipt: Receipt
    holds: Callable[[str], bool]
    """Evaluates a row's `when`, by its name as a guard. Raises `Failed`."""


class Task:
    """One task file. In a state that is not known, nothing is legal and nothing is done."""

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

    def start(self) -> TaskStart:
        return TaskStart(self.name, self.spec.initial, self.per)

    def governs(self, tool: str, *, is_inner: bool) -> bool:
        """One machine for the whole agent lists every legal tool. Any other knows only its own."""
        return tool in self.tools or bool(self.spec.states and not (self.per or is_inner))

    def key_in(self, arguments: Object) -> str:
        """Which copy of the machine a call is about. Raises `Failed`."""
        return str(as_key(arguments.get(self.per))) if self.per else ""

    def state_in(self, states: States, key: str) -> str | None:
        state = states.get(self.name, {}).get(key, self.spec.initial)
        return state if state in self.spec.states else None

    def allows(self, state: str | None, tool: str) -> bool:
        return state is not None and tool in self.spec.states[state].triggers

    def after(self, state: str, move: Move) -> tuple[str | None, str] | None:
        """The next state, with why if a row could not be evaluated. None if no row moves it."""
        try:
            dest = self.machine.fire(state, move.receipt.name, move).dest
        except GuardFailure as failure:
            return None, str(failure)
        except Failed as failure:
            why = f"A row for {move.receipt.name} could not be evaluated: {failure}."
            return state if self._may_stay(state, move.receipt) else None, why
        return (dest, "") if dest else None

    def _may_stay(self, state: str, receipt: Receipt) -> bool:
        """Whether that allows nothing more than any of the rows would have, but to look again."""
        here = self.spec.states[state]
        legal = {*here.triggers} - {receipt.name if receipt.effect == "read" else None}
        dests = (row.dest for row in self.spec.groups[state, receipt.name] if row.dest)
        return not self.is_read and all(
            legal <= {*there.triggers} and (there.is_accepting or not here.is_accepting)
            for there in map(self.spec.states.__getitem__, dests)
        )

    def _way(self, state: str | None, goals: list[str], without: Collection[str]) -> str | None:
        rows = [row for row in self._moves if row.trigger not in without]
        path = None if state is None else paths.between(state, goals, rows)
        steps = (
            f"{row.trigger} ({row.guard_label})" if row.is_guarded else row.trigger
            for row in path or ()
        )
        return None if path is None else ", then ".join(steps)

    def _about(self, key: str) -> str:
        return f" for {self.per} {json.dumps(key, ensure_ascii=False)}" if self.per and key else ""

    def refusal(self, state: str | None, key: str, tool: str) -> str:
        """What the model is told about a call that is not legal now."""
        goals = [name for name in self.spec.states if self.allows(name, tool)]
        if way := self._way(state, goals, ()):
            return f"{tool} is not allowed yet{self._about(key)}. This must succeed first: {way}."
        scope = "conversation" if self.lasts else "task"
        return f"{tool} is not allowed any more{self._about(key)} in this {scope}."

    def shortfalls(self, states: States, denied: Collection[str]) -> list[tuple[str, bool]]:
        """Why the task is not done, and whether the model can still get it done."""
        copies: Mapping[str, object] = states.get(self.name) or {"": None}
        found = (self._shortfall(self.state_in(states, key), key, denied) for key in copies)
        return list(filter(None, found)) if self.spec.states else []

    def _shortfall(
        self, state: str | None, key: str, denied: Collection[str]
    ) -> tuple[str, bool] | None:
        goals = [name for name, spec in self.spec.states.items() if spec.is_accepting]
        undone = f"The task is not done{self._about(key)}: it is {state!r}"
        if state in goals:
            return None
        if way := self._way(state, goals, denied):
            return f"{undone}. This must succeed first: {way}.", True
        if state is None:
            return f"The task's state{self._about(key)} is not known.", False
        why = ", and a person denied what it needs" if self._way(state, goals, ()) else " for good"
        return f"{undone}{why}.", False
