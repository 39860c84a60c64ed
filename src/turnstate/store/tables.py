"""The statements that SQLite and PostgreSQL share. Each function is one transaction's work.

All of them are safe to repeat, since a commit can succeed while its acknowledgement is lost.
"""

from collections.abc import Sequence
from typing import Any

from turnstate.errors import StoreError
from turnstate.journal import encoding
from turnstate.journal.records import KeySettled, Record, Started
from turnstate.store import base, key_table
from turnstate.store.base import KeyHolder, Lease, Query, RunSummary
from turnstate.store.database import Execute

_SUMMARIES = (
    "SELECT id, state, kind, model, prompt, started_at, updated_at, owned_until > {now}, "
    "agent, parent, at_work_until > {now} FROM turnstate_runs"
)
_ADD_ENTRY = "INSERT INTO turnstate_journal VALUES (?, ?, ?)"
_MARK_AT_WORK = (
    "UPDATE turnstate_runs SET at_work_epoch = ?, at_work_until = {now} + ? WHERE id = ?"
)


def create(execute: Execute, lease: Lease, start: Started) -> bool:
    conversation = start.conversation or start.nonce
    if not execute(
        "INSERT INTO turnstate_runs (id, model, prompt, started_at, updated_at, agent, parent, "
        "conversation, epoch, owned_until) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, {now} + ?) "
        "ON CONFLICT DO NOTHING RETURNING 1",
        *(start.run_id, f"{start.protocol}:{start.model}", base.prompt_start(start)),
        *(start.at, start.at, start.duty and start.duty.agent, start.parent),
        *(conversation, lease.epoch, lease.seconds),
    ):
        return _holds(execute, lease)
    if start.parent_call and not key_table.note_inner_run(
        execute, conversation, start.run_id, start.parent_call
    ):
        raise base.unknown_run(start.run_id)
    execute(_ADD_ENTRY, start.run_id, 0, encoding.encode([start]))
    return True


def conversation_of(execute: Execute, run_id: str | None) -> str | None:
    rows = execute("SELECT conversation FROM turnstate_runs WHERE id = ?", run_id)
    return rows[0][0] if rows else None


def _holds(execute: Execute, lease: Lease) -> bool:
    sql = "SELECT 1 FROM turnstate_runs WHERE id = ? AND epoch = ?"
    return bool(execute(sql, lease.run_id, lease.epoch))


def claim(execute: Execute, lease: Lease) -> list[Record]:
    lease.follows_silence |= bool(
        execute(
            "SELECT 1 FROM turnstate_runs WHERE id = ? AND (epoch != ? OR at_work_epoch != ?)",
            *(lease.run_id, lease.epoch, lease.epoch),
        )
    )
    rows = execute(
        "UPDATE turnstate_runs SET epoch = ?, owned_until = {now} + ? "
        "WHERE id = ? AND (owned_until <= {now} OR epoch = ?) "
        "RETURNING is_stop_wanted, at_work_until > {now}",
        *(lease.epoch, lease.seconds, lease.run_id, lease.epoch),
    )
    if not rows:
        raise base.busy(summary(execute, lease.run_id).run_id)
    lease.is_stop_asked, lease.finds_tool_at_work = map(bool, rows[0])
    return read(execute, lease.run_id, 0)


def append(execute: Execute, lease: Lease, sequence: int, records: Sequence[Record]) -> bool:
    """Returns whether someone has asked for a stop."""
    text, step = encoding.encode(records), base.latest_step(records)
    if rows := execute(
        "UPDATE turnstate_runs SET length = ?, updated_at = {now}, "
        "state = coalesce(?, state), kind = coalesce(?, kind) "
        "WHERE id = ? AND epoch = ? AND length = ? RETURNING is_stop_wanted, conversation",
        *(sequence + len(records), step and step.dest, step and step.kind),
        *(lease.run_id, lease.epoch, sequence),
    ):
        execute(_ADD_ENTRY, lease.run_id, sequence, text)
        if duty := base.latest_duty(records):
            execute("UPDATE turnstate_runs SET agent = ? WHERE id = ?", duty.agent, lease.run_id)
        for record in records:
            if isinstance(record, KeySettled):
                key_table.settle(execute, rows[0][1], record)
    elif not (
        rows := execute(
            "SELECT is_stop_wanted FROM turnstate_runs JOIN turnstate_journal ON run_id = id "
            "WHERE id = ? AND epoch = ? AND position = ? AND records = ?",
            *(lease.run_id, lease.epoch, sequence, text),
        )
    ):
        raise base.busy(lease.run_id)
    return bool(rows[0][0])


def claim_key(
    execute: Execute, lease: Lease, call_id: str, tool: str, key: str
) -> KeyHolder | None:
    # The update locks the row, so that no other owner can give the key back meanwhile.
    rows = execute(
        "UPDATE turnstate_runs SET length = length "
        "WHERE id = ? AND epoch = ? RETURNING conversation",
        *(lease.run_id, lease.epoch),
    )
    if not rows:
        raise base.busy(lease.run_id)
    return key_table.claim(execute, rows[0][0], lease.run_id, call_id, tool, key)


def renew(execute: Execute, owned: Sequence[Lease], at_work: Sequence[Lease]) -> list[Lease]:
    """Returns the leases whose runs someone wants stopped."""
    # In one order everywhere, so that two processes cannot deadlock.
    stopping, is_owned = [], set(owned)
    for lease in sorted([*owned, *at_work], key=lambda lease: lease.run_id):
        until, epoch = ("owned", "epoch") if lease in is_owned else ("at_work", "at_work_epoch")
        rows = execute(
            f"UPDATE turnstate_runs SET {until}_until = {{now}} + ? WHERE id = ? AND {epoch} = ? "
            "RETURNING is_stop_wanted",
            *(lease.seconds, lease.run_id, lease.epoch),
        )
        if lease in is_owned and rows and rows[0][0]:
            stopping.append(lease)
        elif lease in is_owned and not (rows or lease.is_given_up):
            # The run has been taken over, while this process may be inside one of its tools.
            execute(
                f"{_MARK_AT_WORK} AND (at_work_epoch = ? OR at_work_until <= {{now}})",
                *(lease.epoch, lease.seconds, lease.run_id, lease.epoch),
            )
    return stopping


def release(execute: Execute, lease: Lease, is_tool_at_work: bool) -> None:
    was_owner = execute(
        "UPDATE turnstate_runs SET epoch = NULL, owned_until = 0 WHERE id = ? AND epoch = ? "
        "RETURNING 1",
        *(lease.run_id, lease.epoch),
    )
    if is_tool_at_work:
        execute(_MARK_AT_WORK, lease.epoch, lease.seconds, lease.run_id)
    elif not was_owner:
        end_work(execute, lease)


def end_work(execute: Execute, lease: Lease) -> None:
    execute(
        "UPDATE turnstate_runs SET at_work_epoch = NULL, at_work_until = 0 "
        "WHERE id = ? AND at_work_epoch = ?",
        *(lease.run_id, lease.epoch),
    )


def _change_family(execute: Execute, run_id: str, change: str) -> list[str]:
    """Update a run and all its inner runs, which locks them, and return their ids."""
    sql = f"UPDATE turnstate_runs SET {change} WHERE"
    family = [row[0] for row in execute(f"{sql} id = ? RETURNING id", run_id)]
    for member in family:
        family += (row[0] for row in execute(f"{sql} parent = ? RETURNING id", member))
    return family


def ask_to_stop(execute: Execute, run_id: str) -> list[str]:
    if not (family := _change_family(execute, run_id, "is_stop_wanted = TRUE")):
        raise base.unknown_run(run_id)
    return family


def read(execute: Execute, run_id: str, start: int) -> list[Record]:
    rows = execute(
        "SELECT position, records FROM turnstate_journal WHERE run_id = ? AND position >= ? "
        "ORDER BY position",
        *(run_id, start),
    )
    if not rows and not (start and summary(execute, run_id)):
        raise base.unknown_run(run_id)
    records: list[Record] = []
    for position, text in rows:
        if position != start + len(records):
            raise StoreError(f"The journal of run {run_id!r} has a gap. Restore it from a backup.")
        records += encoding.decode(text, run_id)
    return records


def _summary(row: Any) -> RunSummary:
    *fields, has_owner, agent, parent, is_at_work = row
    return RunSummary(*fields, bool(has_owner), agent, parent, bool(is_at_work))  # type: ignore[call-arg]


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
    if query.agent is not None:
        sql += " AND agent = ?"
        values.append(query.agent)
    sql += " ORDER BY started_at DESC"
    if query.limit is not None:
        sql += f" LIMIT {query.limit:d}"
    return list(map(_summary, execute(sql, *values)))


def delete(execute: Execute, run_id: str, force: bool, deleted: set[str]) -> bool:
    """`deleted` carries over from a try whose commit may have landed."""
    # Locked, so that nobody claims a run between the check and the deletion.
    if not (family := _change_family(execute, run_id, "length = length")):
        if deleted:
            return True
        raise base.unknown_run(run_id)
    runs = [summary(execute, member) for member in family]
    if execute("SELECT 1 FROM turnstate_runs WHERE id = ?", runs[0].parent):
        return False
    base.check_deletable(runs, force)
    conversation = conversation_of(execute, run_id)
    for member in family:
        execute("DELETE FROM turnstate_journal WHERE run_id = ?", member)
        execute("DELETE FROM turnstate_runs WHERE id = ?", member)
    key_table.forget_if_unused(execute, conversation)
    deleted.update(family)
    return True
