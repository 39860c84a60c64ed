"""The tables of a SQL store, and how those of an earlier release are brought up to date."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from turnstate.errors import StoreError
from turnstate.journal import encoding
from turnstate.journal.records import MessageReceived, OpenedOnServer, Started
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.store import ledger_migration
from turnstate.store.base import inbox_key
from turnstate.store.database import Execute, without_guesses
from turnstate.store.line import ending_when_heard
from turnstate.store.statements import deletion, inboxes, journals, lines, runs
from turnstate.store.summaries import prompt_start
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
    "ALTER TABLE turnstate_runs ADD COLUMN place BIGINT",
    "ALTER TABLE turnstate_runs ADD COLUMN follows TEXT",
    "ALTER TABLE turnstate_runs ADD COLUMN labels TEXT",
    "ALTER TABLE turnstate_runs ADD COLUMN is_deleted BOOLEAN NOT NULL DEFAULT FALSE",
    # A process of the release before checks the format only when it connects. Under the new name,
    # one that is still connected can neither read a journal nor add to one.
    "ALTER TABLE turnstate_entries RENAME TO turnstate_journal",
    # Nor can it have a run cancelled. It can still renew its lease while its tool is at work.
    "ALTER TABLE turnstate_runs ADD COLUMN is_stop_wanted BOOLEAN NOT NULL DEFAULT FALSE",
    "UPDATE turnstate_runs SET is_stop_wanted = TRUE WHERE is_stop_asked",
    "CREATE INDEX turnstate_runs_by_parent ON turnstate_runs (parent) WHERE parent IS NOT NULL",
    "CREATE INDEX turnstate_runs_unended ON turnstate_runs (started_at) WHERE kind != 'final'",
    "CREATE INDEX turnstate_runs_by_conversation ON turnstate_runs (conversation, place)",
    """CREATE TABLE turnstate_keys (
        conversation TEXT NOT NULL,
        digest TEXT NOT NULL,
        run_id TEXT NOT NULL,
        call_id TEXT NOT NULL,
        receipt TEXT,
        PRIMARY KEY (conversation, digest)
    )""",
    """CREATE TABLE turnstate_labels (
        conversation TEXT NOT NULL,
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        given_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (conversation, name, value)
    )""",
    "CREATE INDEX turnstate_labels_by_value ON turnstate_labels (name, value)",
    "CREATE TABLE turnstate_inbox (id TEXT PRIMARY KEY, run_id TEXT NOT NULL, letter TEXT)",
    "CREATE INDEX turnstate_inbox_by_run ON turnstate_inbox (run_id)",
    """CREATE TABLE turnstate_on_server (
        conversation TEXT NOT NULL,
        id TEXT NOT NULL,
        server TEXT NOT NULL,
        PRIMARY KEY (conversation, id, server)
    )""",
)
_FORMAT_3 = (
    "UPDATE turnstate_format SET version = 3",
    # A process of the release before that is still connected would write past the ledger.
    "ALTER TABLE turnstate_journal RENAME TO turnstate_records",
    # A write has its `tool`, and in `keyed_as` each form in which the store has taken its key.
    """CREATE TABLE turnstate_ledger (
        conversation TEXT NOT NULL,
        position BIGINT NOT NULL,
        run_id TEXT,
        entry TEXT NOT NULL,
        tool TEXT,
        keyed_as TEXT NOT NULL,
        PRIMARY KEY (conversation, position)
    )""",
    "CREATE INDEX turnstate_writes ON turnstate_ledger (tool, keyed_as) WHERE tool IS NOT NULL",
    # A write that starts takes the empty `slot`. Those from before the key each have their own.
    """CREATE TABLE turnstate_store_keys (
        digest TEXT NOT NULL,
        slot TEXT NOT NULL,
        holder TEXT NOT NULL,
        PRIMARY KEY (digest, slot)
    )""",
    "CREATE INDEX turnstate_store_keys_by_holder ON turnstate_store_keys (holder)",
    """CREATE TABLE turnstate_inner_runs (
        conversation TEXT NOT NULL,
        digest TEXT NOT NULL,
        PRIMARY KEY (conversation, digest)
    )""",
    "INSERT INTO turnstate_inner_runs "
    "SELECT conversation, digest FROM turnstate_keys WHERE call_id = ''",
    # Whether a deleted run may have given it. Any other label can go with a withdrawn message.
    "ALTER TABLE turnstate_labels ADD COLUMN outlasts_runs BOOLEAN NOT NULL DEFAULT TRUE",
    # For a message that steers: the run that it is left with, or that has taken it in.
    "ALTER TABLE turnstate_runs ADD COLUMN receiver TEXT",
    "CREATE INDEX turnstate_runs_by_receiver ON turnstate_runs (receiver) "
    "WHERE receiver IS NOT NULL",
    "CREATE INDEX turnstate_runs_active ON turnstate_runs (conversation) "
    "WHERE kind != 'final' OR epoch IS NOT NULL",
    # The roles that can decide about a run that waits, each between two line breaks.
    "ALTER TABLE turnstate_runs ADD COLUMN needs TEXT NOT NULL DEFAULT ''",
    "CREATE INDEX turnstate_runs_needing ON turnstate_runs (started_at) WHERE needs != ''",
    # From when a run needs an owner: 0 while it works, and its first deadline while it waits.
    "ALTER TABLE turnstate_runs ADD COLUMN due_at DOUBLE PRECISION",
    "UPDATE turnstate_runs SET due_at = 0 WHERE kind = 'working'",
    "CREATE INDEX turnstate_runs_due ON turnstate_runs (agent, due_at) WHERE due_at IS NOT NULL",
    f"CREATE INDEX turnstate_inbox_results ON turnstate_inbox (run_id) WHERE {inboxes.IS_RESULT}",
    # How often a service has taken it up since it last got somewhere, when, and what went wrong.
    "ALTER TABLE turnstate_runs ADD COLUMN tries INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE turnstate_runs ADD COLUMN tried_at DOUBLE PRECISION NOT NULL DEFAULT 0",
    "ALTER TABLE turnstate_runs ADD COLUMN obstacle TEXT",
    # The agents that have an `on_change`, and from where in its journal a run's changes are untold.
    "CREATE TABLE turnstate_listeners (agent TEXT PRIMARY KEY)",
    "ALTER TABLE turnstate_runs ADD COLUMN untold_from BIGINT",
    "ALTER TABLE turnstate_runs ADD COLUMN notice_tries INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE turnstate_runs ADD COLUMN notice_at DOUBLE PRECISION NOT NULL DEFAULT 0",
    "CREATE INDEX turnstate_runs_untold ON turnstate_runs (agent, notice_at) "
    "WHERE untold_from IS NOT NULL",
    "ALTER TABLE turnstate_on_server ADD COLUMN kind TEXT NOT NULL DEFAULT 'conversation'",
    "ALTER TABLE turnstate_on_server ADD COLUMN account TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE turnstate_on_server ADD COLUMN agent TEXT",
)


def is_current(execute: Execute, names: Sequence[str], store: str) -> bool:
    """Return whether the tables in `names` have today's format. A newer one raises."""
    return _format(execute, names, store) == encoding.FORMAT


def bring_up_to_date(execute: Execute, names: Sequence[str], store: str) -> None:
    """Make or migrate the tables in one transaction, so that a kill leaves them as they were.

    Records are left as they are, and are upgraded when they are read.
    """
    execute = without_guesses(execute)  # Nothing would repeat it after a wrong one.
    found = _format(execute, names, store)
    for statements in (_FORMAT_1, _FORMAT_2, _FORMAT_3)[found:]:
        for statement in statements:
            execute(statement)
    if found == 1:
        _index_all(execute)
    if found < encoding.FORMAT:
        ledger_migration.enter_all(execute)
        execute("DROP TABLE turnstate_keys")
        _sort_inboxes(execute)
        _index_deadlines(execute)


def _index_deadlines(execute: Execute) -> None:
    for (run_id,) in execute("SELECT id FROM turnstate_runs WHERE kind = 'waiting'"):
        with logged("run_not_indexed", StoreError, run_id=run_id):
            run = fold(journals.read(execute, run_id))
            sql = "UPDATE turnstate_runs SET due_at = ? WHERE id = ?"
            execute(sql, run.deadline_in(run.state), run_id)


def _sort_inboxes(execute: Execute) -> None:
    """Tell apart the messages that format 2 kept under ids which a run could have too."""
    for key, run_id, letter, state in execute(
        "SELECT inbox.id, run_id, letter, state FROM turnstate_inbox AS inbox "
        "LEFT JOIN turnstate_runs AS runs ON runs.id = inbox.id "
        "WHERE letter IS NULL OR letter LIKE ?",
        '{"tag":"heard"%',
    ):
        inboxes.discard(execute, key)
        if letter is None and state is not None:
            execute("UPDATE turnstate_runs SET receiver = ? WHERE id = ?", run_id, key)
            continue
        # Once it is heard, a message with such an id may have come by either way.
        if key.startswith(f"{run_id}+"):
            sql = "INSERT INTO turnstate_inbox VALUES (?, ?, ?)"
            execute(sql, inbox_key(run_id, key, MessageReceived(key, 0, [])), run_id, letter)
        if letter is None:
            with logged("run_not_indexed", StoreError, run_id=key):
                _restore_taken_in(execute, key, fold(journals.read(execute, run_id)))


def _restore_taken_in(execute: Execute, message_id: str, receiver: Run) -> None:
    """Give a run back to a message whose own format 2 deleted when it was heard."""
    for heard in (
        x for x in receiver.journal if isinstance(x, MessageReceived) and x.id == message_id
    ):
        start = replace(receiver.start, run_id=message_id, history=[], inherited=None)
        start = replace(start, at=heard.at, parts=heard.parts, verdicts=heard.verdicts)
        message = fold([replace(start, if_busy="steer")])
        ending = replace(ending_when_heard(message), at=heard.at)
        execute(
            "INSERT INTO turnstate_runs (id, state, kind, prompt, started_at, updated_at, length, "
            "owned_until, model, agent, conversation, labels, receiver) "
            "SELECT ?, ?, 'final', ?, ?, ?, 2, 0, model, agent, conversation, labels, id "
            "FROM turnstate_runs WHERE id = ?",
            message_id,
            ending.dest,
            prompt_start(start),
            heard.at,
            heard.at,
            receiver.id,
        )
        records = encoding.encode([message.start, ending])
        execute("INSERT INTO turnstate_records VALUES (?, 0, ?)", message_id, records)


def _index_all(execute: Execute) -> None:
    followed: dict[str, str | None] = {}
    for (run_id,) in execute("SELECT id FROM turnstate_runs ORDER BY started_at"):
        execute("UPDATE turnstate_runs SET conversation = id, place = 1 WHERE id = ?", run_id)
        # A damaged journal is reported to whoever reads it, and must not lock the others away.
        with logged("run_not_indexed", StoreError, run_id=run_id):
            _index(execute, run := fold(journals.read(execute, run_id)))
            followed[run_id] = run.inherited.after
    _leave_branches_out(execute, followed)


def _leave_branches_out(execute: Execute, followed: Mapping[str, str | None]) -> None:
    """Keep in each chain's line only its newest run, and those that it follows."""
    next_in_line: dict[str, str | None] = {}
    for run_id, conversation in execute(
        "SELECT id, conversation FROM turnstate_runs WHERE place > 0 ORDER BY place DESC"
    ):
        if next_in_line.get(conversation, run_id) == run_id:
            next_in_line[conversation] = followed.get(run_id)
        else:
            execute("UPDATE turnstate_runs SET place = NULL WHERE id = ?", run_id)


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
    before = lines.conversation_of(execute, start.parent or run.inherited.after)
    conversation = before or start.conversation_id
    place = None if start.parent and before else lines.latest_in(execute, conversation)[1] + 1
    execute(
        "UPDATE turnstate_runs SET parent = ?, conversation = ?, place = ? WHERE id = ?",
        start.parent,
        conversation,
        place,
        run.id,
    )
    for replied in (replied for attempt in run.attempts for replied in attempt.replies):
        if held_as := replied.reply.conversation:
            deletion.note_on_server(execute, conversation, OpenedOnServer(held_as, ""))
    for call in (call for call in run.calls.values() if call.tries):
        # The journal does not say whether an agent is behind such a call, so one may be.
        if call.effect == "idempotent" and (call.may_have_written or call.internal.inner_waits):
            runs.note_inner_run(execute, conversation, call.inner_run_id, str(call.ref))
