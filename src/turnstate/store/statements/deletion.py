"""Delete runs and conversations."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from turnstate.errors import RunBusy, UnknownRun
from turnstate.journal.records import MessageReceived, OpenedOnServer
from turnstate.run.line import TAKEN_IN
from turnstate.store.database import Execute
from turnstate.store.refusals import (
    check_deletable,
    check_idle,
    require_own_run,
    unknown_conversation,
)
from turnstate.store.statements import inboxes, ledgers, lines, listing
from turnstate.store.summaries import RunSummary

_BY_CONVERSATION = (
    "turnstate_ledger",
    "turnstate_inner_runs",
    "turnstate_labels",
    "turnstate_runs",
)
_ERASE_JOURNAL = "DELETE FROM turnstate_records WHERE run_id = ?"


def note_on_server(
    execute: Execute, conversation: str, opened: OpenedOnServer, agent: str | None = None
) -> None:
    """Note a server's object beside the journal, whose run may be deleted first."""
    sql = "INSERT INTO turnstate_on_server VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    execute(sql, conversation, opened.id, opened.server, opened.kind, opened.account, agent)


def on_servers(execute: Execute, conversation: str) -> list[OpenedOnServer]:
    sql = "SELECT id, server, kind, account FROM turnstate_on_server WHERE conversation = ?"
    return [OpenedOnServer(*row) for row in execute(sql, conversation)]


@dataclass
class EarlierTry:
    """What carries over from a try whose commit may have landed.

    If it did, the name may be in use again, and what has that name now is not to be touched.
    """

    deleted: set[float] | None = None
    """When each of the runs that it deleted was started."""
    first_change: str | None = None
    """What the ledger began with, if it erased one."""


def delete_run(execute: Execute, run_id: str, force: bool, earlier: EarlierTry) -> bool:
    """Delete a run's family."""
    try:
        conversation = lines.lock_for(execute, run_id)
        # Locked, so that nobody claims a run between the check and the deletion.
        family = lines.change_family(execute, run_id, "length = length") or [run_id]
        runs = [listing.summary(execute, member) for member in family]
    except UnknownRun:
        if earlier.deleted:
            return True
        raise
    if earlier.deleted and runs[0].started_at not in earlier.deleted:
        return True
    if lines.conversation_of(execute, require_own_run(runs[0]).parent):
        return False
    check_deletable(runs, force)
    listing.keep_labels(execute, runs[0])
    remove(execute, conversation, family)
    earlier.deleted = {run.started_at for run in runs}
    return True


def remove(execute: Execute, conversation: str, run_ids: Sequence[str]) -> None:
    for run_id in run_ids:
        execute("DELETE FROM turnstate_inbox WHERE run_id = ?", run_id)
        remove_set_aside(execute, f"receiver = ? AND state = '{TAKEN_IN}'", run_id)
        execute("UPDATE turnstate_runs SET receiver = NULL WHERE receiver = ?", run_id)
        _hide(execute, conversation, run_id)
    # Those that nothing follows, again and again. A run that has not ended is in no history.
    # An inner run stays as long as its outer one, since later runs know what it looked up.
    erased: list[str] = []
    while unneeded := execute(
        "SELECT id FROM turnstate_runs AS runs WHERE conversation = ? AND is_deleted "
        "AND (kind != 'final' OR (id NOT IN "
        "(SELECT follows FROM turnstate_runs WHERE conversation = ? AND follows IS NOT NULL) "
        "AND NOT EXISTS (SELECT 1 FROM turnstate_runs AS outer_run WHERE id = runs.parent)))",
        conversation,
        conversation,
    ):
        for (run_id,) in unneeded:
            sql = "DELETE FROM turnstate_runs WHERE id = ? AND conversation = ? RETURNING follows"
            for (follows,) in execute(sql, run_id, conversation):
                _relink(execute, conversation, run_id, follows)
            erased.append(run_id)
    # A conversation is found by its line, so a branch takes the place of one that is gone.
    if not lines.latest_in(execute, conversation)[0] and not execute(
        "UPDATE turnstate_runs SET place = 1 WHERE id = (SELECT id FROM turnstate_runs "
        f"WHERE conversation = ? AND NOT is_deleted AND {listing.HAS_TURN} "
        "ORDER BY parent IS NULL DESC, started_at DESC LIMIT 1) RETURNING 1",
        conversation,
    ):
        _erase_conversation(execute, conversation)
    elif erased:
        ledgers.detach(execute, conversation, erased)
    for run_id in erased:
        execute(_ERASE_JOURNAL, run_id)


def leave_histories(execute: Execute, conversation: str, message_id: str) -> None:
    """Let the runs behind a message that has left the line follow the run before it."""
    ((follows,),) = execute("SELECT follows FROM turnstate_runs WHERE id = ?", message_id)
    execute("UPDATE turnstate_runs SET follows = NULL WHERE id = ?", message_id)
    _relink(execute, conversation, message_id, follows)
    if not lines.latest_in(execute, conversation)[0]:
        remove(execute, conversation, [])


def remove_set_aside(execute: Execute, condition: str, *values: object) -> None:
    """Remove messages that were taken in or withdrawn. No other run needs them."""
    sql = f"DELETE FROM turnstate_runs WHERE NOT {listing.HAS_TURN} AND {condition} RETURNING id"
    for (message_id,) in execute(sql, *values):
        execute(_ERASE_JOURNAL, message_id)
        execute("DELETE FROM turnstate_inbox WHERE run_id = ?", message_id)


def _hide(execute: Execute, conversation: str, run_id: str) -> None:
    """Move a run to an id that no caller can name, which leaves its own free."""
    hidden = f"\x01{secrets.token_hex(12)}"
    execute(
        "UPDATE turnstate_runs SET id = ?, is_deleted = TRUE, prompt = '', labels = NULL, "
        "place = NULL, epoch = NULL, receiver = NULL, due_at = NULL, untold_from = NULL, "
        "obstacle = NULL WHERE id = ?",
        hidden,
        run_id,
    )
    execute("UPDATE turnstate_records SET run_id = ? WHERE run_id = ?", hidden, run_id)
    execute("UPDATE turnstate_runs SET parent = ? WHERE parent = ?", hidden, run_id)
    ledgers.rename_run(execute, conversation, run_id, hidden)
    _relink(execute, conversation, run_id, hidden)


def _relink(execute: Execute, conversation: str, old: str, new: str | None) -> None:
    sql = "UPDATE turnstate_runs SET follows = ? WHERE conversation = ? AND follows = ?"
    execute(sql, new, conversation, old)


def delete_conversation(
    execute: Execute,
    conversation: str,
    force: bool,
    gone: Collection[OpenedOnServer],
    idle_since: float | None,
    earlier: EarlierTry,
) -> list[OpenedOnServer]:
    """Erase a conversation, or return what must first go from the models' servers."""
    lines.lock(execute, conversation)
    execute("UPDATE turnstate_runs SET length = length WHERE conversation = ?", conversation)
    runs = listing.runs_where(execute, "conversation = ?", conversation)
    held = on_servers(execute, conversation)
    if (
        earlier.deleted is not None
        and {*held}.isdisjoint(gone)
        and not _outlived(execute, conversation, earlier)
    ):
        return []
    if not (runs or held):
        raise unknown_conversation(conversation)
    if idle_since is not None:
        _require_idle(execute, runs, idle_since)
    check_deletable(runs, force)
    for opened in gone:
        sql = "DELETE FROM turnstate_on_server WHERE conversation = ? AND id = ? AND server = ?"
        execute(sql, conversation, opened.id, opened.server)
    if left := [opened for opened in held if opened not in gone]:
        return left
    earlier.deleted = {run.started_at for run in runs}
    earlier.first_change = ledgers.first_change(execute, conversation)
    _erase_conversation(execute, conversation)
    return []


def _outlived(execute: Execute, conversation: str, earlier: EarlierTry) -> bool:
    """Return whether a run that the try deleted is there, in sight or not, or the same ledger."""
    runs = execute("SELECT started_at FROM turnstate_runs WHERE conversation = ?", conversation)
    if any(at in (earlier.deleted or ()) for (at,) in runs):
        return True
    first_change = ledgers.first_change(execute, conversation)
    return first_change is not None and first_change == earlier.first_change


def _require_idle(execute: Execute, runs: Sequence[RunSummary], since: float) -> None:
    """Raise if a run has changed since then, or has been sent a message."""
    check_idle(runs, since)
    for run in (run for run in runs if run.kind != "final"):
        letters = inboxes.read(execute, run.run_id).values()
        if any(isinstance(letter, MessageReceived) and letter.at >= since for letter in letters):
            raise RunBusy(f"Run {run.run_id!r} has been sent a message since.")


def _erase_conversation(execute: Execute, conversation: str) -> None:
    for table in ("turnstate_inbox", "turnstate_records"):
        its_runs = "SELECT id FROM turnstate_runs WHERE conversation = ?"
        execute(f"DELETE FROM {table} WHERE run_id IN ({its_runs})", conversation)
    for table in _BY_CONVERSATION:
        execute(f"DELETE FROM {table} WHERE conversation = ?", conversation)
