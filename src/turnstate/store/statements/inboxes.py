"""Each run's inbox.

A message that steers is not in this table. It is a queued run of its own until it is heard, so that
it is answered either way, and its row names its receiver. Any other message leaves its key behind
once it is heard, so that it is safe to send again.
"""

from turnstate.journal import encoding
from turnstate.journal.records import Letter, MessageReceived, Started
from turnstate.store.base import as_letter, inbox_key
from turnstate.store.database import Execute
from turnstate.store.refusals import ended, unknown_run

IS_RESULT = "substr(id, 1, 7) = 'result '"
"""The condition for a letter that holds a result from outside."""


def post(
    execute: Execute, run_id: str, letter_id: str, letter: Letter, started_at: float | None
) -> None:
    # Locked, so that no letter outlives a run that is being deleted.
    sql = "UPDATE turnstate_runs SET length = length WHERE id = ? RETURNING kind, started_at"
    if not (rows := execute(sql, run_id)) or started_at not in (None, rows[0][1]):
        raise unknown_run(run_id)
    is_new = execute(
        "INSERT INTO turnstate_inbox VALUES (?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1",
        inbox_key(run_id, letter_id, letter),
        run_id,
        encoding.encode_letter(letter),
    )
    if is_new and isinstance(letter, MessageReceived) and rows[0][0] == "final":
        raise ended(run_id)


def read(execute: Execute, run_id: str, likely: int | None = None) -> dict[str, Letter]:
    letters: dict[str, Letter] = {}
    for key, text, place in execute(
        "SELECT id, records, place FROM turnstate_runs JOIN turnstate_records ON run_id = id "
        "WHERE receiver = ? AND kind != 'final' AND NOT is_stop_wanted AND position = 0 "
        "UNION ALL SELECT id, letter, NULL FROM turnstate_inbox "
        "WHERE run_id = ? AND letter IS NOT NULL",
        run_id,
        run_id,
        likely=likely,
    ):
        if place is None:
            letter = encoding.decode_letter(text)
            letters[letter.id if isinstance(letter, MessageReceived) else key] = letter
        elif isinstance(start := encoding.decode(text, key)[0], Started):
            letters.setdefault(key, as_letter(start))
    return letters


def note_heard(execute: Execute, run_id: str, message: MessageReceived) -> None:
    key = inbox_key(run_id, message.id, message)
    execute("UPDATE turnstate_inbox SET letter = NULL WHERE id = ?", key)


def discard(execute: Execute, letter_id: str) -> None:
    execute("DELETE FROM turnstate_inbox WHERE id = ?", letter_id)
