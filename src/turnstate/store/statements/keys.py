"""The business keys that hold for the whole store. They are digests, and outlast an erasure."""

import hashlib
from collections.abc import Sequence

from turnstate.journal.ledger import Entry
from turnstate.store.base import KeyTakenElsewhere
from turnstate.store.database import Execute

_CLAIM = (
    "INSERT INTO turnstate_store_keys SELECT ?, '', ? "
    "WHERE NOT EXISTS (SELECT 1 FROM turnstate_store_keys WHERE digest = ?) "
    "ON CONFLICT DO NOTHING RETURNING 1"
)


def note(execute: Execute, conversation: str, digest: str, entry_id: str) -> None:
    """Enter the key of an earlier write, which others may have too."""
    holder = _holder(conversation, entry_id)
    sql = "INSERT INTO turnstate_store_keys VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    execute(sql, digest, holder, holder)


def follow(execute: Execute, conversation: str, changes: Sequence[Entry]) -> None:
    """Take the keys of the writes that start, and give back those of writes that had no effect."""
    for entry in changes:
        holder, digest = _holder(conversation, entry.id), entry.claims
        if entry.status == "void":
            execute("DELETE FROM turnstate_store_keys WHERE holder = ?", holder)
        elif digest and not execute(_CLAIM, digest, holder, digest):
            raise KeyTakenElsewhere(digest)


def _holder(conversation: str, entry_id: str) -> str:
    return hashlib.sha256(f"{conversation} {entry_id}".encode()).hexdigest()[:32]
