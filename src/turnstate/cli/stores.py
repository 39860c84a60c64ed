"""The user's own folder, and the store in it."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from turnstate.conversations import Conversations
from turnstate.errors import UnknownRun, UsageError
from turnstate.outcome.outcome import Outcome
from turnstate.runs import Runs
from turnstate.store.base import Store
from turnstate.store.locate import is_postgres, open_store


def home() -> Path:
    return platformdirs.user_data_path("turnstate")


def default_store() -> Path:
    return home() / "runs.db"


def existing_store(store: str | None) -> Store:
    """Open a store without creating one."""
    if store is None:
        return open_store(default_store() if default_store().exists() else None)
    opened = open_store(store)
    if not (is_postgres(store) or Path(store).expanduser().exists()):
        raise UsageError(f"There is no store at {store}.")
    return opened


def existing_runs(store: str | None) -> Runs:
    return Runs(existing_store(store))


def existing_conversations(store: str | None) -> Conversations:
    return Conversations(existing_store(store))


def stored_run(store: str | None, run_id: str) -> Outcome[Any]:
    """Return a run. If the id is a conversation's, the error says so and names its latest run."""
    try:
        return existing_runs(store).get_sync(run_id)
    except UnknownRun as error:
        if (latest := latest_run(store, run_id)) is None:
            raise
        hint = f"That is a conversation's id. Its latest run is {latest.run_id!r}."
        raise UnknownRun(f"{error} {hint}") from None


def latest_run(store: str | None, conversation: str) -> Outcome[Any] | None:
    """Return a conversation's latest outer run, or None if it is yet to begin."""
    if not (is_postgres(store) or Path(store or default_store()).expanduser().exists()):
        return None
    runs = existing_runs(store)
    found = runs.find_sync(conversation=conversation, limit=None)
    return next((runs.get_sync(run.run_id) for run in found if not run.parent), None)


def store_option(store: str | None) -> str:
    """Return `--store` for a command to paste. A URL is left out, as it may hold a password."""
    return f" --store {'...' if is_postgres(store) else shlex.quote(store)}" if store else ""


@contextmanager
def hinting_at_conversation(store: str | None, run_id: str) -> Iterator[None]:
    try:
        yield
    except UnknownRun as error:
        if not existing_runs(store).find_sync(conversation=run_id, limit=1):
            raise
        raise UnknownRun(f"{error} For the conversation of that id, use --conversation.") from None
