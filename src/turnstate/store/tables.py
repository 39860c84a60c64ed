"""The statements that SQLite and PostgreSQL share. Each function is one transaction's work.

All of them are safe to repeat, since a commit can succeed while its acknowledgement is lost.
"""

from collections.abc import Callable, Sequence
from typing import Any

from turnstate.errors import StoreError
from turnstate.run.records import Record, Started
from turnstate.store import base, codec
from turnstate.store.base import Lease, Query, RunSummary

Execute = Callable[..., Sequence[Any]]
"""Takes SQL and a value for each `?`, and returns the rows. `{now}` is the database's clock."""

_SCHEMA = (
    "CREATE TABLE turnstate_format (version INTEGER NOT NULL)",
    f"INSERT INTO turnstate_format VALUES ({codec.FORMAT})",
    """CREATE TABLE turnstate_runs (
        id TEXT PRIMARY KEY,
        state TEXT NOT NULL DEFAULT 'ready',
        kind TEXT NOT NULL DEFAULT 'working',
        model TEXT NOT NULL,
        prompt TEXT NOT NULL,
        started_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        length BIGINT NOT NULL DEFAULT 1,
        epoch BIGINT,
        owned_until DOUBLE PRECISION NOT NULL,
        at_work_epoch BIGINT,
        at_work_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        is_stop_asked BOOLEAN NOT NULL DEFAULT FALSE
    )""",
    "CREATE INDEX turnstate_runs_by_start ON turnstate_runs (started_at)",
    """CREATE TABLE turnstate_entries (
        run_id TEXT NOT NULL,
        position BIGINT NOT NULL,
        records TEXT NOT NULL,
        PRIMARY KEY (run_id, position)
    )""",
)
_SUMMARIES = (
    "SELECT id, state, kind, model, prompt, started_at, updated_at, owned_until > {now} "
    "FROM turnstate_runs"
)
_ADD_ENTRY = "INSERT INTO turnstate_entries VALUES (?, ?, ?)"


def create_schema(execute: Execute) -> None:
    for statement in _SCHEMA:
        execute(statement)


def check_format(execute: Execute, name: str) -> None:
    if (version := execute("SELECT max(version) FROM turnstate_format")[0][0]) != codec.FORMAT:
        raise StoreError(
            f"{name} has journal format {version}, and this release reads format {codec.FORMAT}. "
            "Upgrade turnstate. Nothing was changed."
        )


def create(execute: Execute, lease: Lease, start: Started) -> bool:
    if execute(
        "INSERT INTO turnstate_runs (id, model, prompt, started_at, updated_at, epoch, owned_until)"
        " VALUES (?, ?, ?, ?, ?, ?, {now} + ?) ON CONFLICT DO NOTHING RETURNING 1",
        *(start.run_id, f"{start.protocol}:{start.model}", base.prompt_start(start)),
        *(start.at, start.at, lease.epoch, lease.seconds),
    ):
        execute(_ADD_ENTRY, start.run_id, 0, codec.encode([start]))
        return True
    return _holds(execute, lease)


def _holds(execute: Execute, lease: Lease) -> bool:
    sql = "SELECT 1 FROM turnstate_runs WHERE id = ? AND epoch = ?"
    return bool(execute(sql, lease.run_id, lease.epoch))


def claim(execute: Execute, lease: Lease) -> list[Record]:
    rows = execute(
        "UPDATE turnstate_runs SET epoch = ?, owned_until = {now} + ? "
        "WHERE id = ? AND (owned_until <= {now} OR epoch = ?) "
        "RETURNING is_stop_asked, at_work_until > {now}",
        *(lease.epoch, lease.seconds, lease.run_id, lease.epoch),
    )
    if not rows:
        raise base.busy(summary(execute, lease.run_id).run_id)
    lease.is_stop_asked, lease.finds_tool_at_work = map(bool, rows[0])
    return read(execute, lease.run_id, 0)


def append(execute: Execute, lease: Lease, sequence: int, records: Sequence[Record]) -> bool:
    """Returns whether someone has asked for a stop."""
    text, step = codec.encode(records), base.latest_step(records)
    if rows := execute(
        "UPDATE turnstate_runs SET length = ?, updated_at = {now}, "
        "state = coalesce(?, state), kind = coalesce(?, kind) "
        "WHERE id = ? AND epoch = ? AND length = ? RETURNING is_stop_asked",
        *(sequence + len(records), step and step.dest, step and step.kind),
        *(lease.run_id, lease.epoch, sequence),
    ):
        execute(_ADD_ENTRY, lease.run_id, sequence, text)
        return bool(rows[0][0])
    sql = "SELECT 1 FROM turnstate_entries WHERE run_id = ? AND position = ? AND records = ?"
    if _holds(execute, lease) and execute(sql, lease.run_id, sequence, text):
        return False
    raise base.busy(lease.run_id)


def renew(execute: Execute, owned: Sequence[Lease], at_work: Sequence[Lease]) -> list[Lease]:
    """Returns the leases whose runs someone wants stopped."""
    # In one order everywhere, so that two processes cannot deadlock.
    stopping, is_owned = [], set(owned)
    for lease in sorted([*owned, *at_work], key=lambda lease: lease.run_id):
        until, epoch = ("owned", "epoch") if lease in is_owned else ("at_work", "at_work_epoch")
        rows = execute(
            f"UPDATE turnstate_runs SET {until}_until = {{now}} + ? WHERE id = ? AND {epoch} = ? "
            "RETURNING is_stop_asked",
            *(lease.seconds, lease.run_id, lease.epoch),
        )
        if lease in is_owned and rows and rows[0][0]:
            stopping.append(lease)
    return stopping


def release(execute: Execute, lease: Lease, is_tool_at_work: bool) -> None:
    mark = f", at_work_epoch = epoch, at_work_until = {{now}} + {float(lease.seconds)}"
    execute(
        f"UPDATE turnstate_runs SET epoch = NULL, owned_until = 0{mark * is_tool_at_work} "
        "WHERE id = ? AND epoch = ?",
        *(lease.run_id, lease.epoch),
    )


def end_work(execute: Execute, lease: Lease) -> None:
    execute(
        "UPDATE turnstate_runs SET at_work_epoch = NULL, at_work_until = 0 "
        "WHERE id = ? AND at_work_epoch = ?",
        *(lease.run_id, lease.epoch),
    )


def ask_to_stop(execute: Execute, run_id: str) -> None:
    sql = "UPDATE turnstate_runs SET is_stop_asked = TRUE WHERE id = ? RETURNING 1"
    if not execute(sql, run_id):
        raise base.unknown_run(run_id)


def read(execute: Execute, run_id: str, start: int) -> list[Record]:
    rows = execute(
        "SELECT position, records FROM turnstate_entries WHERE run_id = ? AND position >= ? "
        "ORDER BY position",
        *(run_id, start),
    )
    if not rows and not (start and summary(execute, run_id)):
        raise base.unknown_run(run_id)
    records: list[Record] = []
    for position, text in rows:
        if position != start + len(records):
            raise StoreError(f"The journal of run {run_id!r} has a gap. Restore it from a backup.")
        records += codec.decode(text, run_id)
    return records


def _summary(row: Any) -> RunSummary:
    *fields, has_owner = row
    return RunSummary(*fields, has_owner=bool(has_owner))  # type: ignore[misc]


def summary(execute: Execute, run_id: str) -> RunSummary:
    if rows := execute(f"{_SUMMARIES} WHERE id = ?", run_id):
        return _summary(rows[0])
    raise base.unknown_run(run_id)


def find(execute: Execute, query: Query) -> list[RunSummary]:
    sql, values = f"{_SUMMARIES} WHERE TRUE", list[object](query.states)
    if query.states:
        sql += f" AND state IN ({', '.join('?' * len(query.states))})"
    if query.updated_before is not None:
        sql += " AND updated_at < ?"
        values.append(query.updated_before)
    sql += " ORDER BY started_at DESC"
    if query.limit is not None:
        sql += f" LIMIT {query.limit:d}"
    return list(map(_summary, execute(sql, *values)))


def delete(execute: Execute, run_id: str, force: bool) -> None:
    # The update locks the row, so that nobody claims the run between the check and the deletion.
    execute("UPDATE turnstate_runs SET length = length WHERE id = ?", run_id)
    base.check_deletable(summary(execute, run_id), force)
    execute("DELETE FROM turnstate_entries WHERE run_id = ?", run_id)
    execute("DELETE FROM turnstate_runs WHERE id = ?", run_id)
