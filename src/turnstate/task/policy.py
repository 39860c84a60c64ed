"""All the task files of an agent: what they make of the ledger, and what they say of a call."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from rpds import HashTrieMap, HashTrieSet

from turnstate.journal.ledger import Content, Entry, Ledger
from turnstate.journal.task_records import BrokenRule, Ruled, TaskMoved
from turnstate.machine.firing import Machine
from turnstate.machine.spec import About, plain_says
from turnstate.protocols.values import Object
from turnstate.support.cached import cached_property
from turnstate.task.cel.tree import USER_SAID
from turnstate.task.cel.values import Failed, Rows, as_python
from turnstate.task.definitions import Definitions, Fact, Rule, Source, define, machines_read
from turnstate.task.facts import (
    Dialogue,
    Facts,
    Missing,
    Scope,
    after_read,
    after_write,
    before_any_call,
    keys_set_by,
)
from turnstate.task.tables import Doubt, InDoubt, Key, Misspelt, NoCopy, Table, shown
from turnstate.task.task import Move, Task, subject_of

_NO_ITEMS: "HashTrieMap[Any, Any]" = HashTrieMap()
_NO_COPIES = Table()


_SPELT_OTHERWISE = "It names something that was spelt otherwise earlier."
_UNDECIDED = "could not be checked."
_MOST_ADVICE = 10


class Policy:
    def __init__(self, machines: Sequence[Machine]) -> None:
        _require_own_names(machines)
        self.files = define([machine.spec for machine in machines])
        read = machines_read(self.files)
        self.tasks = [Task(x, is_read=bool(read & {x.spec.name, None})) for x in machines]
        self.facts = [x for file in self.files for x in file.own if isinstance(x, Fact)]
        self.at_first = PolicyState({fact: before_any_call(fact) for fact in self.facts})
        self.rules = [(file, rule) for file in self.files for rule in file.rules]
        self.subjects = {rule.spec.about for _, rule in self.rules}
        """What its rules are about."""
        self._covering: dict[object, list[tuple[str, Definitions, Rule]]] = {}
        self.sources: dict[str, list[tuple[Fact, Source]]] = {}
        """By tool."""
        for fact in self.facts:
            for source in fact.sources:
                for tool in source.tools:
                    self.sources.setdefault(tool, []).append((fact, source))
        self.informing_tools = {*self.sources}.union(*(task.moving_tools for task in self.tasks))
        """Those whose receipts can change what is allowed."""
        self._folds: dict[int, PolicyFold] = {}

    @cached_property
    def reads_earlier_runs(self) -> bool:
        """Whether it looks at more of a conversation than the calls that its fold takes."""
        variables = (name for _, rule in self.rules for name in rule.require.variables)
        reads_dialogue = "text" in self.subjects or not {"shown", USER_SAID}.isdisjoint(variables)
        return reads_dialogue or any(task.lasts for task in self.tasks)

    def fold_at(self, depth: int) -> "PolicyFold":
        """Return the fold for an agent that works so many runs inside the outermost one."""
        return self._folds.get(depth) or self._folds.setdefault(depth, PolicyFold(self, depth))

    def rules_for(
        self, about: About, names: tuple[str, ...], *, is_write: bool
    ) -> list[tuple[str, Definitions, Rule]]:
        """Return the rules on a tool, each with the name by which it knows the tool."""
        if (key := (about, names, is_write)) not in self._covering:
            self._covering[key] = [
                (name, file, rule)
                for file, rule in self.rules
                if rule.spec.about == about
                and (name := rule.spec.name_for(names, is_write=is_write)) is not None
            ]
        return self._covering[key]

    def sources_for(self, names: Sequence[str]) -> list[tuple[str, Fact, Source]]:
        found = {
            x: (name, fact, x) for name in names[::-1] for fact, x in self.sources.get(name, ())
        }
        return list(found.values())

    def always_allows(self, *names: str, is_write: bool, is_inner: bool = False) -> bool:
        on_the_call: tuple[About, ...] = "call", "quote"
        is_ruled = any(self.rules_for(about, names, is_write=is_write) for about in on_the_call)
        return not is_ruled and all(
            task.always_allows(tool)
            for task in self.tasks
            if task.governs(tool := task.name_for(names), is_inner=is_inner)
        )


def _require_own_names(machines: Sequence[Machine]) -> None:
    named: dict[str, Machine] = {}
    for machine in machines:
        spec = machine.spec
        if (first := named.setdefault(spec.name, machine)) is not machine:
            raise spec.place.error(
                f"{first.spec.place} has the name {spec.name!r} too. Rename one."
            )


@dataclass(frozen=True, slots=True)
class PolicyState:
    """What a policy knows after some entries. States that follow one another share their tables."""

    facts: Facts
    machines: "HashTrieMap[tuple[str, str], Table]" = _NO_ITEMS
    """By name and task. A machine that lasts for the conversation has the empty task."""
    moves: "HashTrieMap[str, tuple[TaskMoved, ...]]" = _NO_ITEMS
    """By the id of the call, or of the inner run, that made them."""
    listed: "HashTrieMap[tuple[Source, tuple[str, str]], list[Key]]" = _NO_ITEMS
    """By source and call, the rows that a look-up gave."""
    counted: "HashTrieSet[tuple[str, str]]" = HashTrieSet()  # noqa: RUF009 - It is immutable.
    """By task and id, the receipts that have moved its machines, so that a repeat does not."""

    def copies_of(self, machine: Task, task: str) -> Table:
        return self.machines.get((machine.name, "" if machine.lasts else task), _NO_COPIES)

    def doubts(self) -> Iterator[tuple[str, Doubt]]:
        """Yield each with its subject, as in `Entry.waived`."""
        facts = [(fact.subject, table) for fact, table in self.facts.items()]
        machines = [(subject_of(name), table) for (name, _), table in self.machines.items()]
        for subject, table in facts + machines:
            yield from ((subject, doubt) for doubt in table.all_doubts())


class PolicyFold:
    def __init__(self, policy: Policy, depth: int) -> None:
        self._policy, self._depth, self.first = policy, depth, policy.at_first
        self._writes = policy.informing_tools.union(*(task.tools for task in policy.tasks))

    def concerns(self, entry: Entry) -> bool:
        if entry.is_write:
            return not self._writes.isdisjoint(entry.names)
        # A server's read never stands in for one of ours.
        return entry.server_id is None and not self._policy.informing_tools.isdisjoint(entry.names)

    def step(self, value: PolicyState, entry: Entry) -> PolicyState:
        state = value if entry.status == "repeated" else self._with_facts(value, entry)
        return self._with_moves(state, entry)

    def _with_facts(self, state: PolicyState, entry: Entry) -> PolicyState:
        """Set the facts from an entry. Every source sees them as they were before."""
        if not (sources := self._policy.sources_for(entry.names)):
            return state
        facts, listed = dict(state.facts), state.listed
        scopes = {tool: Scope(state.facts, entry, tool) for tool, _, _ in sources}
        for tool, fact, source in sources:
            if entry.is_write:
                facts[fact] = after_write(facts[fact], fact, source, scopes[tool])
            else:
                look_up = source, entry.signatures[-1]
                before = listed.get(look_up, [])
                facts[fact], keys = after_read(facts[fact], source, scopes[tool], before)
                listed = listed.insert(look_up, keys)
        return replace(state, facts=facts, listed=listed)

    def _with_moves(self, before: PolicyState, entry: Entry) -> PolicyState:
        """Move the machines. Every row sees the states from before, and the facts just set."""
        task, *inner_runs = entry.tasks[self._depth :] or [""]
        receipt = task, entry.repeats or entry.id
        machines, moves, counted = before.machines, before.moves, before.counted
        for machine, file in zip(self._policy.tasks, self._policy.files, strict=True):
            tool = machine.name_for(entry.names)
            is_news = not entry.repeats if machine.lasts else task and receipt not in before.counted
            if not (is_news and tool in machine.tools):
                continue
            scope = Scope(before.facts, entry, tool, States(self._policy, before, task, entry))
            move = Move(entry, tool, partial(_holds, scope, file), partial(_notice, scope, file))
            copies, moved = machine.after(before.copies_of(machine, task), move)
            machines = machines.insert((machine.name, "" if machine.lasts else task), copies)
            counted = counted if machine.lasts else counted.insert(receipt)
            if moved:
                mover = inner_runs[0] if inner_runs else entry.id
                moves = moves.insert(mover, (*moves.get(mover, ()), moved))
        return replace(before, machines=machines, moves=moves, counted=counted)


def _holds(scope: Scope, file: Definitions, condition: str) -> bool:
    return scope.holds(file.conditions[condition])


def _notice(scope: Scope, file: Definitions, state: str) -> str:
    with suppress(Failed):
        return scope.text(file.notices[state]) if state in file.notices else ""
    return ""


class States(Rows):
    """The variable `states`, for the call of `entry`."""

    def __init__(self, policy: Policy, state: PolicyState, task: str, entry: Entry) -> None:
        self._machines = {machine.name: machine for machine in policy.tasks if machine.spec.states}
        self._state, self._task, self._entry = state, task, entry

    def has(self, key: Any) -> bool:
        return key in self._machines

    def row(self, key: Any) -> Any:
        if (machine := self._machines.get(key)) is None:
            raise Failed(f"there is no machine {key!r}")
        copies = Copies(machine, self._state.copies_of(machine, self._task), self._entry)
        return copies if machine.per else copies.row("")

    def all_keys(self) -> list[Any]:
        return list(self._machines)


class Copies(Rows):
    """Those that have moved, and the one that the call is about. 7 and "7" name the same."""

    def __init__(self, machine: Task, copies: Table, entry: Entry) -> None:
        self._machine, self._copies, self._entry = machine, copies, entry
        try:
            self._own = [machine.key_in(entry)]
        except Failed:
            self._own = []

    def has(self, key: Any) -> bool:
        copies, key = self._copies, str(key)
        if (earlier := copies.other_spelling(key)) is not None:
            raise Misspelt(key, earlier)
        failure = copies.failed.get(key)
        is_own_look_up = failure is not None and failure.cause.names == self._entry.names
        if doubt := copies.doubt_on(key) or (None if is_own_look_up else failure):
            raise InDoubt(f"the state of {self._machine.name}", doubt)
        return key in copies.rows or key in self._own

    def row(self, key: Any) -> str:
        if not self.has(key):
            raise NoCopy(f"{self._machine.name} has no copy for {key!r}")
        return self._machine.state_in(self._copies, str(key))

    def all_keys(self) -> list[Any]:
        if doubt := self._copies.whole_doubt:
            raise InDoubt(f"the state of {self._machine.name}", doubt)
        keys = dict.fromkeys([*self._copies.keys_in_order(), *self._own])
        movers = ((self._copies.set_by(key) or self._entry) for key in keys if self.has(key))
        return [mover.content.arguments[str(self._machine.per)] for mover in movers]


@dataclass(frozen=True)
class Governor:
    """The task files of one run. They bind its inner runs too."""

    policy: Policy
    depth: int = 0
    """How many runs there are around that one."""
    others: Collection[str] = ()
    """The files of other agents than the one that has the conversation."""


class PolicyView:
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
        """Put in doubt what the writes under way would set, except the calls around the run."""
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

    def obligations(self, denied: Collection[str], unowed: Collection[str]) -> list[str]:
        owed = (x for x in self._policy.tasks if x.name not in unowed)
        return [found for x in owed for found in x.obligations(self.copies_of(x), denied)]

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

    def judge(self, call: Entry, dialogue: Dialogue) -> Ruled:
        """Return the rules that hold, all that speaks against the call, and its quotes."""
        state = self._with_started(call.id)
        broken = [x for machine in self._policy.tasks if (x := self._illegal(machine, call, state))]
        moves = self.moves_by(*self._inner_runs[:1])
        for ending in [moved for moved in moves if moved.ends_run][:1]:
            broken.append(
                BrokenRule(ending.machine, None, "The task has ended. Call nothing more.")
            )
        ruled = Ruled(call.call_id, call.at, broken=broken)
        self._apply("call", call, dialogue, state, ruled)
        if call.is_write and not ruled.forbidding:
            broken += list(self._misspelt(call, state))[:1]
        if not ruled.forbidding:
            self._apply("quote", call, dialogue, state, ruled)
        return ruled

    def broken_by(self, about: About, entry: Entry, dialogue: Dialogue) -> list[BrokenRule]:
        """Return the rules that an entry's result breaks, or the dialogue's text."""
        ruled = Ruled(entry.call_id, entry.at)
        if self._policy.rules_for(about, entry.names, is_write=entry.is_write):
            self._apply(about, entry, dialogue, self._with_started(entry.id), ruled)
        return ruled.broken

    def scope(self, entry: Entry, tool: str, dialogue: Dialogue) -> Scope:
        """Return what an expression would see for a call that knows the tool by that name."""
        state = self._with_started(entry.id)
        states = States(self._policy, state, self._task, entry)
        return Scope(state.facts, entry, tool, states, dialogue)

    def _apply(
        self, about: About, entry: Entry, dialogue: Dialogue, state: PolicyState, ruled: Ruled
    ) -> None:
        """Evaluate the rules on a call, a quote, a result or a text, and add what they say."""
        if not (rules := self._policy.rules_for(about, entry.names, is_write=entry.is_write)):
            return
        states = States(self._policy, state, self._task, entry)
        scopes = {tool: Scope(state.facts, entry, tool, states, dialogue) for tool, _, _ in rules}
        for tool, file, rule in rules:
            scope, spec = scopes[tool], rule.spec
            try:
                if about == "quote":
                    is_plain = scope.value(rule.require) is True
                    ruled.quotes.append(None if is_plain else scope.text(rule.require))
                elif scope.holds(rule.require):
                    ruled.passed.append(spec.name)
                else:
                    ruled.broken.append(_broken(file, rule, scope))
            except Failed as failure:
                ruled.broken.append(_undecided(file, rule, scope, failure))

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


def entry_for_text(at: float, tasks: tuple[str, ...], given: Object, now: float | None) -> Entry:
    """Return what stands for the call where a rule is about a text, which belongs to none."""
    return Entry("", ("",), "read", "void", at, tasks, content=Content(given=given), now=now)


def is_undecided(broken: BrokenRule) -> bool:
    """Return whether a rule failed to evaluate, with no missing look-up or doubt to blame."""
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
    if cause.failure and (look_up := cause.failure.cause).status == "succeeded":
        return f"The result of {look_up.name} was withheld, and this cannot be done without one."
    about = "" if is_private or cause.key is None else f", for {shown(str(cause.key))}"
    tools = (x for source in cause.fact.sources for x in source.tools if x != tool)
    return next(
        (f"A look-up is missing. This must succeed first: {x}{about}." for x in tools), None
    )


def _broken(file: Definitions, rule: Rule, scope: Scope) -> BrokenRule:
    spec = rule.spec
    return BrokenRule(
        file.spec.name,
        spec.name,
        spec.says,
        _seen_by(rule, scope),
        asks_approval=spec.asks_approval,
        role=spec.role,
        within=spec.within,
    )


def _undecided(file: Definitions, rule: Rule, scope: Scope, failure: Failed) -> BrokenRule:
    # What the caller has given is not the model's to see, and nor is a result that is withheld.
    spec, is_about_result = rule.spec, rule.spec.about == "result"
    is_private = rule.require.depends_on_given or is_about_result
    advice = (_advice(cause, scope.tool, is_private=is_private) for cause in failure.causes)
    purpose = "" if spec.says == plain_says(spec.name) else f" It guards against this: {spec.says}"
    says = " ".join(list(dict.fromkeys(filter(None, advice)))[:_MOST_ADVICE]) or (
        f"The rule {spec.name} {_UNDECIDED}{purpose}"
    )
    error = "it has no value for this result" if is_about_result else str(failure)[:300]
    if rule.require.depends_on_given and not scope.entry.content.given:
        error += " (the run has nothing given)"
    doubt = next((x.doubt.cause.call_id for x in failure.causes if isinstance(x, InDoubt)), None)
    return BrokenRule(file.spec.name, spec.name, says, _seen_by(rule, scope), error, doubt=doubt)


def _seen_by(rule: Rule, scope: Scope) -> dict[str, Any]:
    """Return the values that a rule read. Nothing of a result that is withheld may be stored."""
    return {} if rule.spec.about == "result" else scope.seen_by(rule.require)
