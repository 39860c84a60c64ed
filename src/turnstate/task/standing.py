"""What an agent's task files make of the ledger, and so what they say of a call."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.rulings import BrokenRule, TaskMoved
from turnstate.task.cel.values import Failed, as_python
from turnstate.task.definitions import Definitions, Rule
from turnstate.task.learning import keys_set_by
from turnstate.task.policy import Policy, PolicyState, States
from turnstate.task.scope import Missing, Scope
from turnstate.task.tables import Doubt, InDoubt, Misspelt, Table, shown
from turnstate.task.task import Task

_SPELT_OTHERWISE = "It names something that was spelt otherwise earlier."
_UNDECIDED = "could not be checked. It guards against this:"
_MOST_ADVICE = 10


@dataclass(frozen=True)
class Governor:
    """The task files of one run. They bind its inner runs too."""

    policy: Policy
    depth: int = 0
    """How many runs there are around that one."""
    others: Collection[str] = ()
    """The files of other agents than the one that has the conversation."""


class Standing:
    """A governor's view of the ledger, from a run that works within `tasks`."""

    def __init__(self, governor: Governor, ledger: Ledger, tasks: Sequence[str]) -> None:
        self._policy, self._others, self._ledger = governor.policy, governor.others, ledger
        self._fold = governor.policy.fold_at(governor.depth)
        self._task, *self._inner_runs = tasks[governor.depth :]
        self._tasks = tasks

    @cached_property
    def ended(self) -> PolicyState:
        """What follows from the calls that have ended."""
        return self._ledger.fold(self._fold)

    def _with_started(self, own_id: str) -> PolicyState:
        """Put in doubt what the writes under way would set, but for those around this run."""
        started = (
            entry
            for entry in self._ledger.started.values()
            if entry.id != own_id and entry.inner_run not in self._tasks
        )
        return reduce(self._fold.step, filter(self._fold.concerns, started), self.ended)

    def copies_of(self, machine: Task) -> Table:
        return self.ended.copies_of(machine, self._task)

    def moves_by(self, *movers: str) -> list[TaskMoved]:
        return [moved for mover in movers for moved in self.ended.moves.get(mover, ())]

    def shortfalls(
        self, denied: Collection[str] = (), unowed: Collection[str] = ()
    ) -> list[tuple[str, bool]]:
        owed = (x for x in self._policy.tasks if x.spec.states and x.name not in unowed)
        return [
            found for x in owed for found in x.shortfalls(self.copies_of(x), self._task, denied)
        ]

    def state_doubts(self) -> list[Doubt]:
        doubts = (doubt for x in self._policy.tasks for doubt in self.copies_of(x).all_doubts())
        return [doubt for doubt in doubts if doubt.cause.status != "failed"]

    def facts(self, own_id: str) -> dict[str, Any]:
        """Return a copy of all that is certain, by name."""
        known = {}
        for fact, table in self._with_started(own_id).facts.items():
            keys = (
                x for x in table.keys_in_order() if not (table.doubt_on(x) or x in table.failed)
            )
            rows = {key: as_python(table.rows[key]) for key in keys}
            if fact.is_table and not table.whole_doubt:
                known[fact.name] = rows
            elif None in rows:
                known[fact.name] = rows[None]
        return known

    def judge(self, call: Entry) -> tuple[list[str], list[BrokenRule]]:
        """Return the names of the rules that hold, and all that speaks against the call."""
        state = self._with_started(call.id)
        broken = [x for machine in self._policy.tasks if (x := self._illegal(machine, call, state))]
        moves = self.moves_by(*self._inner_runs[:1])
        for ending in [moved for moved in moves if moved.ends_run][:1]:
            broken.append(
                BrokenRule(ending.machine, None, "The task has ended. Call nothing more.")
            )
        passed: list[str] = []
        states, scopes = States(self._policy, state, self._task, call), dict[str, Scope]()
        for tool, file, rule in self._policy.rules_for(call.names):
            scope = scopes.setdefault(tool, Scope(state.facts, call, tool, states))
            if found := _broken(file, rule, scope):
                broken.append(found)
            else:
                passed.append(rule.spec.name)
        if call.is_write and all(each.asks_approval for each in broken):
            broken += list(self._misspelt(call, state))[:1]
        return passed, broken

    def _illegal(self, machine: Task, call: Entry, state: PolicyState) -> BrokenRule | None:
        tool, is_inner = machine.name_for(call.names), bool(self._inner_runs)
        if not machine.governs(tool, is_inner=is_inner or machine.name in self._others):
            return None
        try:
            key = machine.key_in(call)
        except Failed as failure:
            says = f"{tool} needs its {machine.per}, as a text or a whole number."
            return BrokenRule(machine.name, None, says, error=str(failure))
        copies = state.copies_of(machine, self._task)
        saw = {f"args.{machine.per}": key} if machine.per else {}
        try:
            machine.require_certain(copies, key, call)
        except Misspelt as failure:
            return BrokenRule(machine.name, None, str(failure), saw)
        except InDoubt as failure:
            says, doubt = _about(failure.doubt), failure.doubt.cause.call_id
            return BrokenRule(
                machine.name, None, says, saw | {"state": None}, str(failure), doubt=doubt
            )
        if machine.allows(current := machine.state_in(copies, key), tool):
            return None
        says = machine.refusal(current, key, tool)
        return BrokenRule(machine.name, None, says, saw | {"state": current})

    def _misspelt(self, call: Entry, state: PolicyState) -> Iterator[BrokenRule]:
        """Find the rows that a write would set under a second spelling, however rules read them."""
        for tool, fact, source in self._policy.sources_for(call.names):
            try:
                for key in keys_set_by(source, Scope(state.facts, call, tool)):
                    state.facts[fact].require_spelling(key)
            except Misspelt as failure:
                file = next(file for file in self._policy.files if fact in file.own)
                is_private = any(x.key and x.key.depends_on_given for x in fact.sources)
                says = _SPELT_OTHERWISE if is_private else str(failure)
                yield BrokenRule(file.spec.name, None, says, error=str(failure))


def is_undecided(broken: BrokenRule) -> bool:
    """Whether it could not be evaluated, and no missing look-up or doubtful write explains that."""
    return broken.error is not None and _UNDECIDED in broken.says


def _about(doubt: Doubt) -> str:
    """Tell the model of a doubt. Its cause may quote what was given, and so is left out."""
    if not doubt.cause.is_write:
        return f"A look-up is missing. This must succeed first: {doubt.cause.name}."
    if doubt.cause.status == "started" and doubt.cause.run_id and doubt.cause.server_id is None:
        return (
            f"An earlier call to {doubt.cause.name} has not ended. Do not try again until it has."
        )
    return (
        f"What an earlier call to {doubt.cause.name} has changed is not certain. Do not try again: "
        "a person has to settle that first."
    )


def _advice(cause: Failed, tool: str, *, is_private: bool) -> str | None:
    if isinstance(cause, Misspelt):
        return _SPELT_OTHERWISE if is_private else str(cause)
    if isinstance(cause, InDoubt) and cause.doubt.cause.is_write:
        return _about(cause.doubt)
    if not isinstance(cause, Missing):
        return None
    about = "" if is_private or cause.key is None else f", for {shown(str(cause.key))}"
    tools = (x for source in cause.fact.sources for x in source.tools if x != tool)
    return next(
        (f"A look-up is missing. This must succeed first: {x}{about}." for x in tools), None
    )


def _broken(file: Definitions, rule: Rule, scope: Scope) -> BrokenRule | None:
    spec, require = rule.spec, rule.require
    try:
        if scope.holds(require):
            return None
    except Failed as failure:
        # What the caller has given is not the model's to see.
        is_private = require.depends_on_given
        advice = (_advice(cause, scope.tool, is_private=is_private) for cause in failure.causes)
        says = " ".join(list(dict.fromkeys(filter(None, advice)))[:_MOST_ADVICE]) or (
            f"The rule {spec.name} {_UNDECIDED} {spec.says}"
        )
        error = str(failure)[:300]
        if is_private and not scope.entry.content.given:
            error += " (the run has nothing given)"
        doubt = next(
            (x.doubt.cause.call_id for x in failure.causes if isinstance(x, InDoubt)), None
        )
        return BrokenRule(
            file.spec.name, spec.name, says, scope.seen_by(require), error, doubt=doubt
        )
    saw = scope.seen_by(require)
    return BrokenRule(file.spec.name, spec.name, spec.says, saw, asks_approval=spec.asks_approval)
