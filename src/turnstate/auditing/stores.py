"""Past conversations in a store."""

import heapq
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from turnstate.auditing.past import PastChange, PastConversation, PastRun
from turnstate.errors import UnknownRun
from turnstate.journal.ledger import Entry
from turnstate.protocols.values import Object
from turnstate.run.ledger import as_started
from turnstate.run.state import Run
from turnstate.store.base import Store, StoredConversation
from turnstate.store.summaries import Query

_NEVER_JUDGED = ("invalid", "duplicate", "skipped", "handed_over", "repeated")


async def conversations_in_store(
    store: Store, agent: str | None, given: Object
) -> AsyncIterator[PastConversation]:
    for summary in reversed(await store.find_conversations(Query())):
        with suppress(UnknownRun):
            stored = await store.read_conversation(summary.id)
            listed = sorted([*stored.line, *stored.branches], key=lambda run: run.start.at)
            # Copies, since the store's cache shares its runs with others.
            listed = [replace(run, ledger=stored.ledger, inner={}) for run in listed]
            if any(agent in (None, run.requirements and run.requirements.agent) for run in listed):
                runs = [await store.surround(run) for run in listed]
                yield PastConversation(summary.id, list(_changes(stored, runs, agent, given)))


def _changes(
    stored: StoredConversation, listed: list[Run], agent: str | None, given: Object
) -> Iterator[PastChange]:
    """Yield the ledger's changes and, each at its time, the calls that never started."""
    by_nonce, of_no_run = _past_runs(listed, agent), dict[str, PastRun]()
    unstarted = [x for run in listed for x in _unstarted(run, stored)]
    first = sorted(unstarted, key=_moment)
    for entry in heapq.merge(first, stored.ledger.changes_since(0), key=_moment):
        run = by_nonce.get(entry.id.partition("-")[0]) or of_no_run.setdefault(
            entry.tasks[0], PastRun(None, None, False, is_counted=False)
        )
        entry = replace(entry, content=replace(entry.content, given=given | entry.content.given))
        yield PastChange(run, entry, entry.call_id)
        if entry.status == "started" and stored.ledger.get(entry.id) is None:
            yield PastChange(run, replace(entry, status="void"), entry.call_id)


def _moment(entry: Entry) -> tuple[float, bool]:
    """Order by time. Within one step, a call ends before the next is judged."""
    return entry.at, entry.status == "started"


def _past_runs(listed: list[Run], agent: str | None) -> dict[str, PastRun]:
    """Return, by the nonce of each run and of its inner runs, the message that it belongs to."""
    counted = {
        x.start.nonce for x in listed if agent in (None, x.requirements and x.requirements.agent)
    }
    read: dict[str, PastRun] = {}
    by_id: dict[str | None, PastRun] = {}

    def is_unread(run: Run) -> bool:
        return run.start.nonce not in read

    for latest in listed:
        for run in reversed(list(takewhile(is_unread, latest.lineage()))):
            # Format 1 names the run before, and does not bring it along.
            earlier = (
                read[run.earlier.start.nonce] if run.earlier else by_id.get(run.inherited.after)
            )
            is_same_task = run.inherited.is_same_task or not run.start.parts
            by_id[run.id] = past = PastRun(
                run.id,
                earlier,
                is_same_task or (None if run.start.is_chat else False),
                run.start.nonce in counted,
            )
            read |= dict.fromkeys((each.start.nonce for each in _family(run)), past)
    return read


def _family(run: Run) -> Iterator[Run]:
    yield run
    for inner in run.inner.values():
        yield from _family(inner)


def _unstarted(run: Run, stored: StoredConversation) -> Iterator[Entry]:
    for each in _family(run):
        for call in each.calls.values():
            is_judged = call.effect and call.state not in _NEVER_JUDGED
            if is_judged and stored.ledger.get(call.idempotency_key) is None:
                yield as_started(each, call, call.path[-1].at)
