"""The tables of a SQL store, and how those of an earlier release are brought up to date."""

from collections.abc import Sequence

from turnstate.errors import StoreError
from turnstate.logs import logged
from turnstate.run.records import KeySettled, Started
from turnstate.run.state import Run, fold
from turnstate.store import codec, key_table, tables
from turnstate.store.database import Execute

_FIRST_RELEASE = (
    "CREATE TABLE turnstate_format (version INTEGER NOT NULL)",
    f"INSERT INTO turnstate_format VALUES ({codec.FORMAT})",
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
# These only add, so a process of the first release can go on with its own runs in the same store.
_ADDITIONS = (
    "ALTER TABLE turnstate_runs ADD COLUMN agent TEXT",
    "ALTER TABLE turnstate_runs ADD COLUMN parent TEXT",
    "ALTER TABLE turnstate_runs ADD COLUMN conversation TEXT",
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
_UNINDEXED = "SELECT id FROM turnstate_runs WHERE conversation IS NULL ORDER BY started_at"


def is_current(execute: Execute, names: Sequence[str], store: str) -> bool:
    """`names` are the store's tables. A newer format raises."""
    if "turnstate_format" in names:
        check_format(execute, store)
    return "turnstate_keys" in names and not execute(f"{_UNINDEXED} LIMIT 1")


def bring_up_to_date(execute: Execute, names: Sequence[str]) -> None:
    """One transaction's work, so that a kill leaves the store as it was."""
    for table, statements in (("turnstate_format", _FIRST_RELEASE), ("turnstate_keys", _ADDITIONS)):
        for statement in () if table in names else statements:
            execute(statement)
    for (run_id,) in execute(_UNINDEXED):
        execute("UPDATE turnstate_runs SET conversation = id WHERE id = ?", run_id)
        # A damaged journal is reported to whoever reads it, and must not lock the others away.
        with logged("run_not_indexed", StoreError, run_id=run_id):
            _index(execute, fold(tables.read(execute, run_id, 0)))


def check_format(execute: Execute, name: str) -> None:
    if (version := execute("SELECT max(version) FROM turnstate_format")[0][0]) != codec.FORMAT:
        raise StoreError(
            f"{name} has journal format {version}, and this release reads format {codec.FORMAT}. "
            "Upgrade turnstate. Nothing was changed."
        )


def _index(execute: Execute, run: Run) -> None:
    """Fill in what the first release did not keep beside a journal."""
    start: Started = run.start
    conversation = tables.conversation_of(execute, start.parent or start.after) or start.nonce
    execute(
        "UPDATE turnstate_runs SET parent = ?, conversation = ? WHERE id = ?",
        *(start.parent, conversation, run.id),
    )
    for call in (call for call in run.calls.values() if call.tries):
        if call.opened.key is not None and (call.receipt or call.may_have_written):
            key_table.claim(execute, conversation, run.id, call.id, call.name, call.opened.key)
            if call.receipt:
                key_table.settle(execute, conversation, KeySettled(call.id, call.receipt))
        # The journal does not say whether an agent is behind such a call, so one may be.
        if call.effect == "idempotent" and (call.may_have_written or call.held):
            key_table.note_inner_run(execute, conversation, call.inner_run_id, call.waiting_id)
