"""Each run's inbox.

A message that steers is a queued run of its own until it is heard, so that it is answered either
way. Its letter is only its id. The id of any message stays afterwards, to say where it went.
"""

from turnstate.journal import encoding
from turnstate.journal.records import Heard, Letter, Started
from turnstate.store.base import as_letter
from turnstate.store.database import Execute
from turnstate.store.refusals import ended, unknown_run


def post(execute: Execute, run_id: str, letter_id: str, letter: Letter | None) -> bool:
    """False if there is no such run."""
    # Locked, so that no letter outlives a run that is being deleted.
    if found := execute(
        "UPDATE turnstate_runs SET length = length WHERE id = ? RETURNING 1", run_id
    ):
        execute(
            "INSERT INTO turnstate_inbox VALUES (?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET run_id = excluded.run_id",
            *(letter_id, run_id, letter and encoding.encode_letter(letter)),
        )
    return bool(found)


def post_message(execute: Execute, run_id: str, message: Heard) -> None:
    sql = "UPDATE turnstate_runs SET length = length WHERE id = ? RETURNING kind"
    if not (rows := execute(sql, run_id)):
        raise unknown_run(run_id)
    if rows[0][0] == "final" and receiver_of(execute, message.id) is None:
        raise ended(run_id)
    post(execute, run_id, message.id, message)


def read(execute: Execute, run_id: str) -> dict[str, Letter]:
    letters: dict[str, Letter] = {}
    for letter_id, letter, first_entry in execute(
        "SELECT inbox.id, letter, records FROM turnstate_inbox AS inbox "
        "LEFT JOIN turnstate_runs AS runs "
        "ON runs.id = inbox.id AND kind != 'final' AND NOT is_stop_wanted "
        "LEFT JOIN turnstate_records AS journal ON journal.run_id = runs.id AND position = 0 "
        "WHERE inbox.run_id = ? ORDER BY place",
        run_id,
    ):
        if letter:
            letters[letter_id] = encoding.decode_letter(letter)
        elif first_entry and isinstance(
            start := encoding.decode(first_entry, letter_id)[0], Started
        ):
            letters[letter_id] = as_letter(start)
    return letters


def discard(execute: Execute, letter_id: str) -> None:
    execute("DELETE FROM turnstate_inbox WHERE id = ?", letter_id)


def receiver_of(execute: Execute, message_id: str) -> str | None:
    rows = execute("SELECT run_id FROM turnstate_inbox WHERE id = ? AND letter IS NULL", message_id)
    return rows[0][0] if rows else None
