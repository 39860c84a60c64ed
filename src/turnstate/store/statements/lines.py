"""The order of a conversation's runs.

`place` numbers the runs of its line. `follows` names the run whose history a run goes on from.
"""

import hashlib

from turnstate.journal.records import Started
from turnstate.store.database import Execute
from turnstate.store.refusals import unknown_run

LAST_IN_LINE = (
    "FROM turnstate_runs WHERE conversation = ? AND place > 0 ORDER BY place DESC LIMIT 1"
)


def lock(execute: Execute, conversation: str) -> None:
    """Lock a conversation's line. Take it before any row's lock, so that no two can deadlock."""
    digest = hashlib.sha256(conversation.encode()).digest()
    execute("SELECT {lock}(?)", int.from_bytes(digest[:8], signed=True))


def conversation_of(execute: Execute, run_id: str | None) -> str | None:
    rows = execute("SELECT conversation FROM turnstate_runs WHERE id = ?", run_id)
    return rows[0][0] if rows else None


def lock_for(execute: Execute, run_id: str) -> str:
    if (conversation := conversation_of(execute, run_id)) is None:
        raise unknown_run(run_id)
    lock(execute, conversation)
    return conversation


def latest_in(execute: Execute, conversation: str) -> tuple[str | None, int]:
    """Return the id and the place of the line's last run."""
    rows = execute(f"SELECT id, place {LAST_IN_LINE}", conversation)
    return rows[0] if rows else (None, 0)


def stored_earlier(execute: Execute, start: Started) -> str | None:
    """Return the id of the run that the new one goes on from, which must be in the store."""
    if not (earlier := start.inherited and start.inherited.earlier):
        return None
    sql = "SELECT 1 FROM turnstate_runs WHERE id = ? AND started_at = ? AND kind = 'final'"
    if not execute(sql, earlier.id, earlier.start.at):
        raise unknown_run(earlier.id)
    return str(earlier.id)


def ask_to_stop(execute: Execute, run_id: str) -> list[str]:
    if not (family := change_family(execute, run_id, "is_stop_wanted = TRUE")):
        raise unknown_run(run_id)
    return family


def change_family(execute: Execute, run_id: str, change: str) -> list[str]:
    """Update a run and all its inner runs, which locks them, and return their ids."""
    sql = f"UPDATE turnstate_runs SET {change} WHERE"
    family = [row[0] for row in execute(f"{sql} id = ? RETURNING id", run_id)]
    for member in family:
        family += (row[0] for row in execute(f"{sql} parent = ? RETURNING id", member))
    return family
