"""The business's own machine: receipts move it, and it says which tools are legal."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from turnstate.journal.receipts import Receipt
from turnstate.journal.records import TaskMoved, TaskStart
from turnstate.machine import paths
from turnstate.machine.firing import GuardFailure, Machine
from turnstate.machine.graph import Graph


class Task:
    """A state of None means that a guard raised. Nothing is legal then, and nothing is done."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.spec = machine, machine.spec
        self._moves = paths.moves(self.spec)
        self.moving_tools = {row.trigger for row in self._moves}

    @cached_property
    def _graph(self) -> dict[str, Any]:
        return Graph.of(self.spec).to_dict()

    def start(self) -> TaskStart:
        return TaskStart(self.spec.name, self.spec.initial, self._graph)

    def allows(self, state: str | None, tool: str) -> bool:
        return state is not None and tool in self.spec.states[state].triggers

    def move(self, state: str | None, receipt: Receipt, at: float) -> TaskMoved | None:
        if state is None or not self.allows(state, receipt.name):
            return None
        try:
            dest = self.machine.fire(state, receipt.name, receipt).dest
        except GuardFailure as failure:
            return TaskMoved(
                at, self.spec.name, state, receipt.name, None, receipt.id, str(failure)
            )
        return (
            TaskMoved(at, self.spec.name, state, receipt.name, dest, receipt.id) if dest else None
        )

    def _way(self, state: str | None, goals: list[str], without: Collection[str]) -> str | None:
        rows = [row for row in self._moves if row.trigger not in without]
        path = None if state is None else paths.between(state, goals, rows)
        steps = (
            f"{row.trigger} ({row.guard_label})" if row.is_guarded else row.trigger
            for row in path or ()
        )
        return None if path is None else ", then ".join(steps)

    def refusal(self, state: str | None, tool: str) -> str:
        """What the model is told about a call that is not legal now."""
        goals = [name for name in self.spec.states if self.allows(name, tool)]
        if way := self._way(state, goals, ()):
            return f"{tool} is not allowed yet. This must succeed first: {way}."
        return f"{tool} is not allowed any more in this task."

    def shortfall(self, state: str | None, denied: Collection[str]) -> tuple[str, bool] | None:
        """Why the task is not done, and whether the model can still get it done."""
        goals = [name for name, spec in self.spec.states.items() if spec.is_accepting]
        if state in goals:
            return None
        if way := self._way(state, goals, denied):
            return f"The task is not done: it is {state!r}. This must succeed first: {way}.", True
        if state is None:
            return "The task's state is not known, because one of its guards raised.", False
        why = ", and a person denied what it needs" if self._way(state, goals, ()) else " for good"
        return f"The task is not done: it is {state!r}{why}.", False
