"""Each conversation's ledger, as one row for each change, and the business keys of its writes.

A row points to its call's arguments and result, which are in the journal of its run. Only an entry
that has no such run holds them itself.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from turnstate.errors import StoreError, UnknownRun
from turnstate.journal import encoding
from turnstate.journal.ledger import Content, Entry, Ledger
from turnstate.run.folding import fold
from turnstate.run.ledger import contents_in
from turnstate.run.state import Run
from turnstate.store.base import EarlierKeys, KeyTakenElsewhere, LedgerMoved, Posting
from turnstate.store.database import Execute
from turnstate.store.run_cache import RunCache
from turnstate.store.statements import journals, lines, past
from turnstate.support.deferred import is_deferred
from turnstate.support.logs import logged

_ROWS = (
    "SELECT run_id, entry FROM turnstate_ledger WHERE conversation = ? AND position >= ? "
    "ORDER BY position"
)
_LENGTH = "SELECT coalesce(max(position) + 1, 0) FROM turnstate_ledger WHERE conversation = ?"
_AT_ONCE = 100
# The business keys that hold for the whole store are digests, and outlast an erasure.
_CLAIM = (
    "INSERT INTO turnstate_store_keys SELECT ?, '', ? "
    "WHERE NOT EXISTS (SELECT 1 FROM turnstate_store_keys WHERE digest = ?) "
    "ON CONFLICT DO NOTHING RETURNING 1"
)


def post(execute: Execute, posting: Posting) -> None:
    """Add the changes, or raise `LedgerMoved`. The conversation must be locked."""
    conversation = posting.conversation
    if changes := posting.changes:
        _insert(execute, conversation, posting.seen, changes, posting.key_forms)
        _follow_keys(execute, conversation, changes)
    elif not execute(f"SELECT 1 WHERE ({_LENGTH}) = ?", conversation, posting.seen, likely=1):
        raise LedgerMoved


def amend(execute: Execute, posting: Posting) -> None:
    lines.lock(execute, posting.conversation)
    if _length(execute, posting.conversation) != posting.seen:
        raise LedgerMoved  # It may have been erased, too.
    post(execute, posting)


def _length(execute: Execute, conversation: str) -> int:
    return int(execute(_LENGTH, conversation)[0][0])


def _insert(
    execute: Execute,
    conversation: str,
    position: int,
    changes: Sequence[Entry],
    key_forms: Mapping[str, str] = MappingProxyType({}),
) -> None:
    for first in range(0, len(changes), _AT_ONCE):
        batch, values = changes[first : first + _AT_ONCE], list[object]()
        for place, entry in enumerate(batch, position + first):
            content = Content() if entry.run_id else entry.content
            text = encoding.encode_entry(replace(entry, run_id=None, content=content))
            is_first = entry.status == "started" or entry.run_id is None or entry.server_id
            tool = entry.name if is_first and entry.is_write else None
            keyed_as = f"{key_forms[entry.name]} " if entry.claims else ""
            values += [conversation, place, entry.run_id, text, tool, keyed_as]
        rows = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(batch))
        sql = f"INSERT INTO turnstate_ledger VALUES {rows} ON CONFLICT DO NOTHING RETURNING 1"
        if len(execute(sql, *values, likely=len(batch))) < len(batch):
            raise LedgerMoved


def add_all(execute: Execute, conversation: str, changes: Sequence[Entry]) -> None:
    _insert(execute, conversation, _length(execute, conversation), changes)


def add_missing(execute: Execute, conversation: str, other: Ledger) -> None:
    """Enter what the ledger of another store knows, and this one does not."""
    own = Ledger().with_changes(_entries(execute(_ROWS, conversation, 0)))
    _insert(execute, conversation, own.length, own.with_missing(other).changes_since(own.length))


def read(execute: Execute, cache: RunCache, conversation: str) -> Ledger:
    """Return the ledger. Only what this process has not seen is read."""
    return ask(execute, cache, conversation)()


def ask(execute: Execute, cache: RunCache, conversation: str) -> Callable[[], Ledger]:
    """Begin to `read`, and return what does the rest. A query in between shares the round trip."""
    known = cache.ledger_of(conversation)
    tail = execute(f"{_ROWS} LIMIT 2", conversation, max(known.length - 1, 0))
    return partial(_caught_up, execute, cache, conversation, known, tail)


def _caught_up(
    execute: Execute, cache: RunCache, conversation: str, known: Ledger, tail: Sequence[Any]
) -> Ledger:
    """Return the ledger, given the stored rows from the last known change on."""
    if not (known.length or tail):
        return known
    if known.length:
        # The conversation may have been erased since, and begun again.
        if not tail or encoding.decode_entry(tail[0][1]).id != next(known.latest_changes()).id:
            known = cache.forget_ledger(conversation)
        elif len(tail) == 1:
            return known
    lines.lock(execute, conversation)  # So that no journal goes between the statements.
    rows = execute(_ROWS, conversation, known.length)
    runs, characters = _runs_of(execute, cache, conversation, {x for x, _ in rows if x})
    ledger = known.with_changes(past.changes_of(rows, runs))
    return cache.keep_ledger(conversation, ledger, characters)


def first_change(execute: Execute, conversation: str) -> str | None:
    """Return the text that the ledger begins with, which only an erasure changes."""
    rows = execute(f"{_ROWS} LIMIT 1", conversation, 0)
    return rows[0][1] if rows else None


def has_write_in_doubt(execute: Execute, conversation: str) -> bool:
    """Return whether a write may have happened. A call to an agent is only as open as its own."""
    latest = {entry.id: entry for entry in _entries(execute(_ROWS, conversation, 0))}
    return any(entry.is_in_doubt and not entry.inner_run for entry in latest.values())


def _entries(rows: Sequence[past.LedgerRow]) -> list[Entry]:
    return [past.entry_of(row) for row in rows]


def _runs_of(
    execute: Execute, cache: RunCache, conversation: str, run_ids: Collection[str]
) -> tuple[dict[str, Run], int]:
    """Return the runs by id, and the size of the journals that their entries keep in memory."""
    versions = journals.versions_of(execute, sorted(run_ids))
    cached = {version: known for version in versions if (known := cache.get(version))}
    runs = {version[0]: known.run for version, known in cached.items()}
    # A deferred run keeps all those before it.
    characters = sum(x.own_characters for x in cached.values() if not is_deferred(x.run))
    characters += max((x.characters for x in cached.values() if is_deferred(x.run)), default=0)
    unread = journals.rows_of(execute, [x[0] for x in versions if x not in cached])
    for (run_id, _, _), rows in unread.items():
        runs[run_id] = past.run_of(run_id, conversation, rows, None)
        characters += journals.size_of(rows)
    return runs, characters


def detach(execute: Execute, conversation: str, run_ids: Collection[str]) -> None:
    """Move into the ledger what stays of these runs' calls, before their journals are erased."""
    stored = execute(
        "SELECT DISTINCT run_id FROM turnstate_ledger WHERE conversation = ?", conversation
    )
    if not (going := {run_id for (run_id,) in stored} & {*run_ids}):
        return
    found: dict[str, Content] = {}
    for run_id in going:
        # A damaged journal must not keep its run from being deleted.
        with logged("calls_not_read", StoreError, UnknownRun, run_id=run_id):
            found |= contents_in(fold(journals.read(execute, run_id)))
    ledger = Ledger().with_changes(_entries(execute(_ROWS, conversation, 0)))
    whole = Ledger().with_changes(
        past.with_content(x, found.get(x.id, Content())) for x in ledger.entries()
    )
    _insert(execute, conversation, ledger.length, whole.left_of(lambda x: x.run_id in going))


def rename_run(execute: Execute, conversation: str, old: str, new: str) -> None:
    sql = "UPDATE turnstate_ledger SET run_id = ? WHERE conversation = ? AND run_id = ?"
    execute(sql, new, conversation, old)


def without_keys(execute: Execute, tool: str, form: str) -> dict[str, Ledger]:
    """Return some ledgers with writes of the tool whose keys the store lacks in that form."""
    writes = "FROM turnstate_ledger WHERE tool = ? AND keyed_as"
    # From one value to the next in the index: there are few, and many rows of each.
    (keyed_as,) = execute(f"SELECT min(keyed_as) {writes} >= ''", tool)[0]
    while keyed_as is not None and form in keyed_as.split():
        (keyed_as,) = execute(f"SELECT min(keyed_as) {writes} > ?", tool, keyed_as)[0]
    if keyed_as is None:
        return {}
    rows = execute(f"SELECT conversation {writes} = ? LIMIT {_AT_ONCE}", tool, keyed_as)
    # In one order everywhere, as each is locked.
    return {name: read(execute, RunCache(), name) for name in sorted({x for (x,) in rows})}


def add_keys(execute: Execute, earlier: EarlierKeys) -> None:
    lines.lock(execute, conversation := earlier.conversation)
    if _length(execute, conversation) != earlier.seen:
        return  # One may have been given back since. The ledger is read again.
    for entry_id, digest in earlier.digests.items():
        _note_key(execute, conversation, digest, entry_id)
    execute(
        "UPDATE turnstate_ledger SET keyed_as = keyed_as || ? "
        "WHERE conversation = ? AND tool = ? AND keyed_as NOT LIKE ?",
        f"{earlier.form} ",
        conversation,
        earlier.tool,
        f"%{earlier.form} %",
    )


def _note_key(execute: Execute, conversation: str, digest: str, entry_id: str) -> None:
    """Enter the key of an earlier write, which others may have too."""
    holder = _holder(conversation, entry_id)
    sql = "INSERT INTO turnstate_store_keys VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    execute(sql, digest, holder, holder)


def _follow_keys(execute: Execute, conversation: str, changes: Sequence[Entry]) -> None:
    """Take the keys of the writes that start, and give back those of writes that had no effect."""
    for entry in changes:
        holder, digest = _holder(conversation, entry.id), entry.claims
        if entry.status == "void":
            execute("DELETE FROM turnstate_store_keys WHERE holder = ?", holder)
        elif digest and not execute(_CLAIM, digest, holder, digest, likely=1):
            raise KeyTakenElsewhere(digest)


def _holder(conversation: str, entry_id: str) -> str:
    return hashlib.sha256(f"{conversation} {entry_id}".encode()).hexdigest()[:32]
