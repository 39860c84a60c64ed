"""Work out the ledger of a conversation that was stored in format 1 or 2, which had none."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from turnstate.errors import StoreError
from turnstate.journal import call_events as c
from turnstate.journal import encoding
from turnstate.journal.ledger import Content, Entry, Evidence, Ledger, Receipt, Status
from turnstate.journal.records import Transition
from turnstate.run.call import Call
from turnstate.run.folding import fold
from turnstate.run.ledger import as_repeat, as_started, server_entries, status_of
from turnstate.run.state import Run
from turnstate.store.database import Execute
from turnstate.store.statements import journals, ledgers
from turnstate.support.logs import logged
from turnstate.task.keys import NAMELESS, has_errored

# A journal without any of these words has nothing for the ledger, and need not be decoded.
_SIGNS = (
    "call_opened",
    "CallOpened",
    "server_items",
    "receipts",
    "done_once",
    "evidence",
    "errored",
)


def enter_all(execute: Execute) -> None:
    for (conversation,) in execute("SELECT DISTINCT conversation FROM turnstate_runs"):
        ledgers.add_all(execute, conversation, _Migration(execute, conversation).changes())


class _Migration:
    def __init__(self, execute: Execute, conversation: str) -> None:
        self._runs: dict[str, Run] = {}
        """By their ids in the table, where a deleted run has another than in its journal."""
        sql = "SELECT id, follows FROM turnstate_runs WHERE conversation = ? ORDER BY started_at"
        self._follows: dict[str, str | None] = dict(execute(sql, conversation))
        stored = {x[0]: rows for x, rows in journals.rows_of(execute, [*self._follows]).items()}
        texts = (text for rows in stored.values() for _, text in rows)
        if any(sign in text for text in texts for sign in _SIGNS):
            self._read(stored)
        sql = "SELECT digest, call_id, receipt FROM turnstate_keys WHERE conversation = ?"
        self._keys = execute(f"{sql} AND call_id != '' ORDER BY call_id", conversation)
        self._ledger = Ledger()
        self._by_call_id: dict[str, Entry] = {}

    def _read(self, stored: Mapping[str, list[tuple[int, str]]]) -> None:
        for run_id, follows in self._follows.items():
            # A damaged journal is reported to whoever reads it, and must not lock the others away.
            with logged("run_not_indexed", StoreError, run_id=run_id):
                if rows := stored.get(run_id):
                    self._runs[run_id] = fold(
                        journals.decoded(run_id, rows), self._runs.get(follows or "")
                    )
        for run in self._runs.values():
            for call in run.calls.values():
                if inner := self._runs.get(call.inner_run_id):
                    inner.outer_tasks = run.tasks

    def changes(self) -> list[Entry]:
        own = {call.id for run in self._runs.values() for call in run.calls.values()}
        for _, _, run_id, happening in sorted(self._happenings(), key=lambda x: x[:2]):
            run = self._runs[run_id]
            match happening:
                case Transition(call_id=str(call_id)):
                    self._enter_step(run_id, run.calls[call_id], happening)
                case Entry(status="repeated") if first := self._by_call_id.get(happening.call_id):
                    self._enter(
                        as_repeat(first, f"{run.start.nonce}-of-{first.id}", run.tasks, first.at)
                    )
                case Entry(run_id=str()):
                    self._enter(replace(happening, run_id=run_id))
                case Entry() if self._is_news(happening, own):
                    self._enter(happening)
        self._enter_keys(own)
        return self._ledger.changes_since(0)

    def _is_news(self, copy: Entry, own: set[str]) -> bool:
        if copy.status == "errored":  # Those were kept by their arguments alone.
            return not has_errored(self._ledger, copy)
        return not (copy.call_id in own or copy.call_id in self._by_call_id)

    def _happenings(self) -> Iterator[tuple[float, int, str, Transition | Entry]]:
        """Yield each with its time, which is never before that of the run that it follows."""
        ends: dict[str | None, float] = {}
        for number, (run_id, run) in enumerate(self._runs.items()):
            at = max(run.start.at, ends.get(self._follows[run_id], 0))
            yield from ((at, number, run_id, entry) for entry in _inherited_by(run))
            for record in run.journal:
                if isinstance(record, c.WithResult | c.WithoutResult):
                    tasks = (*run.tasks, run.calls[record.call_id].inner_run_id)
                    copies = (_copy(x.receipt, run, tasks, x) for x in record.evidence)
                    yield from ((at, number, run_id, entry) for entry in copies)
                elif isinstance(record, Transition):
                    at = max(at, record.at)
                    if record.call_id:
                        yield at, number, run_id, record
            yield from ((at, number, run_id, entry) for entry in server_entries(run, at))
            ends[run_id] = at

    def _enter(self, entry: Entry) -> None:
        self._ledger = self._ledger.with_change(entry)
        if entry.status != "repeated":
            self._by_call_id[entry.call_id] = entry

    def _enter_step(self, run_id: str, call: Call, step: Transition) -> None:
        run, before = self._runs[run_id], self._ledger.get(call.idempotency_key)
        if before and before.status == "started":
            if (status := status_of(before, step.dest, self._ledger)) != "started":
                self._enter(replace(before, status=status, at=step.at))
        elif step.dest == "running":
            # Format 1 does not say whether an agent is behind a call.
            delegates = call.spec.delegates or call.inner_run_id in self._runs
            inner = call.inner_run_id if delegates else None
            self._enter(replace(as_started(run, call, step.at), run_id=run_id, inner_run=inner))
        elif step.dest == "repeated" and call.internal.repeats:
            if call.internal.repeats.id not in self._by_call_id:
                self._enter(_copy(call.internal.repeats, run, ("",)))
            first = self._by_call_id[call.internal.repeats.id]
            self._enter(as_repeat(first, call.idempotency_key, run.tasks, step.at))

    def _enter_keys(self, own: set[str]) -> None:
        """Enter the writes that only the table of business keys knows, as their runs are gone."""
        for digest, call_id, text in self._keys:
            if call_id in own or call_id in self._by_call_id:
                continue
            if text is None:
                self._enter(_stand_in(call_id, NAMELESS, "started", 0, Content(key=digest)))
            for taken in encoding.decode(text, call_id) if text else ():
                assert isinstance(taken, c.KeyTaken)
                self._enter(_copy(taken.receipt, None, ("",)))


def _inherited_by(run: Run) -> Iterator[Entry]:
    """Yield the copies that a run was given of calls whose own runs may not be in the store."""
    inherited = run.inherited
    of_task = [receipt for receipt in inherited.receipts if not receipt.on_server]
    yield from (_copy(x.receipt, run, ("",), x) for x in inherited.evidence)
    yield from (_copy(receipt, run, ("",)) for receipt in [*inherited.done_once, *of_task])
    yield from (replace(_copy(receipt, run, ()), status="repeated") for receipt in of_task)
    for number, signature in enumerate(inherited.errored):
        name, arguments = json.loads(signature)
        content = Content(json.dumps(arguments), arguments)
        yield _stand_in(f"{run.start.nonce}-e{number}", name, "errored", run.start.at, content)


def _stand_in(entry_id: str, tool: str, status: Status, at: float, content: Content) -> Entry:
    """Return the entry of a write that has left no receipt, and that belongs to no task."""
    return Entry(entry_id, (tool,), "write", status, at, ("",), content=content)


def _copy(
    receipt: Receipt, run: Run | None, tasks: tuple[str, ...], evidence: Evidence | None = None
) -> Entry:
    given = run.start.given if run else {}
    content = Content(
        json.dumps(receipt.arguments),
        receipt.arguments | (receipt.validated or {}),
        given=given if evidence is None or evidence.given is None else evidence.given,
        key=receipt.key,
        result=None if receipt.result in (None, c.CONFIRMED) else (receipt.result,),
    )
    at = evidence.at if evidence else run.start.at if run else 0
    return Entry(
        receipt.id, (receipt.name,), receipt.effect, "succeeded", at, tasks, content=content
    )
