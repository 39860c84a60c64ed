"""Put each past call to the task files."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from turnstate.auditing.files import ERRORS, as_time, runs_in_file
from turnstate.auditing.past import PastCall, PastRun
from turnstate.auditing.stores import runs_in_store
from turnstate.conversation.opening import checked_given
from turnstate.errors import UsageError
from turnstate.journal.receipts import Evidence, Receipt
from turnstate.journal.rulings import BrokenRule
from turnstate.protocols.values import Object
from turnstate.run.machines import OwnGuards, TaskSources, policy_for
from turnstate.store.base import Store
from turnstate.store.locate import is_postgres, open_store
from turnstate.support.blocking import run_blocking
from turnstate.task.policy import Policy, Standing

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
        for run in runs_in_file(
            Path(str(source)).expanduser(), pattern, data, as_time(now) if now else None
        ):
            auditor.read(run)
        return auditor.result()

    async def read_store() -> None:
        async for run in runs_in_store(open_store(source), agent, data):
            auditor.read(run)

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
    def __init__(self, policy: Policy) -> None:
        self._policy, self._audit = policy, Audit()
        self._after: WeakKeyDictionary[PastRun, tuple[Standing, frozenset[str]]] = (
            WeakKeyDictionary()
        )
        self._in_task = frozenset[str]()
        """The receipts with a business key that the current task has had."""
        self._called: set[str] = set()
        self._latest: object = None

    def read(self, run: PastRun) -> None:
        policy, before = self._policy, self._after.get(run.earlier) if run.earlier else None
        standing, self._in_task = before or (Standing(policy, policy.at_first, {}, {}), frozenset())
        standing = replace(standing, given=run.given, ended_by=None)
        if not (
            run.is_same_task or (run.is_same_task is None and policy.shortfalls(standing.states))
        ):
            self._in_task = frozenset()
            lasting = {task.name for task in policy.tasks if task.lasts}
            standing = replace(
                standing, states={x: y for x, y in standing.states.items() if x in lasting}
            )
        is_another = self._latest != run.conversation or (run.id is None and run.earlier is None)
        if run.is_counted and is_another:
            self._latest = run.conversation
            self._audit.conversations += 1
        standing = self._judged(run, run.calls, standing, is_inner=False)
        self._after[run] = standing, self._in_task

    def _judged(
        self, run: PastRun, calls: Sequence[PastCall], standing: Standing, *, is_inner: bool
    ) -> Standing:
        for call in calls:
            if (
                run.is_counted
                and not call.is_repeat
                and not self._allows(run, call, standing, is_inner)
            ):
                continue  # Live, it would have left no receipt.
            standing = self._judged(run, call.inner, standing, is_inner=True)
            if call.result:
                effect = call.effect or (
                    "read" if self._policy.always_allows(call.tool) else "write"
                )
                receipt = Receipt(
                    str(call.place), call.tool, call.arguments, *call.result, effect, call.key
                )
                standing = self._with_receipt(standing, Evidence(receipt, call.at))
        return standing

    def _with_receipt(self, standing: Standing, evidence: Evidence) -> Standing:
        """A new task takes a repeated call's receipt for its own, and once."""
        receipt = evidence.receipt
        if receipt.id in standing.counted - self._in_task:
            standing = standing.moved_by(evidence, lambda task: not task.lasts)
        if receipt.key is not None:
            self._in_task |= {receipt.id}
        return standing.after(evidence)

    def _allows(self, run: PastRun, call: PastCall, standing: Standing, is_inner: bool) -> bool:
        self._audit.calls += 1
        self._called.add(call.tool)
        _, broken = standing.judge(call.tool, call.arguments, call.at, is_inner=is_inner)
        is_allowed = all(each.asks_approval for each in broken)
        if broken:
            found = Finding(
                run.conversation,
                run.id,
                call.place,
                call.tool,
                call.arguments,
                broken,
                bool(call.result),
            )
            (self._audit.approvals if is_allowed else self._audit.blocked).append(found)
        return is_allowed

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
