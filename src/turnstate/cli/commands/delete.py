"""`turnstate delete`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.home import (
    existing_conversations,
    existing_runs,
    existing_store,
    hinting_at_conversation,
)
from turnstate.cli.launch import Launch
from turnstate.cli.streams import complain
from turnstate.conversations import Conversations
from turnstate.errors import NotErased, RunBusy, UsageError
from turnstate.support.blocking import run_blocking

_DAY = 86_400


def delete(
    run_ids: Annotated[list[str] | None, Argument(metavar="[RUN]...")] = None,
    older_than: Annotated[
        float | None, Option(min=0, help="Ended runs that are this old.", metavar="DAYS")
    ] = None,
    conversations: Annotated[
        list[str] | None, Option("--conversation", help="Erase all of it.", metavar="ID")
    ] = None,
    force: Annotated[bool, Option("--force", help="Also runs that have not ended.")] = False,
    agent: Annotated[
        str | None,
        Option(help="For a conversation that its server holds too.", metavar="FILE.py:NAME"),
    ] = None,
    leave_on_server: Annotated[
        bool, Option("--leave-on-server", help="Erase such a conversation here alone.")
    ] = False,
    store: o.Store = None,
) -> int:
    if [bool(run_ids), older_than is not None, bool(conversations)].count(True) != 1:
        raise UsageError("Name the runs to delete, or pass either --older-than or --conversation.")
    if conversations:
        erase = partial(
            _conversations(store, agent).delete, force=force, leave_on_server=leave_on_server
        )
        return run_blocking(partial(_erase_all, erase, list(dict.fromkeys(conversations))))
    runs, status, count = existing_runs(store), 0, 0
    if older_than is not None:
        before = datetime.fromtimestamp(max(_DAY, time.time() - older_than * _DAY))
        old = runs.find_sync(updated_before=before, limit=None)
        run_ids = [run.run_id for run in old if force or run.kind == "final"]
    for run_id in dict.fromkeys(run_ids or ()):
        try:
            with hinting_at_conversation(store, run_id):
                is_deleted = runs.delete_sync(run_id, force=force)
            if is_deleted:
                count += 1
            elif older_than is None:
                outer = run_blocking(partial(existing_store(store).summary, run_id)).parent
                complain(f"error: Run {run_id!r} is an inner run. Delete its outer run, {outer!r}.")
                status = exit_status.OTHER
        except (UsageError, RunBusy) as error:
            complain(f"error: {error}")
            status = exit_status.OTHER
    complain(f"Deleted {count} run{'s' * (count != 1)}.")
    return status


def _conversations(store: str | None, agent: str | None) -> Conversations:
    if agent is None:
        return existing_conversations(store)
    built = Launch(agent=agent).build()
    own = None if store else built.runs.durable_store
    return built.with_store(own or existing_store(store)).conversations


async def _erase_all(erase: Callable[[str], Awaitable[None]], names: list[str]) -> int:
    async def try_to_erase(name: str) -> bool:
        try:
            await erase(name)
        except (UsageError, RunBusy, NotErased) as error:
            complain(f"error: {error}")
            return False
        return True

    # Together, so that a SQLite file is written anew only once.
    count = sum(await asyncio.gather(*map(try_to_erase, names)))
    complain(f"Erased {count} conversation{'s' * (count != 1)}.")
    return 0 if count == len(names) else exit_status.OTHER
