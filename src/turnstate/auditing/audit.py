"""Put each past call to the task files."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from turnstate.auditing.logs import ERRORS, as_time, conversations_in_file
from turnstate.auditing.past import PastChange, PastConversation, PastRun, UnreadCall
from turnstate.auditing.stores import conversations_in_store
from turnstate.conversation.opening import checked_given
from turnstate.errors import UsageError
from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.task_records import BrokenRule
from turnstate.machine.spec import is_pattern
from turnstate.protocols.values import Object
from turnstate.run.machines import OwnGuards, TaskSources, policy_for
from turnstate.store.base import Store
from turnstate.store.locate import is_postgres, open_store
from turnstate.support.blocking import run_blocking
from turnstate.task.facts import Dialogue
from turnstate.task.policy import Governor, Policy, PolicyView, is_undecided

_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_NO_RESULT = "The task files need its result, which the log does not show."
_CITED_CALL = re.compile(r"call (logged-\d+)( gave no result)?")
_MISSING_LOOK_UP = re.compile(r"A look-up is missing\. This must succeed first: ([\w-]+)")


@dataclass(frozen=True)
class Finding:
    """A past call that the task files would have blocked or held, or that could not be checked."""

    conversation: str
    """Its id. In a file, that is the record's `id`, or else where it begins, as `line N`."""
    run_id: str | None
    """None in a file."""
    place: str | int
    """In a store, the call's id. In a file, the index of its message, from 0."""
    tool: str
    """Empty for a result whose call is not in the file."""
    arguments: Object
    broken_rules: list[BrokenRule]
    succeeded: bool
    """Whether it went through at the time."""
    why_unread: str | None = None
    """What the log lacks of an unchecked call, where no rule's `error` says so."""


@dataclass
class Audit:
    """What task files would have done in past conversations."""

    conversations: int = 0
    calls: int = 0
    blocked: list[Finding] = field(default_factory=list)
    approvals: list[Finding] = field(default_factory=list)
    """The calls that a rule would have had a person approve. They are taken as approved."""
    by_rule: dict[str, int] = field(default_factory=dict)
    """How many calls broke each rule, as `TASK.RULE`. A machine's states are `TASK`."""
    never_called: list[str] = field(default_factory=list)
    """The tools that the files name and that no conversation calls. Some may be misspelt."""
    unchecked: list[Finding] = field(default_factory=list)
    """The calls that the record says too little to judge. They are taken as they happened."""

    @property
    def ok(self) -> bool:
        """Whether every call was checked, and none would have been blocked."""
        return not (self.blocked or self.unchecked)

    def to_dict(self) -> Object:
        """Return plain JSON data, under the names of the attributes."""
        return asdict(self) | {"ok": self.ok}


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
    """Say what the task files would have blocked in a store, or in a log of JSON.

    `agent` keeps a store's runs of the agent with that name. `given` and `now` stand in where the
    record has none. In a file, a result that begins with the pattern `errors` is no receipt.
    Raises `UsageError` if the source has no conversation, or has a part that is not understood.
    """
    auditor, data = Auditor(policy_for(task, guards)), checked_given(given) or {}

    async def read_store() -> None:
        async for conversation in conversations_in_store(open_store(source), agent, data):
            auditor.read(conversation)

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
    else:
        run_blocking(read_store)
    if not (found := auditor.result()).conversations:
        where = "The store" if _is_store(source) else source
        whose = f" of an agent named {agent!r}" if agent else ""
        raise UsageError(f"{where} has no conversation{whose}, so nothing was checked.")
    return found


def _is_store(source: str | os.PathLike[str] | Store) -> bool:
    """Tell a store by its name. To open a SQLite file would drop the process's locks on it."""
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
        ruled = {x for _, rule in policy.rules for x in rule.spec.tools if not is_pattern(x)}
        self._expected = ruled | policy.informing_tools
        self._named = self._expected.union(*(x.tools for x in policy.tasks))
        self._by_rule = Counter(
            {f"{x.spec.name}.{rule.spec.name}": 0 for x in policy.files for rule in x.rules}
        )

    def read(self, conversation: PastConversation) -> None:
        self._audit.conversations += 1
        ledger, tasks = Ledger(), dict[PastRun, str]()
        blocked: set[str | None] = set()  # Calls and inner runs, by id.
        succeeded = {x.entry.id for x in conversation.changes if x.entry.status == "succeeded"}
        missed: set[str] = set()  # The tools with a withheld result that the files learn from.
        for change in conversation.changes:
            entry = self._as_entered(change, conversation, self._task_of(change.run, tasks, ledger))
            if not blocked.isdisjoint([entry.id, entry.repeats or "", *entry.tasks]):
                continue
            is_asked = entry.status == "started" and entry.server_id is None
            is_new = is_asked and change.run.is_counted and ledger.get(entry.id) is None
            if is_new and (broken := self._broken_by(entry, ledger)):
                if isinstance(change.place, int):
                    broken = [_in_terms_of_log(x, conversation, missed) for x in broken]
                found = _finding(conversation, change, broken, entry.id in succeeded)
                if self._report(found, is_blind=bool(missed)) is self._audit.blocked:
                    blocked |= {entry.id, entry.inner_run}
                    continue
            if change.is_withheld and self._needs_result(entry.names):
                missed.update(entry.names)
                # A later call may pass only because of what this look-up has failed to say.
                if not entry.is_write:
                    found = _finding(conversation, change, [], True)
                    self._audit.unchecked.append(replace(found, why_unread=_NO_RESULT))
            ledger = ledger.with_change(entry)
        for call in conversation.unread:
            self._report_unread(conversation, call)

    def _needs_result(self, names: tuple[str, ...]) -> bool:
        """Return whether the tool sets a fact, or moves a machine on some condition."""
        rows = (row for task in self._policy.tasks for row in task.spec.rows)
        is_guarded = any(row.trigger in names and (row.conditions or row.unless) for row in rows)
        return is_guarded or bool(self._policy.sources_for(names))

    def _as_entered(self, change: PastChange, conversation: PastConversation, task: str) -> Entry:
        entry = replace(change.entry, tasks=(task, *change.entry.tasks[1:]))
        if conversation.says_effects:
            return entry
        if not self._policy.always_allows(*entry.names, is_write=False):
            return replace(entry, status="void") if entry.status == "failed" else entry
        return replace(
            entry, effect="read", status="failed" if entry.status == "errored" else entry.status
        )

    def _task_of(self, run: PastRun, tasks: dict[PastRun, str], ledger: Ledger) -> str:
        """Return the run's task under the audited files, which may leave an earlier one undone."""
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
                is_same = bool(PolicyView(self._governor, ledger, [before]).shortfalls())
            tasks[each] = before if before and is_same else f"task {len(tasks)}"
        return tasks[run]

    def _broken_by(self, call: Entry, ledger: Ledger) -> list[BrokenRule]:
        self._audit.calls += 1
        self._called.update(call.names)
        return PolicyView(self._governor, ledger, call.tasks).judge(call, Dialogue()).broken

    def _report(self, found: Finding, is_blind: bool) -> list[Finding]:
        """Add a finding to the list that it belongs in, and return that list."""
        decided = [x for x in found.broken_rules if _is_decided(x, is_blind)]
        self._by_rule.update(".".join(filter(None, [x.task, x.rule])) for x in decided)
        if not all(each.asks_approval for each in decided):
            findings = self._audit.blocked
        elif decided == found.broken_rules:
            findings = self._audit.approvals
        else:
            findings = self._audit.unchecked
        findings.append(found)
        return findings

    def _report_unread(self, conversation: PastConversation, call: UnreadCall) -> None:
        """Report it, unless it is known to be a call of a tool that the files do not care about."""
        informs = not self._policy.informing_tools.isdisjoint(call.names)
        if call.names and self._policy.always_allows(*call.names, is_write=True) and not informs:
            return
        # A machine for the whole agent forbids every name that it does not have.
        if call.is_vague and self._named.isdisjoint(call.names):
            return
        tool = call.names[0] if call.names else ""
        found = Finding(conversation.name, None, call.place, tool, {}, [], False, call.why)
        self._audit.unchecked.append(found)

    def result(self) -> Audit:
        return replace(
            self._audit,
            by_rule=dict(self._by_rule.most_common()),
            never_called=sorted(self._expected - self._called),
        )


def _is_decided(broken: BrokenRule, is_blind: bool) -> bool:
    """Return whether the files gave a verdict.

    After a missed result, a fact that is lacking or a state that is wrong is the log's fault.
    """
    if is_blind and (broken.error or broken.rule is None):
        return False
    return not is_undecided(broken)


def _in_terms_of_log(broken: BrokenRule, log: PastConversation, missed: set[str]) -> BrokenRule:
    """Reword what a live run would say. A log has no ledger's ids, and may withhold results."""

    def cite(found: re.Match[str]) -> str:
        ended = next((x for x in reversed(log.changes) if x.entry.id == found[1]), None)
        if ended is None:
            return found[0]
        call = f"the call in message {ended.place}"
        if ended.is_withheld and found[2]:
            return f"the log does not show the result of {call}"
        return call + (found[2] or "")

    def excuse(found: re.Match[str]) -> str:
        return f"The log does not show the result of {found[1]}" if found[1] in missed else found[0]

    error = broken.error and _CITED_CALL.sub(cite, broken.error)
    return replace(broken, says=_MISSING_LOOK_UP.sub(excuse, broken.says), error=error, doubt=None)


def _finding(
    conversation: PastConversation, change: PastChange, broken: list[BrokenRule], succeeded: bool
) -> Finding:
    name, arguments = change.entry.name, change.entry.content.arguments
    return Finding(
        conversation.name, change.run.id, change.place, name, arguments, broken, succeeded
    )
