"""The tables of a SQL store, and how those of an earlier release are brought up to date."""

from collections.abc import Sequence

from turnstate.errors import StoreError
from turnstate.journal import encoding
from turnstate.journal.records import KeySettled, Started
from turnstate.run.state import Run, fold
from turnstate.store import key_table, tables
from turnstate.store.database import Execute
from turnstate.support.logs import logged

_FORMAT_1 = (
    "CREATE TABLE turnstate_format (version INTEGER NOT NULL)",
    "INSERT INTO turnstate_format VALUES (1)",
    """CREATE TABLE turnstate_runs (
        id TEXT PRIMARY KEY,
        state TEXT NOT NULL DEFAULT 'ready',
        kind TEXT NOT NULL DEFAULT 'working',
        model TEXT NOT NULL,
        prompt TEXT NOT NULL,
        started_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        length BIGINT NOT NULL DEFAULT 1,
        epoch BIGINT,
        owned_until DOUBLE PRECISION NOT NULL,
        at_work_epoch BIGINT,
        at_work_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        is_stop_asked BOOLEAN NOT NULL DEFAULT FALSE
    )""",
    "CREATE INDEX turnstate_runs_by_start ON turnstate_runs (started_at)",
    """CREATE TABLE turnstate_entries (
        run_id TEXT NOT NULL,
        position BIGINT NOT NULL,
        records TEXT NOT NULL,
        PRIMARY KEY (run_id, position)
    )""",
)
_FORMAT_2 = (
    "UPDATE turnstate_format SET version = 2",
    "ALTER TABLE turnstate_runs ADD COLUMN agent TEXT",
    "ALTER TABLE turnstate_runs ADD COLUMN parent TEXT",
    "ALTER TABLE turnstate_runs ADD COLUMN conversation TEXT",
    # A process of the release before checks the format only when it connects. Under the new name,
    # one that is still connected can neither read a journal nor add to one.
    "ALTER TABLE turnstate_entries RENAME TO turnstate_journal",
    # Nor can it have a run cancelled. It can still renew its lease while its tool is at work.
    "ALTER TABLE turnstate_runs ADD COLUMN is_stop_wanted BOOLEAN NOT NULL DEFAULT FALSE",
    "UPDATE turnstate_runs SET is_stop_wanted = TRUE WHERE is_stop_asked",
    "CREATE INDEX turnstate_runs_by_parent ON turnstate_runs (parent) WHERE parent IS NOT NULL",
    "CREATE INDEX turnstate_runs_by_conversation ON turnstate_runs (conversation)",
    """CREATE TABLE turnstate_keys (
        conversation TEXT NOT NULL,
        digest TEXT NOT NULL,
        run_id TEXT NOT NULL,
        call_id TEXT NOT NULL,
        receipt TEXT,
        PRIMARY KEY (conversation, digest)
    )""",
)


def is_current(execute: Execute, names: Sequence[str], store: str) -> bool:
    """`names` are the store's tables. A newer format raises."""
    return _format(execute, names, store) == encoding.FORMAT


def bring_up_to_date(execute: Execute, names: Sequence[str], store: str) -> None:
    """One transaction's work, so that a kill leaves the store as it was.

    Records are left as they are, and are upgraded when they are read.
    """
    found = _format(execute, names, store)
    for statements in (_FORMAT_1, _FORMAT_2)[found:]:
        for statement in statements:
            execute(statement)
    if found == 1:
        _index_all(execute)


def _index_all(execute: Execute) -> None:
    for (run_id,) in execute("SELECT id FROM turnstate_runs ORDER BY started_at"):
        execute("UPDATE turnstate_runs SET conversation = id WHERE id = ?", run_id)
        # A damaged journal is reported to whoever reads it, and must not lock the others away.
        with logged("run_not_indexed", StoreError, run_id=run_id):
            _index(execute, fold(tables.read(execute, run_id, 0)))


def _format(execute: Execute, names: Sequence[str], store: str) -> int:
    """0 for a store that is still empty."""
    if "turnstate_format" not in names:
        return 0
    version: int = execute("SELECT max(version) FROM turnstate_format")[0][0]
    if version not in range(1, encoding.FORMAT + 1):
        raise StoreError(
            f"{store} has journal format {version}, and this release reads formats up to "
            f"{encoding.FORMAT}. Upgrade turnstate. Nothing was changed."
        )
    return version


def _index(execute: Execute, run: Run) -> None:
    """Fill in what format 1 did not keep beside a journal."""
    start: Started = run.start
    conversation = tables.conversation_of(execute, start.parent or start.after) or start.nonce
    execute(
        "UPDATE turnstate_runs SET parent = ?, conversation = ? WHERE id = ?",
        *(start.parent, conversation, run.id),
    )
    for call in (call for call in run.calls.values() if call.tries):
        if call.terms.key is not None and (call.receipt or call.may_have_written):
            key_table.claim(execute, conversation, run.id, call.id, call.name, call.terms.key)
            if call.receipt:
                key_table.settle(execute, conversation, KeySettled(call.id, True, call.receipt))
        # The journal does not say whether an agent is behind such a call, so one may be.
        if call.effect == "idempotent" and (call.may_have_written or call.inner_waits):
            key_table.note_inner_run(execute, conversation, call.inner_run_id, str(call.ref))
