"""Read a run together with those that it follows, whose journals hold its history."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any

from turnstate.errors import RunBusy, StoreError
from turnstate.journal.records import Admitted, Record, Started
from turnstate.run.folding import fold, with_earlier
from turnstate.run.state import Run
from turnstate.store.base import StoredConversation
from turnstate.store.database import Execute
from turnstate.store.refusals import unended_before, unknown_conversation, unknown_run
from turnstate.store.run_cache import Cached, RunCache
from turnstate.store.statements import journals, ledgers, lines, listing, past
from turnstate.store.summaries import Query
from turnstate.support.deferred import fill

_CHAIN = """
    WITH RECURSIVE chain (id, started_at, updated_at, kind, follows, conversation, depth) AS (
        SELECT id, started_at, updated_at, kind, follows, conversation, 1
        FROM turnstate_runs WHERE id = ?
        UNION ALL
        SELECT runs.id, runs.started_at, runs.updated_at, runs.kind, runs.follows,
            runs.conversation, depth + 1
        FROM chain JOIN turnstate_runs AS runs ON runs.id = chain.follows WHERE depth < ?
    ) SELECT id, started_at, updated_at, kind, follows, conversation FROM chain ORDER BY depth
"""
_DEPTHS = (4, 64, 2**31 - 1)
"""How far back to look, in turn, for a run that this process has read."""
_TRIES = 5


class _Moved(Exception):
    """A run of the chain was deleted, and so renamed, between two statements."""


def read(execute: Execute, cache: RunCache, run_id: str) -> list[Record]:
    records = journals.read(execute, run_id)
    if journals.lacks_conversation(records[0]):
        records = journals.in_conversation(records, lines.conversation_of(execute, run_id) or "")
    return _linked(execute, cache, run_id, records)


def read_after(execute: Execute, cache: RunCache, start: Started, length: int) -> list[Record]:
    return _linked(execute, cache, start.run_id, journals.read_after(execute, start, length))


def _linked(execute: Execute, cache: RunCache, run_id: str, records: list[Record]) -> list[Record]:
    """Return the records with the run that they go on from, if they name one."""
    if any(isinstance(record, Started | Admitted) and record.inherited for record in records):
        return with_earlier(records, earlier(execute, cache, run_id))
    return records


def earlier(execute: Execute, cache: RunCache, run_id: str) -> Run | None:
    return _latest_of_chain(execute, cache, run_id, skipped=1)


def read_conversation(
    execute: Execute, cache: RunCache, conversation: str, last: int | None
) -> StoredConversation:
    lines.lock(execute, conversation)
    if not (found := listing.find_conversations(execute, Query(conversation=conversation))):
        raise unknown_conversation(conversation)
    line, branches = list[Run](), list[Run]()
    for run_id, started_at, updated_at, place in _runs_of(execute, conversation, last):
        run = cached.run if (cached := cache.get((run_id, started_at, updated_at))) else None
        with suppress(RunBusy):
            run = run or _latest_of_chain(execute, cache, run_id, skipped=0)
        run = run or fold(read(execute, cache, run_id))
        fill(run)
        (line if place else branches).insert(0, run)
    return StoredConversation(found[0], line, branches, ledgers.read(execute, cache, conversation))


def _runs_of(execute: Execute, conversation: str, last: int | None) -> Sequence[Any]:
    sql = (
        "SELECT id, started_at, updated_at, place FROM turnstate_runs WHERE conversation = ? "
        f"AND NOT is_deleted AND (parent IS NULL OR place > 0) AND {listing.HAS_TURN} "
    )
    if last is None:
        return execute(f"{sql} ORDER BY place DESC, started_at DESC", conversation)
    return execute(
        f"SELECT * FROM ({sql} AND place > 0 ORDER BY place DESC LIMIT {last:d}) AS latest UNION "
        f"{sql} AND place > 0 AND {listing.IS_ACTIVE} ORDER BY place DESC",
        conversation,
        conversation,
    )


def _latest_of_chain(execute: Execute, cache: RunCache, run_id: str, skipped: int) -> Run | None:
    for _ in range(_TRIES):
        with suppress(_Moved):
            return cached.run if (cached := _load(execute, cache, run_id, skipped)) else None
    raise StoreError(f"A run before {run_id!r} is missing. Restore the store from a backup.")


def _load(execute: Execute, cache: RunCache, run_id: str, skipped: int) -> Cached | None:
    for depth in _DEPTHS:
        if not (chain := execute(_CHAIN, run_id, depth)):
            raise unknown_run(run_id)
        known = [cache.get(row[:3]) for row in chain[skipped:]]
        if any(known) or not chain[-1][4]:
            break
        if len(chain) < depth:
            raise _Moved
    new = chain[skipped:][: len(list(takewhile(lambda cached: not cached, known)))][::-1]
    if any(row[3] != "final" for row in new):
        raise unended_before(run_id)
    latest = next(filter(None, known), None)
    entries = journals.rows_of(execute, [row[0] for row in new])
    for row in new:
        if not (rows := entries.get(row[:3])):
            raise _Moved
        run = past.run_of(row[0], row[5], rows, latest.run if latest else None)
        latest = cache.add(row[:3], run, latest, journals.size_of(rows))
    if latest and new:
        _open_what_is_needed(latest.run, len(new))
    return latest


def _open_what_is_needed(latest: Run, count: int) -> None:
    """Fold the runs that the next message will look at, here and not in the event loop's thread."""
    for run in islice(latest.since_summary(), count):
        fill(run)
