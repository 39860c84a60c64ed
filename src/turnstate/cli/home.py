"""The user's own folder, and the store in it."""

import shlex
from pathlib import Path

import platformdirs

from turnstate.errors import UsageError
from turnstate.runs import Runs
from turnstate.store.locate import is_postgres, open_store


def home() -> Path:
    return platformdirs.user_data_path("turnstate")


def default_store() -> Path:
    return home() / "runs.db"


def existing_runs(store: str | None) -> Runs:
    """Looking at a store does not create one."""
    if store is None:
        return Runs(default_store() if default_store().exists() else None)
    opened = open_store(store)
    if not (is_postgres(store) or Path(store).expanduser().exists()):
        raise UsageError(f"There is no store at {store}.")
    return Runs(opened)


def store_option(store: str | None) -> str:
    """For a command that the user can paste. A URL is left out, since it may hold a password."""
    return f" --store {'...' if is_postgres(store) else shlex.quote(store)}" if store else ""
