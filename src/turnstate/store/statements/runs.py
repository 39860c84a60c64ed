"""Create a run, own it, and add to its journal."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

from turnstate.journal import encoding
from turnstate.journal.records import (
    MessageReceived,
    OpenedOnServer,
    Record,
    Released,
    Started,
    Transition,
)
from turnstate.run.folding import with_earlier
from turnstate.run.line import TAKEN_IN, WITHDRAWN, LineMessage, Verdict
from turnstate.store import base
from turnstate.store.base import Lease, NewMessages, Posting
from turnstate.store.database import Execute, in_batches
from turnstate.store.line import Activities, Line, verdict_for_missing
from turnstate.store.refusals import busy, unknown_run
from turnstate.store.run_cache import RunCache
from turnstate.store.statements import deletion, inboxes, journals, ledgers, lineage, lines, listing
from turnstate.store.summaries import prompt_start

_ADD_ENTRY = "INSERT INTO turnstate_records VALUES (?, ?, ?)"
_MARK_AT_WORK = (
    "UPDATE turnstate_runs SET at_work_epoch = ?, at_work_until = {now} + ? WHERE id = ?"
)
_MARK_UNTOLD = (
    "untold_from = coalesce(untold_from, CASE WHEN parent IS NULL "
    "AND agent IN (SELECT agent FROM turnstate_listeners) THEN length END)"
)


@dataclass
class _SqlLine(Line):
    execute: Execute
    conversation: str
    known: Activities | None = None
    """The activities, if they have just been read."""

    def activities(self) -> Activities:
        if self.known is None:
            return listing.activities(self.execute, self.conversation)
        return self.known

    def journal(self, run_id: str) -> list[Record]:
        return journals.read(self.execute, run_id)

    def stop(self, run_id: str) -> None:
        lines.ask_to_stop(self.execute, run_id)

    def post(self, message_id: str, receiver: str) -> None:
        sql = "UPDATE turnstate_runs SET receiver = ? WHERE id = ? AND coalesce(receiver, '') != ?"
        self.execute(sql, receiver, message_id, receiver)

    def blank(self, start: Started, blank: Started) -> None:
        sql = "UPDATE turnstate_records SET records = ? WHERE run_id = ? AND position = 0"
        self.execute(sql, encoding.encode([blank]), start.run_id)
        sql = "UPDATE turnstate_runs SET prompt = '', labels = NULL WHERE id = ?"
        self.execute(sql, start.run_id)
        listing.take_labels_back(self.execute, start)

    def set_aside(self, message_id: str, ending: Transition) -> None:
        rows = self.execute(
            "UPDATE turnstate_runs SET state = ?, kind = 'final', length = length + 1, "
            "updated_at = {now}, epoch = NULL, owned_until = 0, place = NULL, due_at = NULL "
            "WHERE id = ? AND kind != 'final' RETURNING length",
            ending.dest,
            message_id,
        )
        if not rows:
            raise NewMessages  # It has been cancelled since its receiver read the inbox.
        self.execute(_ADD_ENTRY, message_id, rows[0][0] - 1, encoding.encode([ending]))
        sql = "UPDATE turnstate_runs SET receiver = NULL WHERE receiver = ?"
        self.execute(sql, message_id)
        deletion.leave_histories(self.execute, self.conversation, message_id)


def create(execute: Execute, lease: Lease, start: Started) -> Started | None:
    lease.conversation = start.conversation_id
    if start.conversation is not None:
        lines.lock(execute, start.conversation)
    sql = "SELECT epoch, state FROM turnstate_runs WHERE id = ?"
    for epoch, state in execute(sql, start.run_id, likely=0):
        if epoch == lease.epoch:
            # An earlier try has landed, and only its acknowledgement was lost.
            earlier = start.inherited.earlier if start.inherited else None
            return cast(Started, with_earlier(journals.read(execute, start.run_id), earlier)[0])
        if state != WITHDRAWN:
            return None
        deletion.remove_set_aside(execute, "id = ?", start.run_id)
    if lease.outer and not _lock_if_held(execute, lease.outer):
        raise unknown_run(start.run_id)
    line, place, follows = _SqlLine(execute, start.conversation_id), cast(int | None, 1), None
    if start.conversation is not None:
        latest, last_place, line.known = listing.line_of(execute, start.conversation)
        latest_id = latest.run_id if latest else None
        follows = latest_id if start.if_busy else lines.stored_earlier(execute, start)
        place = last_place + 1 if latest_id in (None, follows) else None
        start, lease.arrival = line.arrive(start, latest, lease.seconds)
    if not execute(
        "INSERT INTO turnstate_runs (id, model, prompt, started_at, updated_at, agent, parent, "
        "conversation, place, follows, labels, epoch, owned_until, due_at) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {now} + ?, 0) "
        "ON CONFLICT DO NOTHING RETURNING 1",
        start.run_id,
        f"{start.protocol}:{start.model}",
        prompt_start(start),
        start.at,
        start.at,
        start.duty and start.duty.agent,
        start.parent,
        start.conversation_id,
        place,
        follows,
        listing.as_text(start.labels),
        lease.epoch,
        lease.seconds,
        likely=1,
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
    if lease.arrival:
        line.carry_out(start.run_id, lease.arrival)
    return start


def look(execute: Execute, lease: Lease, message: LineMessage, trigger: str) -> Verdict:
    lines.lock(execute, lease.conversation)
    sql = (
        "SELECT epoch, state, receiver FROM turnstate_runs WHERE id = ? AND started_at = ? "
        "{for_update}"
    )
    for epoch, state, receiver in execute(sql, lease.run_id, message.start.at):
        if state == TAKEN_IN:
            return Verdict(TAKEN_IN, receiver=receiver)
        if state == WITHDRAWN:
            break
        if epoch != lease.epoch:
            raise busy(lease.run_id)
        verdict = _SqlLine(execute, lease.conversation).look(message, trigger, lease.seconds)
        lease.withdrawal = verdict if verdict.state == WITHDRAWN else None
        return verdict
    # If a commit lands unacknowledged, the work is done again.
    if lease.withdrawal:
        return lease.withdrawal
    return verdict_for_missing(lease.run_id, trigger)


def note_inner_run(execute: Execute, conversation: str, run_id: str, outer_call: str) -> bool:
    """Return False if this call has begun its inner run before."""
    digest = hashlib.sha256(f" {run_id} {outer_call}".encode()).hexdigest()
    sql = "INSERT INTO turnstate_inner_runs VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING 1"
    return bool(execute(sql, conversation, digest, likely=1))


def claim(execute: Execute, lease: Lease, cache: RunCache) -> list[Record]:
    lease.follows_silence |= bool(
        execute(
            "SELECT 1 FROM turnstate_runs WHERE id = ? AND (epoch != ? OR at_work_epoch != ?)",
            lease.run_id,
            lease.epoch,
            lease.epoch,
        )
    )
    rows = execute(
        "UPDATE turnstate_runs SET epoch = ?, owned_until = {now} + ?, "
        "due_at = CASE WHEN state != 'unknown_effect' THEN due_at END "
        "WHERE id = ? AND (owned_until <= {now} OR epoch = ?) "
        "RETURNING is_stop_wanted, at_work_until > {now}, conversation",
        lease.epoch,
        lease.seconds,
        lease.run_id,
        lease.epoch,
    )
    if not rows:
        raise busy(listing.summary(execute, lease.run_id).run_id)
    lease.is_stop_asked, lease.finds_tool_at_work = map(bool, rows[0][:2])
    lease.conversation = rows[0][2]
    return lineage.read(execute, cache, lease.run_id)


class Appended(NamedTuple):
    rows: Sequence[Any]
    characters: int

    @property
    def is_stop_wanted(self) -> bool:
        """Ask after the commit, whose round trip brings the answer."""
        return bool(self.rows[0][0])


def append(
    execute: Execute,
    lease: Lease,
    sequence: int,
    records: Sequence[Record],
    posting: Posting | None,
) -> Appended:
    text, (changes, values) = encoding.encode(records), _row_changes(records)
    if heard := [record for record in records if isinstance(record, MessageReceived)]:
        lines.lock(execute, lease.conversation)
    elif posting and posting.ledger.length > posting.seen:
        lines.lock(execute, posting.conversation)
    if rows := execute(
        f"UPDATE turnstate_runs SET length = ?, {changes} "
        "WHERE id = ? AND epoch = ? AND length = ? RETURNING is_stop_wanted, conversation, agent",
        sequence + len(records),
        *values,
        lease.run_id,
        lease.epoch,
        sequence,
        likely=1,
    ):
        inbox = partial(inboxes.read, execute, lease.run_id, None if lease.messages_seen else 0)
        base.require_messages_seen(lease, records, inbox)
        if posting:
            ledgers.post(execute, posting)
        execute(_ADD_ENTRY, lease.run_id, sequence, text)
        if duty := base.latest_duty(records):
            execute("UPDATE turnstate_runs SET agent = ? WHERE id = ?", duty.agent, lease.run_id)
        for record in records:
            if isinstance(record, OpenedOnServer):
                deletion.note_on_server(execute, rows[0][1], record, rows[0][2])
        for message in heard:
            if message.sent_as:
                _SqlLine(execute, lease.conversation).take_in(message.id, lease.run_id)
            else:
                inboxes.note_heard(execute, lease.run_id, message)
    elif not (
        rows := execute(
            "SELECT is_stop_wanted FROM turnstate_runs JOIN turnstate_records ON run_id = id "
            "WHERE id = ? AND epoch = ? AND position = ? AND records = ?",
            lease.run_id,
            lease.epoch,
            sequence,
            text,
        )
    ):
        raise busy(lease.run_id)
    return Appended(rows, len(text))


def _row_changes(records: Sequence[Record]) -> tuple[str, list[object]]:
    """Return the assignments that keep a run's row in step with these records, and their values."""
    changes, values = ["updated_at = {now}"], list[object]()
    has_got_somewhere = isinstance(records[-1], Released)
    if step := base.latest_step(records):
        changes.append("state = ?, kind = ?, needs = ?, due_at = ?")
        due_at = 0 if step.kind == "working" else step.deadline
        values += [step.dest, step.kind, listing.as_lines(step.needs), due_at]
        has_got_somewhere |= due_at is None or due_at > step.at
        if step.kind != "working":
            changes.append(_MARK_UNTOLD)
    if has_got_somewhere:
        changes.append("tries = 0, obstacle = NULL")
    return ", ".join(changes), values


def _lock_if_held(execute: Execute, lease: Lease) -> bool:
    """Lock the run's row, and return whether the lease holds."""
    sql = "UPDATE turnstate_runs SET length = length WHERE id = ? AND epoch = ? RETURNING 1"
    return bool(execute(sql, lease.run_id, lease.epoch, likely=1))


def renew(execute: Execute, owned: Sequence[Lease], at_work: Sequence[Lease]) -> dict[Lease, bool]:
    """Return the owned leases that still hold, each with whether someone wants its run stopped."""
    is_stop_wanted: dict[int, bool] = {}
    for seconds in sorted({lease.seconds for lease in owned}):
        alike = sorted((x for x in owned if x.seconds == seconds), key=lambda x: x.run_id)
        epochs = ", ".join(f"{lease.epoch:d}" for lease in alike)
        # Locked in one order everywhere, so that two processes cannot deadlock.
        sql = (
            "UPDATE turnstate_runs SET owned_until = {now} + ? WHERE id IN (SELECT id FROM "
            f"turnstate_runs WHERE id IN ({{list}}) AND epoch IN ({epochs}) ORDER BY id "
            "{for_update}) RETURNING epoch, is_stop_wanted"
        )
        is_stop_wanted.update(in_batches(execute, sql, [x.run_id for x in alike], seconds))
    for lease in owned:
        if lease.epoch not in is_stop_wanted and not lease.is_given_up:
            # The run has been taken over, while this process may be inside one of its tools.
            sql = f"{_MARK_AT_WORK} AND (at_work_epoch = ? OR at_work_until <= {{now}})"
            execute(sql, lease.epoch, lease.seconds, lease.run_id, lease.epoch)
    for lease in at_work:
        sql = f"{_MARK_AT_WORK} AND at_work_epoch = ?"
        execute(sql, lease.epoch, lease.seconds, lease.run_id, lease.epoch)
    return {x: bool(is_stop_wanted[x.epoch]) for x in owned if x.epoch in is_stop_wanted}


def release(execute: Execute, lease: Lease, is_tool_at_work: bool) -> None:
    sql = "UPDATE turnstate_runs SET epoch = NULL, owned_until = 0 WHERE id = ? AND epoch = ?"
    execute(sql, lease.run_id, lease.epoch)
    if is_tool_at_work:
        execute(_MARK_AT_WORK, lease.epoch, lease.seconds, lease.run_id)
    else:
        end_work(execute, lease, likely=0)  # Only a lease that was lost has left a mark.


def end_work(execute: Execute, lease: Lease, likely: int | None = None) -> None:
    if execute(
        "UPDATE turnstate_runs SET at_work_epoch = NULL, at_work_until = 0 "
        "WHERE id = ? AND at_work_epoch = ? RETURNING 1",
        lease.run_id,
        lease.epoch,
        likely=likely,
    ):
        # The tool's end may have cleared up a doubt, or lets a reconciler be believed.
        execute(
            "UPDATE turnstate_runs SET due_at = {now} "
            "WHERE conversation = ? AND state = 'unknown_effect' AND parent IS NULL",
            lease.conversation,
        )
