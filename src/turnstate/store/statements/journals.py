"""Read journals as they are stored."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import itemgetter

from turnstate.errors import StoreError
from turnstate.journal import encoding
from turnstate.journal.records import Record, Started
from turnstate.store.database import Execute, in_batches
from turnstate.store.refusals import unknown_run
from turnstate.store.run_cache import Version
from turnstate.store.statements import listing

_ROWS_FROM = (
    "SELECT position, records FROM turnstate_records WHERE run_id = ? AND position >= ? "
    "ORDER BY position"
)


def read(execute: Execute, run_id: str) -> list[Record]:
    if not (rows := execute(_ROWS_FROM, run_id, 0)):
        listing.summary(execute, run_id)
        # It is there after all. On PostgreSQL, it may have been begun between two statements.
        rows = execute(_ROWS_FROM, run_id, 0)
    if not rows:
        raise unknown_run(run_id)
    return decoded(run_id, rows)


def read_after(execute: Execute, start: Started, length: int) -> list[Record]:
    rows = execute(_ROWS_FROM, start.run_id, length)
    # Asked second, since on PostgreSQL the id may pass to another run between two statements.
    if listing.summary(execute, start.run_id).started_at != start.at:
        raise unknown_run(start.run_id)
    return decoded(start.run_id, rows, length)


def versions_of(execute: Execute, run_ids: Sequence[str]) -> list[Version]:
    sql = "SELECT id, started_at, updated_at FROM turnstate_runs WHERE id IN ({list})"
    return [tuple(row) for row in in_batches(execute, sql, run_ids)]


def rows_of(execute: Execute, run_ids: Sequence[str]) -> dict[Version, list[tuple[int, str]]]:
    """Read many journals at once, without decoding them or putting their rows in order."""
    sql = (
        "SELECT id, started_at, updated_at, position, records "
        "FROM turnstate_runs JOIN turnstate_records ON run_id = id "
        "WHERE id IN ({list})"
    )
    rows = defaultdict(list)
    for row in in_batches(execute, sql, run_ids):
        rows[row[:3]].append(row[3:])
    return rows


def size_of(rows: Iterable[tuple[int, str]]) -> int:
    return sum(map(len, map(itemgetter(1), rows)))


def decoded(run_id: str, rows: Iterable[tuple[int, str]], start: int = 0) -> list[Record]:
    records: list[Record] = []
    for position, text in sorted(rows):
        if position != start + len(records):
            raise StoreError(f"The journal of run {run_id!r} has a gap. Restore it from a backup.")
        records += encoding.decode(text, run_id)
    return records


def lacks_conversation(record: Record) -> bool:
    """Return whether it is a first record of format 1, whose conversation only the table knows."""
    return isinstance(record, Started) and not record.duty and not record.conversation


def in_conversation(records: list[Record], conversation: str) -> list[Record]:
    if isinstance(start := records[0], Started) and lacks_conversation(start):
        return [replace(start, conversation=conversation), *records[1:]]
    return records
