"""`turnstate delete`."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.launch import LaunchOptions
from turnstate.cli.progress_bar import progress_bar
from turnstate.cli.stores import existing_store, hinting_at_conversation
from turnstate.cli.streams import counted, print_err
from turnstate.conversation.names import checked_run_id
from turnstate.conversations import Conversations, erase_all
from turnstate.errors import RunBusy, TurnstateError, UnknownConversation, UsageError
from turnstate.runs import Runs
from turnstate.store.base import Store
from turnstate.support.blocking import run_blocking
from turnstate.support.progress import report_progress, with_progress

_DAY = 86_400
_Erase = Callable[..., Awaitable[dict[str, TurnstateError]]]


def delete(
    run_ids: Annotated[
        list[str] | None, Argument(metavar="RUN", help="As `runs` lists it.")
    ] = None,
    older_than: Annotated[
        float | None, Option(min=0, help="Erase conversations idle this long.", metavar="DAYS")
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
    if run_ids:
        return _until_interrupted(partial(_delete_runs, store, list(dict.fromkeys(run_ids)), force))
    opened, reaching = _conversations(store, agent)
    erase = partial(erase_all, reaching, force=force, leave_on_server=leave_on_server)
    if older_than is not None:
        return _until_interrupted(partial(_erase_idle, erase, Runs(opened), older_than, force))
    names = list(dict.fromkeys(conversations or ()))
    return _until_interrupted(partial(_erase_named, erase, names))


def _until_interrupted(work: Callable[[], Coroutine[Any, Any, int]]) -> int:
    try:
        return run_blocking(work)
    except KeyboardInterrupt:
        print_err("Interrupted. Some may be gone already. Run the command again to finish.")
        raise


def _conversations(store: str | None, agent: str | None) -> tuple[Store, Conversations]:
    if agent is None:
        return (opened := existing_store(store)), Conversations(opened)
    built = LaunchOptions(agent=agent).build()
    own = None if store else built.runs.durable_store
    opened = own or existing_store(store)
    return opened, built.with_store(opened).conversations


async def _delete_runs(source: str | None, run_ids: list[str], force: bool) -> int:
    store = existing_store(source)
    runs, deleted = Runs(store), Counter[str]()
    with progress_bar():
        for run_id in with_progress("Deleting", run_ids):
            try:
                with hinting_at_conversation(source, run_id):
                    summary = await store.summary(checked_run_id(run_id))
                if await runs.delete(run_id, force=force):
                    deleted[summary.conversation_id] += 1
                else:
                    print_err(
                        f"error: Run {run_id!r} is an inner run. Delete its outer run, "
                        f"{summary.parent!r}."
                    )
            except (UsageError, RunBusy) as error:
                print_err(f"error: {error}")
        report_progress("Wiping what was deleted")
        await store.scrub()
    print_err(f"Deleted {counted(deleted.total(), 'run')}.")
    for name in deleted:
        if await store.left_on_servers(name):
            print_err(f"A server still holds conversation {name!r}. Erase it with --conversation.")
        elif await runs.find(conversation=name, limit=1):
            print_err(
                f"What was said may stay in the history of conversation {name!r}. Erase it with "
                "--conversation."
            )
    return 0 if deleted.total() == len(run_ids) else exit_status.OTHER


async def _erase_named(erase: _Erase, names: list[str]) -> int:
    with progress_bar():
        refusals = await erase(names)
    for error in refusals.values():
        print_err(f"error: {error}")
    print_err(f"Erased {counted(len(names) - len(refusals), 'conversation')}.")
    return exit_status.OTHER if refusals else 0


async def _erase_idle(erase: _Erase, runs: Runs, days: float, force: bool) -> int:
    """Erase whole conversations, since an old run stays in the history of any later one."""
    since = max(_DAY, time.time() - days * _DAY)
    with progress_bar():
        report_progress("Finding old runs")
        found = await runs.find(updated_before=datetime.fromtimestamp(since, UTC), limit=None)
    outer = [run for run in found if run.parent is None]
    old = Counter(run.conversation_id for run in outer)
    kept = {run.conversation_id for run in outer if run.kind != "final" and not force}
    names = [name for name in old if name not in kept]
    with progress_bar():
        refusals, status = await erase(names, idle_since=since), 0
    for name, error in refusals.items():
        if isinstance(error, RunBusy):
            kept.add(name)
        elif not isinstance(error, UnknownConversation):
            print_err(f"error: {error}")
            status = exit_status.OTHER
    erased = [name for name in names if name not in refusals]
    print_err(
        f"Erased {counted(len(erased), 'conversation')}, "
        f"with {counted(sum(old[name] for name in erased), 'run')}."
    )
    if kept:
        print_err(
            f"Kept {counted(sum(old[name] for name in kept), 'old run')} of "
            f"{counted(len(kept), 'conversation')} with a later run, or one that has not ended."
        )
    return status
