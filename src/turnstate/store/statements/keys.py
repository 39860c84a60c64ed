"""The business keys that hold for the whole store. They are digests, and outlast an erasure."""

import hashlib
from collections.abc import Sequence

from turnstate.journal.ledger import Entry
from turnstate.store.base import KeyTakenElsewhere
from turnstate.store.database import Execute


def take(execute: Execute, conversation: str, digest: str, entry_id: str) -> bool:
    sql = "INSERT INTO turnstate_store_keys VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING 1"
    return bool(execute(sql, digest, _holder(conversation, entry_id)))


def follow(execute: Execute, conversation: str, changes: Sequence[Entry]) -> None:
    """Take the keys of the writes that start, and give back those of writes that had no effect."""
    for entry in changes:
        if entry.status == "void":
            sql = "DELETE FROM turnstate_store_keys WHERE holder = ?"
            execute(sql, _holder(conversation, entry.id))
        elif entry.claims and not take(execute, conversation, entry.claims, entry.id):
            raise KeyTakenElsewhere(entry.claims)


def _holder(conversation: str, entry_id: str) -> str:
    return hashlib.sha256(f"{conversation} {entry_id}".encode()).hexdigest()[:32]
