"""Own a run, and add to its journal."""

import hashlib
from collections.abc import Sequence
from typing import cast

from turnstate.errors import HandedOver, UnknownRun
from turnstate.journal import encoding
from turnstate.journal.records import Heard, OpenedOnServer, Record, Started
from turnstate.store import base
from turnstate.store.base import Lease, Posting
from turnstate.store.database import Execute
from turnstate.store.refusals import busy, unknown_run
from turnstate.store.run_cache import RunCache
from turnstate.store.statements import deletion, inboxes, journals, ledgers, lineage, lines, listing
from turnstate.store.summaries import prompt_start

_ADD_ENTRY = "INSERT INTO turnstate_records VALUES (?, ?, ?)"
_MARK_AT_WORK = (
    "UPDATE turnstate_runs SET at_work_epoch = ?, at_work_until = {now} + ? WHERE id = ?"
)


def create(execute: Execute, lease: Lease, start: Started) -> Started | None:
    if start.conversation is not None:
        lines.lock(execute, start.conversation)
    if _holds(execute, lease):
        return cast(Started, journals.read(execute, start.run_id)[0])
    if inboxes.receiver_of(execute, start.run_id) or lines.conversation_of(execute, start.run_id):
        return None
    if lease.outer and not _locked_conversation(execute, lease.outer):
        raise unknown_run(start.run_id)
    start, place = lines.place_for(execute, start, lease.seconds)
    if not execute(
        "INSERT INTO turnstate_runs (id, model, prompt, started_at, updated_at, agent, parent, "
        "conversation, place, follows, labels, epoch, owned_until) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {now} + ?) ON CONFLICT DO NOTHING RETURNING 1",
        *(start.run_id, f"{start.protocol}:{start.model}", prompt_start(start)),
        *(start.at, start.at, start.duty and start.duty.agent, start.parent),
        *(start.conversation_id, place.number, place.follows, listing.as_text(start.labels)),
        *(lease.epoch, lease.seconds),
    ):
        return None
    if start.parent_call and not note_inner_run(
        execute, start.conversation_id, start.run_id, start.parent_call
    ):
        raise unknown_run(start.run_id)
    execute(_ADD_ENTRY, start.run_id, 0, encoding.encode([start]))
    listing.note_labels(execute, start)
    if start.inherited and start.inherited.ledger:
        ledgers.add_missing(execute, start.conversation_id, start.inherited.ledger)
    if start.if_busy == "steer" and place.front:
        inboxes.post(execute, place.front, start.run_id, None)
    return start


def note_inner_run(execute: Execute, conversation: str, run_id: str, outer_call: str) -> bool:
    """Return False if this call has begun its inner run before."""
    digest = hashlib.sha256(f" {run_id} {outer_call}".encode()).hexdigest()
    sql = "INSERT INTO turnstate_inner_runs VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING 1"
    return bool(execute(sql, conversation, digest))


def _holds(execute: Execute, lease: Lease) -> bool:
    sql = "SELECT 1 FROM turnstate_runs WHERE id = ? AND epoch = ?"
    return bool(execute(sql, lease.run_id, lease.epoch))


def claim(execute: Execute, lease: Lease, cache: RunCache) -> list[Record]:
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
        raise busy(listing.summary(execute, lease.run_id).run_id)
    lease.is_stop_asked, lease.finds_tool_at_work = map(bool, rows[0])
    return lineage.read(execute, cache, lease.run_id, 0)


def append(
    execute: Execute,
    lease: Lease,
    sequence: int,
    records: Sequence[Record],
    posting: Posting | None,
) -> tuple[bool, int]:
    """Returns whether someone has asked for a stop, and how many characters were added."""
    text, step = encoding.encode(records), base.latest_step(records)
    if heard := [record.id for record in records if isinstance(record, Heard)]:
        lines.lock_for(execute, lease.run_id)
    elif posting and posting.ledger.length > posting.seen:
        lines.lock(execute, posting.conversation)
    if rows := execute(
        "UPDATE turnstate_runs SET length = ?, updated_at = {now}, "
        "state = coalesce(?, state), kind = coalesce(?, kind) "
        "WHERE id = ? AND epoch = ? AND length = ? RETURNING is_stop_wanted, conversation",
        *(sequence + len(records), step and step.dest, step and step.kind),
        *(lease.run_id, lease.epoch, sequence),
    ):
        base.require_messages_seen(lease, records, lambda: inboxes.read(execute, lease.run_id))
        if posting:
            ledgers.post(execute, posting)
        execute(_ADD_ENTRY, lease.run_id, sequence, text)
        if duty := base.latest_duty(records):
            execute("UPDATE turnstate_runs SET agent = ? WHERE id = ?", duty.agent, lease.run_id)
        for record in records:
            if isinstance(record, OpenedOnServer):
                deletion.note_on_server(execute, rows[0][1], record)
        for message in heard:
            deletion.remove_heard(execute, rows[0][1], message, lease.run_id)
    elif not (
        rows := execute(
            "SELECT is_stop_wanted FROM turnstate_runs JOIN turnstate_records ON run_id = id "
            "WHERE id = ? AND epoch = ? AND position = ? AND records = ?",
            *(lease.run_id, lease.epoch, sequence, text),
        )
    ):
        raise busy(lease.run_id)
    return bool(rows[0][0]), len(text)


def _locked_conversation(execute: Execute, lease: Lease) -> str | None:
    """Lock the run's row, and return its conversation. None unless the lease holds."""
    rows = execute(
        "UPDATE turnstate_runs SET length = length "
        "WHERE id = ? AND epoch = ? RETURNING conversation",
        *(lease.run_id, lease.epoch),
    )
    return rows[0][0] if rows else None


def withdraw(execute: Execute, lease: Lease) -> None:
    try:
        conversation = lines.lock_for(execute, lease.run_id)
        lines.change_family(execute, lease.run_id, "length = length")
        run = listing.summary(execute, lease.run_id)
    except HandedOver:
        raise
    except UnknownRun:
        return
    if not _holds(execute, lease):
        raise busy(lease.run_id)
    if run.kind != "final":
        deletion.remove(execute, conversation, [lease.run_id])


def renew(execute: Execute, owned: Sequence[Lease], at_work: Sequence[Lease]) -> dict[Lease, bool]:
    """Returns the owned leases that still hold, each with whether someone wants its run stopped."""
    # In one order everywhere, so that two processes cannot deadlock.
    holding, is_owned = {}, set(owned)
    for lease in sorted([*owned, *at_work], key=lambda lease: lease.run_id):
        until, epoch = ("owned", "epoch") if lease in is_owned else ("at_work", "at_work_epoch")
        rows = execute(
            f"UPDATE turnstate_runs SET {until}_until = {{now}} + ? WHERE id = ? AND {epoch} = ? "
            "RETURNING is_stop_wanted",
            *(lease.seconds, lease.run_id, lease.epoch),
        )
        if lease in is_owned and rows:
            holding[lease] = bool(rows[0][0])
        elif lease in is_owned and not lease.is_given_up:
            # The run has been taken over, while this process may be inside one of its tools.
            execute(
                f"{_MARK_AT_WORK} AND (at_work_epoch = ? OR at_work_until <= {{now}})",
                *(lease.epoch, lease.seconds, lease.run_id, lease.epoch),
            )
    return holding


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


def ask_to_stop(execute: Execute, run_id: str) -> list[str]:
    if not (family := lines.change_family(execute, run_id, "is_stop_wanted = TRUE")):
        raise unknown_run(run_id)
    return family
