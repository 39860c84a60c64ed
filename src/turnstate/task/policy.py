"""All the task files of an agent, and what they say of a call."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from turnstate.journal.beginnings import States
from turnstate.journal.receipts import Evidence
from turnstate.journal.rulings import BrokenRule, TaskMoved
from turnstate.machine.firing import Machine
from turnstate.protocols.values import Object
from turnstate.task.cel.values import Failed, as_key, for_cel, result_for_cel
from turnstate.task.definitions import Definitions, Fact, Rule, Source, define, machines_read
from turnstate.task.learning import before_any_call, learn
from turnstate.task.scope import Known, Scope
from turnstate.task.task import Move, Task


class Policy:
    def __init__(self, machines: Sequence[Machine]) -> None:
        self.files = define([machine.spec for machine in machines])
        read = machines_read(self.files)
        self.tasks = [Task(x, is_read=bool(read & {x.spec.name, None})) for x in machines]
        self._tables = [task for task in self.tasks if task.per and task.is_read]
        self.facts = [x for file in self.files for x in file.own if isinstance(x, Fact)]
        self.at_first = before_any_call(self.facts)
        self.rules: dict[str, list[tuple[Definitions, Rule]]] = {}
        """By tool, as are `sources`."""
        self.sources: dict[str, list[tuple[Fact, Source]]] = {}
        for file in self.files:
            for rule in file.rules:
                for tool in rule.spec.tools:
                    self.rules.setdefault(tool, []).append((file, rule))
        for fact in self.facts:
            for source in fact.sources:
                for tool in source.tools:
                    self.sources.setdefault(tool, []).append((fact, source))
        self.informing_tools = {*self.sources}.union(*(task.moving_tools for task in self.tasks))
        """Those whose receipts can change what is allowed."""

    def may_ask_approval(self, tool: str) -> bool:
        return any(rule.spec.asks_approval for _, rule in self.rules.get(tool, ()))

    def always_allows(self, tool: str, *, is_inner: bool = False) -> bool:
        return tool not in self.rules and all(
            task.allows(state, tool)
            for task in self.tasks
            if task.governs(tool, is_inner=is_inner)
            for state in task.spec.states
        )

    @property
    def learns(self) -> bool:
        return bool(self.facts or self._tables)

    def shortfalls(
        self, states: States, denied: Collection[str] = (), unowed: Collection[str] = ()
    ) -> list[tuple[str, bool]]:
        tasks = (task for task in self.tasks if task.name not in unowed)
        return [found for task in tasks for found in task.shortfalls(states, denied)]

    def learn(self, known: Known, evidence: Evidence, given: Object) -> Known:
        receipt = evidence.receipt
        for task in (task for task in self._tables if receipt.name in task.moving_tools):
            with suppress(Failed):
                if not isinstance(receipt.arguments.get(str(task.per)), str):
                    key = task.name, task.key_in(receipt.arguments)
                    known = replace(known, number_keys=known.number_keys | {key})
        if not (sources := self.sources.get(receipt.name)):
            return known
        scope = Scope(known, _of_a_receipt(evidence, given))
        return learn(known, sources, scope, only_read=receipt.effect == "read")


@dataclass(frozen=True, eq=False)
class Standing:
    """A policy, with all that is known at one moment."""

    policy: Policy
    known: Known
    states: States
    given: Object
    counted: frozenset[str] = frozenset()
    """The ids of the receipts with a business key, which a repeated call brings again."""
    ended_by: str | None = None
    """The machine that has reached a state with `ends`."""
    others: Collection[str] = ()
    """The files of other agents than the one that has the conversation."""

    def judge(
        self, tool: str, arguments: Object, at: float, *, is_inner: bool
    ) -> tuple[list[str], list[BrokenRule]]:
        """The names of the rules that hold, and all that speaks against the call."""
        tasks = (
            task
            for task in self.policy.tasks
            if task.governs(tool, is_inner=is_inner or task.name in self.others)
        )
        broken = list(filter(None, (self._illegal(task, tool, arguments) for task in tasks)))
        if is_inner and self.ended_by:
            broken.append(BrokenRule(self.ended_by, None, "The task has ended. Call nothing more."))
        passed: list[str] = []
        if rules := self.policy.rules.get(tool):
            scope = self._scope(_of_a_call(tool, arguments, at, self.given))
            for file, rule in rules:
                if found := _broken(file, rule, tool, scope):
                    broken.append(found)
                else:
                    passed.append(rule.spec.name)
        return passed, broken

    def after(self, evidence: Evidence) -> "Standing":
        if (receipt := evidence.receipt).id in self.counted:
            return self
        counted = self.counted if receipt.key is None else self.counted | {receipt.id}
        known = self.policy.learn(self.known, evidence, self.given)
        return replace(self, known=known, counted=counted).moved_by(evidence)

    def moved_by(
        self, evidence: Evidence, is_followed: Callable[[Task], bool] = bool
    ) -> "Standing":
        moves = list(self.moves(evidence, "", is_followed))
        ended_by = next((move.machine for move in moves if move.ends_run), self.ended_by)
        return replace(self, states=moved(self.states, moves), ended_by=ended_by)

    def moves(
        self, evidence: Evidence, call_id: str, is_followed: Callable[[Task], bool] = bool
    ) -> Iterator[TaskMoved]:
        """`known` must hold this receipt's own facts already."""
        receipt = evidence.receipt
        for task, file in zip(self.policy.tasks, self.policy.files, strict=True):
            if receipt.name not in task.moving_tools or not is_followed(task):
                continue
            try:
                key = task.key_in(receipt.arguments)
            except Failed:
                continue
            if (state := task.state_in(self.states, key)) and task.allows(state, receipt.name):
                move = Move(receipt.copy(), partial(self._holds, file, evidence))
                if found := task.after(state, move):
                    dest, why = found
                    ends = dest is not None and not why and task.spec.states[dest].ends_run
                    yield TaskMoved(
                        evidence.at, task.name, state, receipt.name, dest, call_id, why, key, ends
                    )

    def _holds(self, file: Definitions, evidence: Evidence, condition: str) -> bool:
        return self._scope(_of_a_receipt(evidence, self.given)).holds(file.conditions[condition])

    def _scope(self, built_in: dict[str, Any]) -> Scope:
        states: dict[str, Any] = {}
        for task in (x for x in self.policy.tasks if x.spec.states and x.is_read):
            keys: dict[str, Any] = {
                key: int(key) if (task.name, key) in self.known.number_keys else key
                for key in self.states.get(task.name, ())
            }
            with suppress(Failed):
                own = task.key_in(built_in["args"])
                keys[own] = as_key(built_in["args"][task.per]) if task.per else own
            copies = {shown: task.state_in(self.states, key) for key, shown in keys.items()}
            states[task.name] = copies if task.per else copies[""]
        return Scope(self.known, built_in | {"states": states})

    def _illegal(self, task: Task, tool: str, arguments: Object) -> BrokenRule | None:
        try:
            key = task.key_in(arguments)
        except Failed as failure:
            says = f"{tool} needs its {task.per}, as a text or a whole number."
            return BrokenRule(task.name, None, says, error=str(failure))
        if task.allows(state := task.state_in(self.states, key), tool):
            return None
        saw = {f"args.{task.per}": key} if task.per else {}
        return BrokenRule(task.name, None, task.refusal(state, key, tool), saw | {"state": state})


def moved(states: States, moves: Sequence[TaskMoved]) -> States:
    """A copy whose row could not be evaluated, and that stays, is as if it had not been tried."""
    for move in moves:
        if not (move.why and move.dest):
            states = states | {move.machine: states.get(move.machine, {}) | {move.key: move.dest}}
    return states


def _of_a_call(tool: str, arguments: Object, at: float, given: Object) -> dict[str, Any]:
    now = datetime.fromtimestamp(at, UTC)
    return {"tool": tool, "args": for_cel(arguments), "now": now, "given": for_cel(given)}


def _of_a_receipt(evidence: Evidence, given: Object) -> dict[str, Any]:
    receipt, given = evidence.receipt, given if evidence.given is None else evidence.given
    built_in = _of_a_call(receipt.name, receipt.arguments, evidence.at, given)
    return built_in | {"result": result_for_cel(receipt.result)}


def _lookup(fact: Fact, key: str | None, judged: str) -> str | None:
    about = f", for {json.dumps(key[:100], ensure_ascii=False)}" if key else ""
    tools = (tool for source in fact.sources for tool in source.tools if tool != judged)
    return next(
        (f"A look-up is missing. This must succeed first: {x}{about}." for x in tools), None
    )


def _broken(file: Definitions, rule: Rule, tool: str, scope: Scope) -> BrokenRule | None:
    spec, require = rule.spec, rule.require
    try:
        if scope.holds(require):
            return None
    except Failed as failure:
        # What the caller has given is not the model's to see.
        is_private = require.depends_on_given
        missing = scope.missing_for(require, failure)
        lookups = (_lookup(fact, None if is_private else key, tool) for fact, key in missing)
        says = " ".join(dict.fromkeys(filter(None, lookups))) or (
            f"The rule {spec.name} could not be checked. It guards against this: {spec.says}"
        )
        error = str(failure)[:300]
        if is_private and not scope.has_given:
            error += " (the run has nothing given)"
        return BrokenRule(file.spec.name, spec.name, says, scope.seen_by(require), error)
    saw = scope.seen_by(require)
    return BrokenRule(file.spec.name, spec.name, spec.says, saw, asks_approval=spec.asks_approval)
