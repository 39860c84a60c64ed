"""Fire a trigger through `transitions` and report the row that was taken."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import transitions

from turnstate.machine.draw import for_notebook
from turnstate.machine.graph import Graph
from turnstate.machine.spec import Guard, MachineSpec, Row, Vocabulary, patterns_for

_STATE_ATTRIBUTE = "cursor_state"


class GuardFailure(Exception):
    """A user's guard raised. The message names the guard and the exception's type."""


@dataclass(slots=True)
class _Cursor:
    """The throwaway model of one step, which lets any number of runs share a machine."""

    cursor_state: str
    facts: object
    may_spend: bool
    row: Row | None = None


class _QuietState(transitions.State):
    """The stock state writes two INFO lines for each step into the application's log."""

    def enter(self, event_data: Any) -> None:
        return

    def exit(self, event_data: Any) -> None:
        return


def _test(row: Row, guards: Mapping[str, Guard]) -> Callable[[_Cursor], bool]:
    """A row's guards as one condition, which also notes the row: each callback costs a log line."""
    wanted = [(guards[name].test, True) for name in row.conditions]
    wanted += [(guards[name].test, False) for name in row.unless]
    spends = any(guards[name].spends for name in row.conditions)

    def holds(cursor: _Cursor) -> bool:
        if spends and not cursor.may_spend:
            return False
        for test, value in wanted:
            if bool(test(cursor.facts)) is not value:
                return False
        cursor.row = row
        return True

    return holds


class Machine:
    """A checked machine, ready to fire. It holds no state of any run."""

    def __init__(
        self,
        spec: MachineSpec,
        vocabulary: Vocabulary,
        proved: list[str],
        parent: "Machine | None" = None,
    ) -> None:
        self.spec = spec
        self.parent = parent
        """The shipped protocol machine that this one extends."""
        self.proved = proved
        self._machine = transitions.Machine(
            model=None,
            states=[_QuietState(name) for name in spec.states],
            initial=spec.initial,
            auto_transitions=False,
            # No trigger may have this name, and the default, "state", is a fine one for a tool.
            model_attribute=_STATE_ATTRIBUTE,
        )
        self._guards = guards = vocabulary.guards
        for row in spec.rows:
            self._machine.add_transition(row.trigger, row.source, row.dest, _test(row, guards))

    def spends(self, row: Row) -> bool:
        return any(self._guards[name].spends for name in row.conditions)

    def __repr__(self) -> str:
        return f"Machine({self.spec.name!r})"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return for_notebook(Graph.of(self.spec))

    def accepts(self, state: str, trigger: str) -> bool:
        return (state, trigger) in self.spec.groups

    def fire(self, state: str, trigger: str, facts: object, *, may_spend: bool = True) -> Row:
        """Take the first row whose guards hold.

        With `may_spend=False` every limit counts as used up. That skips retries, and so tells
        what the trigger establishes by itself.
        """
        for pattern in patterns_for(trigger):
            if (state, pattern) in self.spec.groups:
                cursor = _Cursor(state, facts, may_spend)
                self._machine.events[pattern].trigger(cursor, cursor)
                assert cursor.row, "a checked machine ends each group in an unguarded row"
                return cursor.row
        raise transitions.MachineError(f"{self.spec.name}: {trigger!r} is illegal in {state!r}")
