"""One caller's turn at a run: get hold of it, drive it, and let go."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from turnstate.driver.effects import Effects, Inbox
from turnstate.driver.loop import drive
from turnstate.errors import RunBusy, UnknownRun, UsageError
from turnstate.observe.viewer import Viewer
from turnstate.protocols.values import clean_text
from turnstate.run import events as e
from turnstate.run.conversation import require_same_protocol, start_record
from turnstate.run.outcome import Outcome
from turnstate.run.plan import Plan
from turnstate.run.records import CallNoted
from turnstate.run.state import Run, fold
from turnstate.store.base import Lease, Store
from turnstate.tools.runner import ToolRunner
from turnstate.transport.endpoint import Endpoint

T = TypeVar("T")

# asyncio holds tasks weakly, and a run that winds down may have no caller left.
_live_tasks: set[asyncio.Task[Any]] = set()


@dataclass(frozen=True)
class Runtime:
    """What all runs of one agent share."""

    plan: Plan
    endpoint: Endpoint
    store: Store
    tools: ToolRunner

    @cached_property
    def plan_for_imitation(self) -> Plan:
        return replace(self.plan, is_imitation=True)


class Session:
    def __init__(self, runtime: Runtime, deps: Any, viewer: Viewer | None = None) -> None:
        self._runtime, self._deps, self._viewer = runtime, deps, viewer
        self._store = runtime.store
        self._inbox = Inbox()

    async def guarded(self, work: Callable[[], Awaitable[T]]) -> T:
        """Turn the caller's cancellation into an event, so that the run ends on a true record."""
        task = asyncio.ensure_future(work())
        _live_tasks.add(task)
        task.add_done_callback(_live_tasks.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._inbox.put_nowait(e.Stop("cancel"))
            await asyncio.wait([task])
            raise

    async def start(
        self, prompt: str | None, run_id: str | None, after: Outcome[Any] | str | None
    ) -> Run:
        if run_id is None or not await self._exists(run_id):
            earlier = None if after is None else await self._ended(after)
            nonce = uuid.uuid4().hex
            start = start_record(
                self._runtime.plan,
                prompt,
                earlier,
                run_id=run_id or f"run-{uuid.uuid4().hex[:16]}",
                nonce=nonce,
                at=time.time(),
            )
            if lease := await self._store.create(start, is_named=run_id is not None):
                return await self._drive(fold([start]), lease, lambda _: e.Begin())
            run_id = start.run_id
        start = fold((await self._store.read(run_id))[:1]).start
        after_id = after.run_id if isinstance(after, Outcome) else after
        if (start.prompt, start.after) != (prompt and clean_text(prompt), after_id):
            raise UsageError(
                f"Run {run_id!r} exists with another prompt or another after=. Choose a new "
                "run_id, and pass after= to continue its conversation."
            )
        return await self.resume(run_id, {})

    async def resume(self, run_id: str, decisions: Mapping[str, CallNoted]) -> Run:
        lease, records = await self._store.claim(run_id)
        late_news = self._runtime.tools.late_news
        return await self._drive(
            fold(records), lease, lambda run: e.Resume(decisions, late_news(run))
        )

    async def _exists(self, run_id: str) -> bool:
        try:
            await self._store.read(run_id)
        except UnknownRun:
            return False
        return True

    async def _ended(self, after: Outcome[Any] | str) -> Run:
        """The run to continue from. An outcome in a waiting state may be out of date."""
        if isinstance(after, Outcome):
            run = fold(after.journal)
            after = after.run_id
            if run.kind != "final":
                run = fold(await self._store.read(after))
        else:
            run = fold(await self._store.read(after))
        require_same_protocol(self._runtime.plan, run)
        if run.state == "awaiting_approval":
            lease, records = await self._store.claim(after)
            closer = Session(self._runtime, None)
            run = await closer._drive(fold(records), lease, _superseding)
        _require_final(run)
        return run

    async def _drive(self, run: Run, lease: Lease, first_event: Callable[[Run], e.Event]) -> Run:
        from turnstate.transport.client import ModelClient

        runtime = self._runtime
        try:
            require_same_protocol(runtime.plan, run)
            connection = await ModelClient.connect(runtime.endpoint)
            is_imitation = getattr(connection, "is_imitation", False)
            plan = runtime.plan_for_imitation if is_imitation else runtime.plan
            model = ModelClient(plan, connection)
            model.on_chunk = self._viewer.show_chunk if self._viewer else None
            await drive(
                plan,
                run,
                first_event(run),
                store=self._store,
                lease=lease,
                effects=Effects(plan, run, self._inbox, model, runtime.tools, self._deps),
                viewer=self._viewer,
            )
        finally:
            await self._store.release(lease)
        return run


def _superseding(run: Run) -> e.Event:
    if run.state != "awaiting_approval":
        _require_final(run)
    return e.Supersede()


def _require_final(run: Run) -> None:
    if run.state == "unknown_effect":
        raise UsageError(
            f"Run {run.id!r} has a call whose effect is not known, so its conversation cannot go "
            "on. Settle the call first, with resume(settle=...)."
        )
    if run.kind != "final":
        raise RunBusy(f"Run {run.id!r} has not ended. Wait for it, or resume it if it crashed.")
