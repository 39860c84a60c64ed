"""Put each past call to the task files."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from turnstate.auditing.files import ERRORS, as_time, conversations_in_file
from turnstate.auditing.past import PastChange, PastConversation, PastRun
from turnstate.auditing.stores import conversations_in_store
from turnstate.conversation.opening import checked_given
from turnstate.errors import UsageError
from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.rulings import BrokenRule
from turnstate.protocols.values import Object
from turnstate.run.machines import OwnGuards, TaskSources, policy_for
from turnstate.store.base import Store
from turnstate.store.locate import is_postgres, open_store
from turnstate.support.blocking import run_blocking
from turnstate.task.policy import Policy
from turnstate.task.standing import Governor, Standing

_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


@dataclass(frozen=True)
class Finding:
    """A past call that the task files would have blocked, or held for approval."""

    conversation: str
    """Its id. In a file, that is the line's `id`, or else `line N`."""
    run_id: str | None
    """None in a file."""
    place: str | int
    """In a store, the call's id. In a file, the index of its message, from 0."""
    tool: str
    arguments: Object
    broken_rules: list[BrokenRule]
    succeeded: bool
    """Whether it went through at the time."""


@dataclass
class Audit:
    """What task files would have done in past conversations."""

    conversations: int = 0
    calls: int = 0
    blocked: list[Finding] = field(default_factory=list)
    approvals: list[Finding] = field(default_factory=list)
    """The calls that a rule would have had a person approve. They are taken as approved."""
    by_rule: dict[str, int] = field(default_factory=dict)
    """How many of those calls broke each rule, as `TASK.RULE`. A machine's states are `TASK`."""
    never_called: list[str] = field(default_factory=list)
    """The tools that the files name and that no conversation calls. Some may be misspelt."""

    def to_dict(self) -> Object:
        """Plain JSON data, under the names of the attributes."""
        return asdict(self)


def audit(
    task: TaskSources,
    source: str | os.PathLike[str] | Store,
    *,
    agent: str | None = None,
    given: Mapping[str, Any] | None = None,
    now: datetime | str | None = None,
    errors: str = ERRORS,
    guards: OwnGuards = (),
) -> Audit:
    """Say what the task files would have blocked in a store, or in a file of JSON Lines.

    `agent` keeps a store's runs of the agent with that name. `given` and `now` stand in where the
    record has none. In a file, a result that begins with the pattern `errors` is no receipt.
    """
    auditor, data = Auditor(policy_for(task, guards)), checked_given(given) or {}
    if not _is_store(source):
        if agent is not None:
            raise UsageError(
                "agent= is for a store. A file does not say whose conversations it has."
            )
        try:
            pattern = re.compile(errors)
        except re.error as error:
            raise UsageError(f"errors= is no regular expression: {error}.") from None
        for conversation in conversations_in_file(
            Path(str(source)).expanduser(), pattern, data, as_time(now) if now else None
        ):
            auditor.read(conversation)
        return auditor.result()

    async def read_store() -> None:
        async for conversation in conversations_in_store(open_store(source), agent, data):
            auditor.read(conversation)

    run_blocking(read_store)
    return auditor.result()


def _is_store(source: str | os.PathLike[str] | Store) -> bool:
    """By its name, since to open a SQLite file here would drop this process's locks on it."""
    if isinstance(source, Store) or is_postgres(source):
        return True
    if not (path := Path(source).expanduser()).exists():
        shown = "That source" if "://" in str(source) else path
        raise UsageError(f"{shown} is neither a file nor a postgresql:// URL.")
    return path.suffix.lower() in _SQLITE_SUFFIXES


class Auditor:
    """It enters each past call in a new ledger, unless the task files would have blocked it."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._governor, self._audit = policy, Governor(policy), Audit()
        self._called: set[str] = set()

    def read(self, conversation: PastConversation) -> None:
        self._audit.conversations += 1
        ledger, tasks = Ledger(), dict[PastRun, str]()
        blocked: set[str | None] = set()  # Calls and inner runs, by id.
        succeeded = {x.entry.id for x in conversation.changes if x.entry.status == "succeeded"}
        for change in conversation.changes:
            entry = self._as_entered(change, conversation, self._task_of(change.run, tasks, ledger))
            if not blocked.isdisjoint([entry.id, entry.repeats or "", *entry.tasks]):
                continue
            is_asked = entry.status == "started" and entry.server_id is None
            if is_asked and change.run.is_counted and ledger.get(entry.id) is None:
                broken = self._broken_by(entry, ledger)
                if broken:
                    self._report(conversation, change, broken, entry.id in succeeded)
                if not all(each.asks_approval for each in broken):
                    blocked |= {entry.id, entry.inner_run}
                    continue
            ledger = ledger.with_change(entry)

    def _as_entered(self, change: PastChange, conversation: PastConversation, task: str) -> Entry:
        entry = replace(change.entry, tasks=(task, *change.entry.tasks[1:]))
        if conversation.says_effects:
            return entry
        if not self._policy.always_allows(entry.name):
            return replace(entry, status="void") if entry.status == "failed" else entry
        return replace(
            entry, effect="read", status="failed" if entry.status == "errored" else entry.status
        )

    def _task_of(self, run: PastRun, tasks: dict[PastRun, str], ledger: Ledger) -> str:
        """Return the run's task under these files, which may leave an earlier task undone."""
        unplaced, each = [], run
        while each not in tasks:
            unplaced.append(each)
            if each.earlier is None:
                break
            each = each.earlier
        for each in reversed(unplaced):
            before = tasks[each.earlier] if each.earlier else None
            is_same = each.is_same_task
            if before and is_same is None:
                is_same = bool(Standing(self._governor, ledger, [before]).shortfalls())
            tasks[each] = before if before and is_same else f"task {len(tasks)}"
        return tasks[run]

    def _broken_by(self, call: Entry, ledger: Ledger) -> list[BrokenRule]:
        self._audit.calls += 1
        self._called.update(call.names)
        return Standing(self._governor, ledger, call.tasks).judge(call)[1]

    def _report(
        self,
        conversation: PastConversation,
        change: PastChange,
        broken: list[BrokenRule],
        has_succeeded: bool,
    ) -> None:
        name, arguments = change.entry.name, change.entry.content.arguments
        found = Finding(
            conversation.name, change.run.id, change.place, name, arguments, broken, has_succeeded
        )
        is_allowed = all(each.asks_approval for each in broken)
        (self._audit.approvals if is_allowed else self._audit.blocked).append(found)

    def result(self) -> Audit:
        policy, findings = self._policy, [*self._audit.blocked, *self._audit.approvals]
        counts = Counter(
            {f"{x.spec.name}.{rule.spec.name}": 0 for x in policy.files for rule in x.rules}
        )
        counts.update(name for finding in findings for name in _names(finding.broken_rules))
        named = {*policy.rules, *policy.informing_tools}
        return replace(
            self._audit,
            by_rule=dict(counts.most_common()),
            never_called=sorted(named - self._called),
        )


def _names(broken: Iterable[BrokenRule]) -> list[str]:
    return [".".join(filter(None, [each.task, each.rule])) for each in broken]
