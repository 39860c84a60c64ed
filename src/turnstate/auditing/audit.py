"""Put each past call, result and text to the task files."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Literal

from turnstate.auditing.logs import ERRORS, as_time, conversations_in_file
from turnstate.auditing.past import PastChange, PastConversation, PastRun, PastText, UnreadCall
from turnstate.auditing.stores import conversations_in_store
from turnstate.conversation.opening import checked_given
from turnstate.errors import UsageError
from turnstate.journal.call_events import CallDecision
from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.task_records import BrokenRule, Ruled
from turnstate.machine.spec import USER
from turnstate.protocols.values import Object
from turnstate.run.consent import quote_for
from turnstate.run.echoes import Echoes
from turnstate.run.machines import OwnGuards, TaskSources, policy_for
from turnstate.store.base import Store
from turnstate.store.locate import is_postgres, open_store
from turnstate.support.blocking import run_blocking
from turnstate.task.policy import Governor, Policy, PolicyView, is_undecided

_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_NO_RESULT = "The task files need its result, which the log does not show."
_RESULT_NOT_KEPT = "A rule is about its result, which was not kept."
_CITED_CALL = re.compile(r"call (logged-\d+)( gave no result)?")
_MISSING_LOOK_UP = re.compile(
    r"A look-up is missing\. This must succeed first: ([\w-]+)|The result of ([\w-]+) was withheld"
)


@dataclass(frozen=True)
class Finding:
    """A past call, result or text, and what the task files say of it."""

    conversation: str
    """Its id. In a file, that is the record's `id`, or else where it begins, as `line N`."""
    run_id: str | None
    """None in a file."""
    place: str | int
    """In a store, the call's id, or for a text the number of the run's response, from 1. In a
    file, the index of its message, from 0."""
    tool: str
    """Empty for a text, and for a result whose call is not in the file."""
    arguments: Object
    broken_rules: list[BrokenRule]
    succeeded: bool
    """Whether it went through at the time."""
    why_unread: str | None = None
    """What the log lacks of an unchecked call, where no rule's `error` says so."""
    about: Literal["call", "result", "text"] = "call"
    text: str | None = None
    """The model's words, in a finding about text."""
    quote: str | None = None
    """What the user would have been asked to confirm."""
    needs: list[str] = field(default_factory=list)
    """The roles that would have had to agree, with `user` first."""
    decisions: list[CallDecision] = field(default_factory=list)
    """In a store, what people decided about the call at the time."""


@dataclass
class Audit:
    """What task files would have done in past conversations."""

    conversations: int = 0
    calls: int = 0
    blocked: list[Finding] = field(default_factory=list)
    """The calls that would not have run, and the results and texts that would not be shown."""
    approvals: list[Finding] = field(default_factory=list)
    """The calls that a rule would have had a person approve. They are taken as approved."""
    by_rule: dict[str, int] = field(default_factory=dict)
    """How many findings broke each rule, as `TASK.RULE`. A machine's states are `TASK`."""
    never_called: list[str] = field(default_factory=list)
    """The files' tools and patterns that no conversation calls. Some may be misspelt."""
    unchecked: list[Finding] = field(default_factory=list)
    """What the record says too little to judge. It is taken as it happened."""
    confirmations: list[Finding] = field(default_factory=list)
    """The calls that would have needed the user's yes. They are taken as confirmed."""
    decided: list[Finding] = field(default_factory=list)
    """In a store, the calls about which people decided at the time, whatever the files say."""

    @property
    def ok(self) -> bool:
        """Whether everything was checked, and nothing would have been blocked."""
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
    reads: str | Sequence[str] | None = None,
    guards: OwnGuards = (),
) -> Audit:
    """Say what the task files would have blocked in a store, or in a log of JSON.

    `agent` keeps a store's runs of the agent with that name. `given` stands in where the record has
    none. `now` does so in a file, and in a store it fixes the time as `Agent(now=)` does. In a
    file, a result that begins with the pattern `errors` is no receipt, and `reads` has the names or
    patterns of the tools that only read, which a rule with `writes: true` needs.
    Raises `UsageError` if the source has no conversation, or has a part that is not understood.
    """
    policy, data = policy_for(task, guards), checked_given(given) or {}
    moment = as_time(now) if now else None
    if is_store := _is_store(source):
        if reads is not None:
            raise UsageError("reads= is for a file. A store knows which tools only read.")
        auditor = Auditor(policy, now=moment)
        run_blocking(partial(auditor.read_store, open_store(source), agent, data))
    else:
        auditor = Auditor(policy, reads=[reads] if isinstance(reads, str) else reads)
        if agent is not None:
            raise UsageError(
                "agent= is for a store. A file does not say whose conversations it has."
            )
        try:
            pattern = re.compile(errors)
        except re.error as error:
            raise UsageError(f"errors= is no regular expression: {error}.") from None
        on_writes = (rule.spec.name for _, rule in policy.rules if rule.spec.covers_writes)
        if reads is None and (name := next(on_writes, None)):
            raise UsageError(
                f"The rule {name} is about every write, and a file does not say which tools write. "
                "Name those that only read, with reads= or --reads."
            )
        path = Path(str(source)).expanduser()
        for conversation in conversations_in_file(path, pattern, data, moment):
            auditor.read(conversation)
    if not (found := auditor.result()).conversations:
        where = "The store" if is_store else source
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


@dataclass
class _Replay:
    """One conversation, as far as it has gone under the audited files."""

    conversation: PastConversation
    succeeded: set[str]
    """The ids of the calls that went through at the time."""
    ledger: Ledger = field(default_factory=Ledger)
    blocked: set[str | None] = field(default_factory=set)
    """Calls and inner runs, by id."""
    missed: set[str] = field(default_factory=set)
    """The tools with a result that the log lacks, and that the files learn from."""
    judged: set[str] = field(default_factory=set)
    """The ids of the calls whose results have been put to the rules."""
    withheld: set[str] = field(default_factory=set)

    def finding(self, step: PastChange | PastText, broken: list[BrokenRule]) -> Finding:
        if step.run.id is None:
            broken = [_in_terms_of_log(each, self) for each in broken]
        entry = step.entry
        found = Finding(
            self.conversation.name,
            step.run.id,
            step.place,
            entry.name,
            entry.content.arguments,
            broken,
            entry.id in self.succeeded,
        )
        if isinstance(step, PastText):
            return replace(found, about="text", text=step.dialogue.text, succeeded=step.was_seen)
        return replace(found, decisions=step.decisions)


class Auditor:
    """It enters each past call in a new ledger, unless the task files would have blocked it."""

    def __init__(
        self, policy: Policy, *, reads: Sequence[str] | None = None, now: float | None = None
    ) -> None:
        self._policy, self._governor, self._audit = policy, Governor(policy), Audit()
        self._reads, self._now = reads, now
        self._called: set[str] = set()
        ruled = {x for _, rule in policy.rules for x in rule.spec.tools}
        self._expected = (ruled - {"*"}) | policy.informing_tools
        self._named = self._expected.union(*(x.tools for x in policy.tasks))
        self._by_rule = Counter(
            {
                f"{file.spec.name}.{rule.spec.name}": 0
                for file, rule in policy.rules
                if rule.spec.about != "quote"
            }
        )

    async def read_store(self, store: Store, agent: str | None, given: Object) -> None:
        async for conversation in conversations_in_store(store, agent, given):
            self.read(conversation)

    def read(self, conversation: PastConversation) -> None:
        self._audit.conversations += 1
        succeeded = {x.entry.id for x in conversation.changes if x.entry.status == "succeeded"}
        replay, tasks = _Replay(conversation, succeeded), dict[PastRun, str]()
        for step in conversation.changes:
            task = self._task_of(step.run, tasks, replay.ledger)
            entry = replace(
                step.entry, tasks=(task, *step.entry.tasks[1:]), now=self._now or step.entry.now
            )
            if isinstance(step, PastText):
                self._judge_text(step, entry, replay)
            elif conversation.says_effects:
                self._enter(step, entry, replay)
            else:
                self._enter(step, self._with_effect(entry), replay)
        for call in conversation.unread:
            self._report_unread(conversation, call)

    def _enter(self, change: PastChange, entry: Entry, replay: _Replay) -> None:
        if not replay.blocked.isdisjoint([entry.id, entry.repeats or "", *entry.tasks]):
            return
        is_asked = entry.status == "started" and entry.server_id is None
        is_new = is_asked and change.run.is_counted and replay.ledger.get(entry.id) is None
        if is_new and self._blocks_call(change, entry, replay):
            replay.blocked |= {entry.id, entry.inner_run}
            return
        if change.is_withheld and self._needs_result(entry.names):
            replay.missed.update(entry.names)
            # A later call may pass only because of what this look-up has failed to say.
            if not entry.is_write:
                found = replace(replay.finding(change, []), why_unread=_NO_RESULT)
                self._audit.unchecked.append(found)
        has_result = entry.status == "succeeded" and entry.server_id is None
        if has_result and entry.id not in replay.judged:
            replay.judged.add(entry.id)
            self._judge_result(change, entry, replay)
        if (entry.repeats or entry.id) in replay.withheld:
            entry = replace(entry, content=replace(entry.content, result=None))
        replay.ledger = replay.ledger.with_change(entry)

    def _blocks_call(self, change: PastChange, call: Entry, replay: _Replay) -> bool:
        self._audit.calls += 1
        self._called.update(call.names)
        ruled = PolicyView(self._governor, replay.ledger, call.tasks).judge(call, change.dialogue)
        if not (ruled.broken or ruled.quotes or change.decisions):
            return False
        if ruled.asks_user and not ruled.forbidding:
            echoes = Echoes([self._governor], replay.ledger, call, change.dialogue)
            ruled.broken.extend(echoes.broken_by_quote(quote_for(call, ruled)))
        found = replay.finding(change, ruled.broken)
        if not ruled.forbidding:
            found = _with_needs(found, call, ruled)
        if found.decisions:
            self._audit.decided.append(found)
        if found.quote:
            self._audit.confirmations.append(found)
        return self._report(found, replay)

    def _judge_result(self, change: PastChange, entry: Entry, replay: _Replay) -> None:
        is_ruled = self._policy.rules_for("result", entry.names, is_write=entry.is_write)
        if not (is_ruled and change.run.is_counted):
            return
        if entry.content.result is None:
            found = replace(replay.finding(change, []), about="result", why_unread=_RESULT_NOT_KEPT)
            self._audit.unchecked.append(found)
            return
        view = PolicyView(self._governor, replay.ledger, entry.tasks)
        broken = view.broken_by("result", entry, change.dialogue)
        if self._report(replace(replay.finding(change, broken), about="result"), replay):
            replay.withheld.add(entry.id)

    def _judge_text(self, text: PastText, entry: Entry, replay: _Replay) -> None:
        view = PolicyView(self._governor, replay.ledger, entry.tasks)
        if text.run.is_counted and (broken := view.broken_by("text", entry, text.dialogue)):
            self._report(replay.finding(text, broken), replay)

    def _needs_result(self, names: tuple[str, ...]) -> bool:
        """Return whether the tool sets a fact, or moves a machine on some condition."""
        rows = (row for task in self._policy.tasks for row in task.spec.rows)
        is_guarded = any(row.trigger in names and (row.conditions or row.unless) for row in rows)
        return is_guarded or bool(self._policy.sources_for(names))

    def _is_write(self, names: tuple[str, ...]) -> bool:
        """Return whether a log's tool writes. Without `reads`, each that is governed does."""
        if self._reads is None:
            return not self._policy.always_allows(*names, is_write=False)
        return not _matches(names, self._reads)

    def _with_effect(self, entry: Entry) -> Entry:
        if self._is_write(entry.names):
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

    def _report(self, found: Finding, replay: _Replay) -> bool:
        """List a finding by the rules that it breaks, and return whether it is blocked."""
        decided = [x for x in found.broken_rules if _is_decided(x, bool(replay.missed))]
        self._by_rule.update(".".join(filter(None, [x.task, x.rule])) for x in decided)
        if not all(each.asks_approval for each in decided):
            self._audit.blocked.append(found)
            return True
        if decided != found.broken_rules:
            self._audit.unchecked.append(found)
        elif any(each.role != USER for each in decided):
            self._audit.approvals.append(found)
        return False

    def _report_unread(self, conversation: PastConversation, call: UnreadCall) -> None:
        """Report it, unless it is known to be a call of a tool that the files do not care about."""
        policy, is_write = self._policy, self._is_write(call.names or ("",))
        is_of_interest = (
            not call.names
            or not policy.always_allows(*call.names, is_write=is_write)
            or not policy.informing_tools.isdisjoint(call.names)
            or policy.rules_for("result", call.names, is_write=is_write)
        )
        if not is_of_interest:
            return
        # A machine for the whole agent forbids every name that it does not have.
        if call.is_vague and not _matches(call.names, self._named):
            return
        tool = call.names[0] if call.names else ""
        found = Finding(conversation.name, None, call.place, tool, {}, [], False, call.why)
        self._audit.unchecked.append(found)

    def result(self) -> Audit:
        return replace(
            self._audit,
            by_rule=dict(self._by_rule.most_common()),
            never_called=sorted(x for x in self._expected if not _matches(self._called, [x])),
        )


def _matches(names: Iterable[str], patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _with_needs(found: Finding, call: Entry, ruled: Ruled) -> Finding:
    """Add who would have had to agree, and the quote if the user is among them."""
    roles = [each.role for each in found.broken_rules if each.role]
    if not ruled.asks_user:
        return replace(found, needs=list(dict.fromkeys(roles)))
    quote = quote_for(call, ruled).text
    return replace(found, quote=quote, needs=list(dict.fromkeys([USER, *roles])))


def _is_decided(broken: BrokenRule, is_blind: bool) -> bool:
    """Return whether the files gave a verdict.

    After a missed result, a fact that is lacking or a state that is wrong is the log's fault.
    """
    if is_blind and (broken.error or broken.rule is None):
        return False
    return not is_undecided(broken)


def _in_terms_of_log(broken: BrokenRule, replay: _Replay) -> BrokenRule:
    """Reword what a live run would say. A log has no ledger's ids, and may withhold results."""

    missed = replay.missed

    def cite(found: re.Match[str]) -> str:
        changes = reversed(replay.conversation.changes)
        ended = next((x for x in changes if x.entry.id == found[1]), None)
        if not isinstance(ended, PastChange):
            return found[0]
        call = f"the call in message {ended.place}"
        if ended.is_withheld and found[2]:
            return f"the log does not show the result of {call}"
        return call + (found[2] or "")

    def excuse(found: re.Match[str]) -> str:
        tool = found[1] or found[2]
        return f"The log does not show the result of {tool}" if tool in missed else found[0]

    error = broken.error and _CITED_CALL.sub(cite, broken.error)
    return replace(broken, says=_MISSING_LOOK_UP.sub(excuse, broken.says), error=error, doubt=None)
