"""Hand a checked machine's rows to `transitions`, and fire triggers through it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import transitions

from turnstate.machine.draw import for_notebook
from turnstate.machine.graph import Graph
from turnstate.machine.spec import Action, Guard, MachineSpec, Row, Vocabulary, patterns_for
from turnstate.support.cached import cached_property

OnRow = Callable[[Row], None]


class GuardFailure(Exception):
    """A user's guard raised. The message names the guard and the exception's type."""


@dataclass(slots=True)
class _Cursor:
    """The model that `transitions` moves in one firing, so that all runs can share a machine."""

    # No trigger may have this name. The usual one, "state", is a fine name for a tool.
    cursor_state: str
    subject: object
    on_row: OnRow | None = None
    row: Row | None = None


class _QuietState(transitions.State):
    """The stock state writes two INFO lines for each step into the application's log."""

    def enter(self, event_data: Any) -> None:
        return

    def exit(self, event_data: Any) -> None:
        return


class _QuietMachine(transitions.Machine):
    """The stock machine writes an INFO line for each callback."""

    def callbacks(self, funcs: Any, event_data: Any) -> None:
        for callback in funcs:
            callback(*event_data.args)


def _asking(guard: Guard) -> Callable[[_Cursor], bool]:
    return lambda cursor: bool(guard.test(cursor.subject))


def _doing(action: Action) -> Callable[[_Cursor], None]:
    return lambda cursor: action(cursor.subject)


def _take(row: Row, cursor: _Cursor) -> None:
    cursor.row = row
    if cursor.on_row:
        cursor.on_row(row)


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
        """What the checker has proved of it, in sentences."""
        self._vocabulary = vocabulary

    def __repr__(self) -> str:
        return f"Machine({self.spec.name!r})"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return for_notebook(Graph.of(self.spec))

    def accepts(self, state: str, trigger: str) -> bool:
        return self._pattern(state, trigger) is not None

    def ignores(self, state: str, trigger: str) -> bool:
        """Return whether a trigger comes too late: the state is final, or `ignores` lists it."""
        spec = self.spec.states[state]
        return spec.kind == "final" or trigger in spec.ignores

    def spends(self, row: Row) -> bool:
        """Return whether the row is taken only while some of a limit is left."""
        return any(self._vocabulary.guards[name].spends for name in row.conditions)

    def fire(self, state: str, trigger: str, subject: object, on_row: OnRow | None = None) -> Row:
        """Take the first row whose guards hold for `subject`, and do the row's actions to it.

        `on_row` hears of the row before its actions. A trigger without a row raises.
        """
        return self._trigger(self._acting, _Cursor(state, subject, on_row), trigger)

    def peek(self, state: str, trigger: str, subject: object) -> Row:
        """Return the row that would be taken if every limit were used up. No action is done.

        That skips all retries, and so tells what the trigger establishes by itself.
        """
        return self._trigger(self._peeking, _Cursor(state, subject), trigger)

    def _pattern(self, state: str, trigger: str) -> str | None:
        if (state, trigger) in self.spec.groups:
            return trigger
        for pattern in patterns_for(trigger):
            if (state, pattern) in self.spec.groups:
                return pattern
        return None

    def _trigger(self, engine: transitions.Machine, cursor: _Cursor, trigger: str) -> Row:
        if (pattern := self._pattern(state := cursor.cursor_state, trigger)) is None:
            raise transitions.MachineError(f"{self.spec.name}: {trigger!r} is illegal in {state!r}")
        engine.events[pattern].trigger(cursor, cursor)
        assert cursor.row, "a checked machine ends each group in an unguarded row"
        return cursor.row

    @cached_property
    def _acting(self) -> transitions.Machine:
        return self._engine((row, self.spec.actions_of(row)) for row in self.spec.rows)

    @cached_property
    def _peeking(self) -> transitions.Machine:
        return self._engine((row, ()) for row in self.spec.rows if not self.spends(row))

    def _engine(self, rows: Iterable[tuple[Row, Sequence[str]]]) -> transitions.Machine:
        guards, actions = self._vocabulary.guards, self._vocabulary.actions
        engine = _QuietMachine(
            model=None,
            states=[_QuietState(name) for name in self.spec.states],
            initial=self.spec.initial,
            auto_transitions=False,
            model_attribute="cursor_state",
        )
        for row, action_names in rows:
            engine.add_transition(
                row.trigger,
                row.source,
                row.dest,
                conditions=[_asking(guards[name]) for name in row.conditions],
                unless=[_asking(guards[name]) for name in row.unless],
                before=partial(_take, row),
                after=[_doing(actions[name]) for name in action_names],
            )
        return engine
