"""The statements for what may happen only once in a conversation."""

import hashlib

from turnstate.journal import encoding
from turnstate.journal.call_events import KeyTaken
from turnstate.journal.records import KeySettled
from turnstate.store.base import KeyHolder
from turnstate.store.database import Execute


def _digest(tool: str, key: str) -> str:
    return hashlib.sha256(f"{tool} {key}".encode()).hexdigest()


def _insert(execute: Execute, conversation: str, digest: str, run_id: str, call_id: str) -> bool:
    return bool(
        execute(
            "INSERT INTO turnstate_keys (conversation, digest, run_id, call_id) "
            "VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1",
            *(conversation, digest, run_id, call_id),
        )
    )


def claim(
    execute: Execute, conversation: str, run_id: str, call_id: str, tool: str, key: str
) -> KeyHolder | None:
    digest = _digest(tool, key)
    while not _insert(execute, conversation, digest, run_id, call_id):
        # With no row, the holder has given the key back this very moment.
        for holder, holding_call, text, has_owner in execute(
            "SELECT run_id, call_id, receipt, owned_until > {now} FROM turnstate_keys AS keys "
            "LEFT JOIN turnstate_runs AS runs "
            "ON id = run_id AND runs.conversation = keys.conversation "
            "WHERE keys.conversation = ? AND digest = ?",
            *(conversation, digest),
        ):
            if text is not None:
                (taken,) = encoding.decode(text, holder)
                assert isinstance(taken, KeyTaken)
                return KeyHolder(taken.receipt)
            if (holder, holding_call) == (run_id, call_id):
                return None
            return KeyHolder(None, holder if holder != run_id and has_owner else None)
    return None


def settle(execute: Execute, conversation: str, settled: KeySettled) -> None:
    """The receipt is kept here too, since the run that earned it may be deleted first."""
    where = "WHERE conversation = ? AND call_id = ? AND receipt IS NULL"
    if settled.receipt:
        sql = f"UPDATE turnstate_keys SET receipt = ? {where}"
        taken = KeyTaken(settled.call_id, settled.receipt)
        execute(sql, encoding.encode([taken]), conversation, settled.call_id)
    else:
        execute(f"DELETE FROM turnstate_keys {where}", conversation, settled.call_id)


def note_inner_run(execute: Execute, conversation: str, run_id: str, outer_call: str) -> bool:
    """False if this call has begun its inner run before."""
    return _insert(execute, conversation, _digest("", f"{run_id} {outer_call}"), run_id, "")
