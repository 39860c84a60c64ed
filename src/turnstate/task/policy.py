"""All the task files of an agent, and the fold of a ledger under them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rpds import HashTrieMap, HashTrieSet

from turnstate.journal.ledger import Entry
from turnstate.journal.rulings import TaskMoved
from turnstate.machine.firing import Machine
from turnstate.task.cel.values import Failed, Rows
from turnstate.task.definitions import Definitions, Fact, Rule, Source, define, machines_read
from turnstate.task.learning import after_read, after_write, before_any_call
from turnstate.task.scope import Facts, Scope
from turnstate.task.tables import Doubt, InDoubt, Key, Misspelt, Table
from turnstate.task.task import Move, Task, subject_of

_NO_ITEMS: "HashTrieMap[Any, Any]" = HashTrieMap()
_NO_COPIES = Table()


class Policy:
    def __init__(self, machines: Sequence[Machine]) -> None:
        self.files = define([machine.spec for machine in machines])
        read = machines_read(self.files)
        self.tasks = [Task(x, is_read=bool(read & {x.spec.name, None})) for x in machines]
        self.facts = [x for file in self.files for x in file.own if isinstance(x, Fact)]
        self.at_first = PolicyState({fact: before_any_call(fact) for fact in self.facts})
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
        self._folds: dict[int, PolicyFold] = {}

    def fold_at(self, depth: int) -> "PolicyFold":
        """Return the fold for an agent that works so many runs inside the outermost one."""
        return self._folds.get(depth) or self._folds.setdefault(depth, PolicyFold(self, depth))

    def rules_for(self, names: Sequence[str]) -> list[tuple[str, Definitions, Rule]]:
        """Return the rules on a tool, each once, and with the name by which it knows the tool."""
        found = {x: (name, file, x) for name in names[::-1] for file, x in self.rules.get(name, ())}
        return list(found.values())

    def sources_for(self, names: Sequence[str]) -> list[tuple[str, Fact, Source]]:
        found = {
            x: (name, fact, x) for name in names[::-1] for fact, x in self.sources.get(name, ())
        }
        return list(found.values())

    def may_ask_approval(self, names: Sequence[str]) -> bool:
        return any(rule.spec.asks_approval for _, _, rule in self.rules_for(names))

    def always_allows(self, *names: str, is_inner: bool = False) -> bool:
        return not self.rules_for(names) and all(
            task.always_allows(tool)
            for task in self.tasks
            if task.governs(tool := task.name_for(names), is_inner=is_inner)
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
        """Every source sees the facts as they were before."""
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
        """Every row sees the states as they were before, and the facts that the entry has set."""
        task, *inner_runs = entry.tasks[self._depth :] or [""]
        receipt = task, entry.repeats or entry.id
        machines, moves, counted = before.machines, before.moves, before.counted
        for machine, file in zip(self._policy.tasks, self._policy.files, strict=True):
            tool = machine.name_for(entry.names)
            is_news = not entry.repeats if machine.lasts else task and receipt not in before.counted
            if not (is_news and tool in machine.tools):
                continue
            scope = Scope(before.facts, entry, tool, States(self._policy, before, task, entry))
            move = Move(entry, tool, partial(_holds, scope, file))
            copies, moved = machine.after(before.copies_of(machine, task), move)
            machines = machines.insert((machine.name, "" if machine.lasts else task), copies)
            counted = counted if machine.lasts else counted.insert(receipt)
            if moved:
                mover = inner_runs[0] if inner_runs else entry.id
                moves = moves.insert(mover, (*moves.get(mover, ()), moved))
        return replace(before, machines=machines, moves=moves, counted=counted)


def _holds(scope: Scope, file: Definitions, condition: str) -> bool:
    return scope.holds(file.conditions[condition])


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
        copies = _Copies(machine, self._state.copies_of(machine, self._task), self._entry)
        return copies if machine.per else copies.row("")

    def all_keys(self) -> list[Any]:
        return list(self._machines)


class _Copies(Rows):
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
            raise Failed(f"{self._machine.name} has no copy for {key!r}")
        return self._machine.state_in(self._copies, str(key))

    def all_keys(self) -> list[Any]:
        if doubt := self._copies.whole_doubt:
            raise InDoubt(f"the state of {self._machine.name}", doubt)
        per, keys = (
            str(self._machine.per),
            dict.fromkeys([*self._copies.keys_in_order(), *self._own]),
        )
        movers = ((self._copies.set_by(key) or self._entry) for key in keys if self.has(key))
        return [mover.content.arguments[per] for mover in movers]
