"""A store on a SQL database. Its I/O runs in threads, and so serves any event loop."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

from turnstate.errors import RunBusy, StoreError, UnknownRun, UsageError
from turnstate.journal.ledger import Ledger
from turnstate.journal.records import Letter, OpenedOnServer, Record, Started
from turnstate.machine.graph import StepCounts
from turnstate.run.line import LineMessage, Verdict
from turnstate.run.state import Run
from turnstate.store.base import EarlierKeys, Lease, Posting, Store, StoredConversation
from turnstate.store.chores import Chores
from turnstate.store.commits import Commits
from turnstate.store.database import PATIENCE_SECONDS, Database, Execute
from turnstate.store.line import Activities
from turnstate.store.refusals import busy
from turnstate.store.renewer import LeaseRenewer, beat_seconds
from turnstate.store.run_cache import RunCache
from turnstate.store.statements import (
    deletion,
    inboxes,
    journals,
    ledgers,
    lineage,
    lines,
    listing,
    runs,
    steps,
)
from turnstate.store.summaries import ConversationSummary, Query, RunSummary
from turnstate.store.watcher import Watcher
from turnstate.support.forks import PerProcess
from turnstate.support.logs import logged, warn
from turnstate.support.progress import report_progress
from turnstate.support.threads import Threads

T = TypeVar("T")

# Enough to replace a dead connection. The renewer sees to a release that takes longer.
_RELEASE_SECONDS = 0.5
_BEATS_TO_LISTEN = 3


class _Process:
    """What cannot cross a fork."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.renewer = LeaseRenewer(database)
        self.watcher = Watcher(database)
        self.cache = RunCache()
        self.counted: list[steps.Period] = []
        self.threads = Threads("turnstate-store", database.threads)
        self.commits = Commits(database, self.threads)


class SqlStore(Store):
    def __init__(self, make_database: Callable[[], Database]) -> None:
        self._make_database = make_database
        self._processes = PerProcess(lambda: _Process(make_database()))
        self._processes.get()  # A malformed URL is refused now.

    @property
    def _process(self) -> _Process:
        return self._processes.get()

    @property
    def location(self) -> str:
        return self._process.database.location

    async def count_steps(self) -> StepCounts:
        # In many short transactions, so that the store's other work goes on meanwhile.
        known, periods = iter(self._process.counted), list[steps.Period]()
        counts, after = StepCounts(), -math.inf
        done, total = 0, await self._run(steps.count_runs, writes=False)
        while period := await self._run(steps.count_period, after, next(known, None), writes=False):
            periods.append(period)
            counts.update(period.counts)
            after, done = period.until, done + period.runs
            report_progress("Counting", done, total)
        self._process.counted = steps.worth_keeping(periods)
        return counts

    def chores(self, agent: str) -> Chores:
        def glance(sql: str, *values: object) -> Awaitable[Sequence[Any]]:
            return self._in_thread(partial(self._process.database.glance, sql, *values))

        def write(sql: str, *values: object) -> Awaitable[Sequence[Any]]:
            return self._process.commits.write(lambda execute: execute(sql, *values))

        return Chores(agent, glance, write)

    async def has_write_in_doubt(self, conversation: str) -> bool:
        return await self._run(ledgers.has_write_in_doubt, conversation, writes=False)

    def _in_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._process.threads, work)

    def _run(self, work: Callable[..., T], *arguments: Any, **options: Any) -> "asyncio.Future[T]":
        return self._in_thread(partial(self._process.database.run, work, *arguments, **options))

    async def _acquire(
        self,
        run: Callable[..., Awaitable[Any]],
        work: Callable[..., T],
        lease: Lease,
        *arguments: Any,
    ) -> T:
        renewer = self._process.renewer
        if renewer.unreleased:
            with logged("run_not_released", StoreError):
                await self._in_thread(renewer.release_overdue)
        try:
            acquired: T = await run(work, lease, *arguments)
        except (StoreError, asyncio.CancelledError):
            # The commit may have landed all the same, and would block the run for a whole lease.
            if self._process.database.was_reached:
                renewer.keep(lease, renewer.unreleased)
            raise
        if acquired:
            renewer.keep(lease, renewer.owned)
        return acquired

    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> Started | None:
        stored = await self._acquire(self._process.commits.write, runs.create, lease, start)
        if stored and lease.arrival:
            self._tell_owners(lease.arrival.stops)
        return stored

    async def claim(self, lease: Lease) -> list[Record]:
        # Alone, since it fills the cache with what it reads, which a group might yet roll back.
        return await self._acquire(self._run, runs.claim, lease, self._process.cache)

    async def append(
        self, lease: Lease, sequence: int, records: Sequence[Record], posting: Posting | None = None
    ) -> None:
        process = self._process
        appended = await process.commits.write(runs.append, lease, sequence, records, posting)
        if posting and posting.ledger.length > posting.seen:
            process.cache.keep_ledger(posting.conversation, posting.ledger, appended.characters)
        if appended.is_stop_wanted:
            lease.note_stop()
        process.watcher.note_change(lease.conversation)

    async def confirm(self, lease: Lease) -> None:
        if lease.age < lease.seconds / 2:
            return
        renew = partial(self._process.renewer.renew, [lease], [], PATIENCE_SECONDS)
        if lease not in await self._in_thread(renew):
            raise busy(lease.run_id)

    async def ledger(self, start: Started) -> Ledger:
        cache = self._process.cache
        return await self._run(ledgers.read, cache, start.conversation_id, writes=False)

    async def amend(self, start: Started, posting: Posting) -> None:
        await self._run(ledgers.amend, posting)

    async def is_driven(self, start: Started, run_id: str) -> bool:
        try:
            return (await self.summary(run_id)).has_owner
        except UnknownRun:
            return False

    async def ledgers_without_keys(self, tool: str, form: str) -> dict[str, Ledger]:
        return await self._run(ledgers.without_keys, tool, form, writes=False)

    async def add_keys(self, keys: EarlierKeys) -> None:
        await self._run(ledgers.add_keys, keys)

    async def activities(self, conversation: str) -> Activities:
        return await self._run(listing.activities, conversation, writes=False)

    def until(
        self, conversation: str, is_awaited: Callable[[Activities], bool]
    ) -> asyncio.Future[Activities]:
        return self._process.watcher.until(conversation, is_awaited)

    async def earlier(self, run_id: str) -> Run | None:
        return await self._run(lineage.earlier, self._process.cache, run_id, writes=False)

    async def earlier_and_ledger(self, start: Started) -> tuple[Run | None, Ledger]:
        cache = self._process.cache

        def read_both(execute: Execute) -> tuple[Run | None, Ledger]:
            read_ledger = ledgers.ask(execute, cache, start.conversation_id)
            return lineage.earlier(execute, cache, start.run_id), read_ledger()

        return await self._run(read_both, writes=False)

    async def look(self, lease: Lease, message: LineMessage, trigger: str) -> Verdict:
        verdict = await self._process.commits.write(runs.look, lease, message, trigger)
        self._tell_owners(verdict.stops)
        return verdict

    async def post(
        self, run_id: str, letter_id: str, letter: Letter, started_at: float | None = None
    ) -> None:
        await self._run(inboxes.post, run_id, letter_id, letter, started_at)

    async def inbox(self, run_id: str) -> dict[str, Letter]:
        return await self._run(inboxes.read, run_id, writes=False)

    async def discard(self, letter_id: str) -> None:
        await self._run(inboxes.discard, letter_id)

    async def release(self, lease: Lease, *, is_tool_at_work: bool = False) -> None:
        renewer = self._process.renewer
        lease.is_given_up = True
        renewer.owned.discard(lease)
        if is_tool_at_work:
            renewer.keep(lease, renewer.at_work)
        try:
            await self._process.commits.write(
                runs.release, lease, is_tool_at_work, patience=_RELEASE_SECONDS
            )
        except StoreError as error:
            warn("run_not_released", error, run_id=lease.run_id)
            renewer.keep(lease, renewer.unreleased)
        self._process.watcher.note_change(lease.conversation)

    async def listen_for_tool(self, lease: Lease) -> None:
        if lease.follows_silence and not lease.finds_tool_at_work:
            await asyncio.sleep(_BEATS_TO_LISTEN * beat_seconds(lease))
            lease.finds_tool_at_work = (await self.summary(lease.run_id)).is_tool_at_work

    async def end_work(self, lease: Lease) -> None:
        self._process.renewer.at_work.discard(lease)
        # Unrenewed, the mark lapses by itself.
        with logged("end_of_work_not_recorded", StoreError, run_id=lease.run_id):
            await self._run(runs.end_work, lease, patience=_RELEASE_SECONDS)

    async def ask_to_stop(self, run_id: str) -> None:
        self._tell_owners(await self._run(lines.ask_to_stop, run_id))

    def _tell_owners(self, stopped: Collection[str]) -> None:
        for lease in list(self._process.renewer.owned) if stopped else ():
            if lease.run_id in stopped:
                lease.note_stop()

    async def read(self, run_id: str) -> list[Record]:
        return await self._run(lineage.read, self._process.cache, run_id, writes=False)

    async def read_after(self, known: Run) -> list[Record]:
        start, length = known.start, len(known.journal)
        return await self._run(lineage.read_after, self._process.cache, start, length, writes=False)

    async def summary(self, run_id: str) -> RunSummary:
        return await self._run(listing.summary, run_id, writes=False)

    async def has_any(self, *run_ids: str) -> bool:
        return bool(await self._run(journals.versions_of, run_ids, writes=False))

    async def find(self, query: Query) -> list[RunSummary]:
        return await self._run(listing.find, query, writes=False)

    async def _delete(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do work that deletes, whole or not at all."""
        earlier = deletion.EarlierTry()

        def marked(execute: Execute) -> T | RunBusy | UsageError:
            execute("SAVEPOINT deletion")
            try:
                result = work(execute, *arguments, earlier)
            except (RunBusy, UsageError) as refusal:
                execute("ROLLBACK TO SAVEPOINT deletion")
                return refusal  # Raised here, it would undo all that shares the commit.
            self._process.database.note_deletion(execute)
            return result

        result = await self._process.commits.write(marked)
        if isinstance(result, RunBusy | UsageError):
            raise result
        return result

    async def delete(self, run_id: str, *, force: bool) -> bool:
        if is_deleted := await self._delete(deletion.delete_run, run_id, force):
            self._process.cache.clear()
            self._process.watcher.note_change()
            with logged("deleted_rows_not_scrubbed", StoreError):
                await self._process.database.empty_log()
        return is_deleted

    async def find_conversations(self, query: Query) -> list[ConversationSummary]:
        return await self._run(listing.find_conversations, query, writes=False)

    async def read_conversation(
        self, conversation: str, last: int | None = None
    ) -> StoredConversation:
        cache = self._process.cache
        return await self._run(lineage.read_conversation, cache, conversation, last, writes=False)

    async def delete_conversation(
        self,
        conversation: str,
        *,
        force: bool,
        gone: Collection[OpenedOnServer],
        idle_since: float | None = None,
    ) -> list[OpenedOnServer]:
        erase = deletion.delete_conversation
        if not (left := await self._delete(erase, conversation, force, gone, idle_since)):
            self._process.cache.clear()
        return left

    async def left_on_servers(self, conversation: str) -> list[OpenedOnServer]:
        return await self._run(deletion.on_servers, conversation, writes=False)

    async def scrub(self) -> None:
        await self._process.database.scrub()
