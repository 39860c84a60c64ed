"""Begin a run's journal, unless this very run exists already."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from turnstate.conversation.opening import (
    Opening,
    has_same_words,
    part_of,
    require_continuable,
    require_final,
    require_same_conversation,
    require_same_sender,
    start_record,
    with_own_copy,
)
from turnstate.conversation.redoing import (
    NotRedoable,
    Redo,
    as_redo,
    goes_on_from,
    require_redoable,
)
from turnstate.driver.hand_over import HandOver
from turnstate.driver.runtime import Runtime
from turnstate.errors import ConversationBlocked, RunBusy, UnknownRun, UsageError
from turnstate.journal.call_events import AWAITING_A_PERSON, block_in, have_changed
from turnstate.journal.records import Started, StopTrigger
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.run import effects as fx
from turnstate.run.folding import fold
from turnstate.run.line import SET_ASIDE, WITHDRAWN
from turnstate.run.plan import Plan
from turnstate.run.retries import tries_of
from turnstate.run.state import Run
from turnstate.store.base import Lease, Store, latest_step
from turnstate.task.given import require_declared
from turnstate.tools.declare import Context
from turnstate.tools.hooks import on_prompt

After = Outcome[Any] | str | None


@dataclass(frozen=True)
class RunRequest:
    """A caller's wish for a new run."""

    opening: Opening
    run_id: str | None = None
    after: After = None
    redo: Redo | None = None
    """How it answers the last message of a named conversation again, whose run is `after`."""

    @property
    def after_id(self) -> str | None:
        return self.after.run_id if isinstance(self.after, Outcome) else self.after


@dataclass(frozen=True)
class Parent:
    """What an inner run has of the run that started it."""

    start: Started
    lease: Lease
    order: fx.Delegate
    stopped: "asyncio.Future[StopTrigger]"
    hand_over: HandOver
    tasks: tuple[str, ...]
    drops_files: bool


async def is_repeat(
    runtime: Runtime, request: RunRequest, deps: Any, parent: Parent | None = None
) -> bool:
    """Return whether this very request was made before. Another run under its id raises."""
    if request.run_id is None:
        return False
    try:
        journal = await runtime.store.read(request.run_id)
    except UnknownRun:
        return False
    if (ending := latest_step(journal)) and ending.dest == WITHDRAWN:
        return False
    start = fold(journal[:1]).start
    parent_id = parent.start.run_id if parent else None
    after = request.after_id
    if request.after is not None and start.inherited and start.inherited.after != after:
        with suppress(UsageError, RunBusy):  # A blocked run stands for the one before it.
            after = (await _read(runtime.store, request.after)).id
    require_same_sender(start, request.opening, after, parent_id)
    if not await says_the_same(runtime.plan, start, request.opening, deps):
        raise UsageError(
            f"Run {start.run_id!r} exists with another prompt or history=, as any hooks leave "
            "them. Choose a new run_id, and pass after= to continue its conversation."
        )
    return True


async def says_the_same(plan: Plan, start: Started, opening: Opening, deps: Any) -> bool:
    """Compare an opening's words with those that a run was stored with.

    What a hook has replaced is gone, and a digest of it would give a short secret away. So the
    hooks are asked again. A run that they blocked has no words, and no answer to give away.
    """
    if start.is_blocked or has_same_words(start, opening):
        return True
    if not have_changed(start.verdicts):
        return False
    context = Context(deps, start.run_id, "", "", start.conversation_id)
    hooked = await on_prompt(plan, opening, context)
    if (block := block_in(hooked.verdicts)) and block.exception:
        # To call it another prompt would have the sender ask twice, under a new id.
        raise RunBusy(
            f"Run {start.run_id!r} exists, and this prompt could not be compared with its own. "
            f"{block.reason} Try again with the same run_id."
        )
    return has_same_words(start, hooked)


async def create(
    runtime: Runtime,
    plan: Plan,
    request: RunRequest,
    lease: Lease,
    *,
    deps: Any,
    has_deps: bool | None,
    parent: Parent | None,
    supersede: Callable[[str, str], Awaitable[Run]],
) -> Started | None:
    """Store a new run. Return None if another caller was quicker with this very run.

    `has_deps` is None for a run that someone else will drive.
    """
    runtime.require_sound()
    store, opening, after = runtime.store, request.opening, request.after
    if parent is None and (opening.parts or opening.given is not None or after is None):
        policies = filter(None, (agent.plan.policy for _, agent in runtime.at_each_depth()))
        require_declared(opening.given or {}, [x for policy in policies for x in policy.files])
    earlier = None if after is None else await _read(store, after)
    conversation = earlier.start.conversation_id if earlier else opening.conversation or ""
    context = Context(deps, lease.run_id, "", "", conversation)
    hooked = opening = await on_prompt(plan, opening, context)
    has_prompt, is_blocked = bool(request.opening.parts), bool(block_in(opening.verdicts))
    if earlier and request.redo == "retry":
        # A hook may hold a quota or a ban, which a retry must not get past.
        first = Opening(tries_of(earlier)[0].start.parts)
        hooked = await on_prompt(plan, first, context)
    if request.redo and block_in(hooked.verdicts):
        raise NotRedoable("The message was blocked, so the chat stays as it was.")
    if earlier:
        if not has_prompt:
            earlier.ledger = (await store.ledger(earlier.start)).with_missing(earlier.ledger)
        require_same_conversation(earlier, opening)
        require_continuable(plan, earlier, has_prompt=has_prompt)
        if has_deps is False and not has_prompt:
            runtime.require_deps(earlier)
        # A blocked prompt leaves an approval open. But it may have been the user's no.
        if earlier.state in (["awaiting_confirmation"] if is_blocked else AWAITING_A_PERSON):
            await _require_nothing_queued(store, earlier)
            await _require_redoable(store, earlier, request.redo)
            require_final(earlier := await supersede(earlier.id, earlier.state))
        # Only now that the run has ended can it write no more.
        await _require_redoable(store, earlier, request.redo)
    # A blocked message must not steer, nor take anything's place.
    if is_blocked and opening.if_busy:
        opening = replace(opening, if_busy="wait")
    start = start_record(
        plan,
        opening,
        earlier and goes_on_from(earlier, request.redo),
        run_id=lease.run_id,
        nonce=uuid.uuid4().hex,
        at=time.time(),
        has_deps=bool(has_deps),
    )
    start = replace(start, label=runtime.launch_id)
    if earlier and request.redo:
        start = as_redo(start, earlier, request.redo)
    if parent:
        lease.outer = parent.lease
        start = replace(start, parent=parent.start.run_id, parent_call=str(parent.order.call.ref))
        start = replace(part_of(start, parent.start), given=parent.start.given)
    is_named = request.run_id is not None
    try:
        stored = await store.create(lease, start, is_named=is_named)
    except UnknownRun:
        if not isinstance(after, Outcome):
            raise
        stored = await store.create(lease, with_own_copy(start), is_named=is_named)
    if stored is None:
        await is_repeat(runtime, request, deps, parent)
    return stored


async def _require_redoable(store: Store, latest: Run, redo: Redo | None) -> None:
    if redo:
        require_redoable(latest, await store.ledger(latest.start), redo)


async def _require_nothing_queued(store: Store, waiting: Run) -> None:
    """Refuse to deny a run's calls for a new run that would only be a branch."""
    conversation = waiting.start.conversation_id
    if waiting.id in [run.run_id for run in (await store.activities(conversation)).line[:-1]]:
        raise ConversationBlocked(
            f"Messages are queued behind run {waiting.id!r}. To deny its calls and go on, pass "
            f'conversation={conversation!r} and if_busy="replace".',
            waiting.id,
        )


async def _read(store: Store, after: Outcome[Any] | str) -> Run:
    """Return the run to continue from. An outcome that has not ended is read afresh."""
    if isinstance(after, str):
        run = fold(await store.read(after))
    elif (run := run_of(after)).kind != "final":
        nonce, run = run.start.nonce, fold(await store.read(run.id))
        if run.start.nonce != nonce:
            raise UnknownRun(f"The run {run.id!r} in this agent's store is not that of after=.")
    if run.state in SET_ASIDE:
        raise UsageError(f"The message {run.id!r} is {run.state}, so no run can go on from it.")
    if run.start.is_blocked and run.inherited.after and run.earlier is None:
        return await _read(store, run.inherited.after)  # That one was waiting at the time.
    if run.awaits_turn and run.kind == "final" and run.start.if_busy:
        return fold(run.journal, await store.earlier(run.id))
    return run
