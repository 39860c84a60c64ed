"""The order of a conversation's runs.

`place` numbers the runs of its line. `follows` names the run whose history a run goes on from.
"""

import hashlib
from dataclasses import dataclass

from turnstate.journal.records import Started
from turnstate.store.base import later_than
from turnstate.store.database import Execute
from turnstate.store.refusals import check_beginnable, check_joinable, unknown_run
from turnstate.store.statements import inboxes, listing
from turnstate.store.summaries import RunSummary


@dataclass(frozen=True)
class Place:
    number: int | None
    """None for a branch or an inner run."""
    follows: str | None = None
    front: str | None = None
    """The first run of the line that has not ended."""


def lock(execute: Execute, conversation: str) -> None:
    """Whoever changes a line takes this before any row's lock, so that no two can deadlock."""
    digest = hashlib.sha256(conversation.encode()).digest()
    execute("SELECT {lock}(?)", int.from_bytes(digest[:8], signed=True))


def conversation_of(execute: Execute, run_id: str | None) -> str | None:
    rows = execute("SELECT conversation FROM turnstate_runs WHERE id = ?", run_id)
    return rows[0][0] if rows else None


def lock_for(execute: Execute, run_id: str) -> str:
    if (conversation := conversation_of(execute, run_id)) is None:
        raise listing.missing(execute, run_id)
    lock(execute, conversation)
    return conversation


def latest_in(execute: Execute, conversation: str) -> tuple[str | None, int]:
    """The id and the place of the line's last run."""
    rows = execute(
        "SELECT id, place FROM turnstate_runs WHERE conversation = ? AND place > 0 "
        "ORDER BY place DESC LIMIT 1",
        conversation,
    )
    return rows[0] if rows else (None, 0)


def place_for(execute: Execute, start: Started, lease_seconds: float) -> tuple[Started, Place]:
    if start.conversation is None:
        return start, Place(1)
    follows = _stored_earlier(execute, start)
    latest_id, number = latest_in(execute, start.conversation)
    if latest_id is None:
        check_beginnable(start)
        return start, Place(1, follows)
    latest = listing.summary(execute, latest_id)
    if start.if_busy:
        unended = _unended(execute, start.conversation, number + 1)
        check_joinable(start, lease_seconds, unended)
        place = Place(number + 1, latest_id, unended[0].run_id if unended else None)
    else:
        place = Place(number + 1 if follows == latest_id else None, follows)
    return later_than(start, latest), place


def _stored_earlier(execute: Execute, start: Started) -> str | None:
    if not (earlier := start.inherited and start.inherited.earlier):
        return None
    sql = "SELECT 1 FROM turnstate_runs WHERE id = ? AND started_at = ? AND kind = 'final'"
    if not execute(sql, earlier.id, earlier.start.at):
        raise unknown_run(earlier.id)
    return str(earlier.id)


def _unended(execute: Execute, conversation: str, before: int | None) -> list[RunSummary]:
    condition = "conversation = ? AND place < ? AND kind != 'final' ORDER BY place"
    return listing.runs_where(execute, condition, conversation, before)


def ahead_of(execute: Execute, run_id: str) -> list[RunSummary]:
    for row in execute("SELECT conversation, place FROM turnstate_runs WHERE id = ?", run_id):
        unended = _unended(execute, *row)
        # Between the two statements, the run at the front may have heard this one, and ended.
        if conversation_of(execute, run_id):
            return unended
    raise listing.missing(execute, run_id)


def readdress(execute: Execute, message_id: str, run_id: str) -> None:
    lock_for(execute, message_id)
    if conversation_of(execute, message_id):
        inboxes.post(execute, run_id, message_id, None)


def change_family(execute: Execute, run_id: str, change: str) -> list[str]:
    """Update a run and all its inner runs, which locks them, and return their ids."""
    sql = f"UPDATE turnstate_runs SET {change} WHERE"
    family = [row[0] for row in execute(f"{sql} id = ? RETURNING id", run_id)]
    for member in family:
        family += (row[0] for row in execute(f"{sql} parent = ? RETURNING id", member))
    return family
