"""Leave a message with a run, in whichever process that is."""

import time
import uuid
from contextlib import suppress
from functools import partial
from typing import Any

from turnstate.conversation.opening import Opening
from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import Blocked, RunBusy, UnknownRun, UsageError
from turnstate.journal.call_events import block_in
from turnstate.journal.records import MessageReceived
from turnstate.run.folding import fold
from turnstate.run.line import TAKEN_IN, WITHDRAWN
from turnstate.run.requirements import require_same_agent, require_same_hooks
from turnstate.run.state import Run
from turnstate.store.base import Store
from turnstate.store.line import Activities
from turnstate.store.refusals import unknown_run
from turnstate.tools.declare import context_of
from turnstate.tools.hooks import on_prompt


async def send(
    runtime: Runtime, run_id: str, opening: Opening, message_id: str | None, deps: Any
) -> str:
    """Store the message in the inbox, and return the id that it has in transcripts."""
    run = await _receiver(runtime.store, run_id)
    if run.start.parent:
        raise UsageError(f"Run {run.id!r} is part of {run.start.parent!r}. Send it to that one.")
    require_same_agent(runtime.plan, run)
    require_same_hooks(runtime.plan, run)
    if run.is_in_line:
        raise RunBusy(
            f"Run {run.id!r} has not begun. Send the text as the conversation's next message."
        )
    run.ledger = await runtime.store.ledger(run.start)
    opening = await on_prompt(runtime.plan, opening, context_of(runtime.plan, run, None, deps))
    if block := block_in(opening.verdicts):
        raise Blocked(block.reason) from block.exception
    name = f"{run.id}+{message_id or uuid.uuid4().hex[:12]}"
    message = MessageReceived(name, time.time(), list(opening.parts), opening.verdicts)
    await runtime.store.post(run.id, name, message, run.start.at)
    if message_id:
        await _require_same_text(runtime.store, run, message)
    return name


async def _require_same_text(store: Store, run: Run, message: MessageReceived) -> None:
    # The inbox first, since a message moves from there into the journal.
    waiting = (await store.inbox(run.id)).values()
    stored = [*waiting, *run.journal]
    with suppress(UnknownRun):  # The run has been deleted or forgotten since.
        stored += await store.read_after(run)
    for first in (x for x in stored if isinstance(x, MessageReceived) and x.id == message.id):
        if first.parts != message.parts:
            raise UsageError("That message_id was sent with another text. Choose a new one.")


async def _receiver(store: Store, run_id: str) -> Run:
    """Return the run once it is admitted or queued. Until then it may yet be withdrawn."""
    await presence_in(store).until_stored(run_id)
    while True:
        summary = await store.summary(run_id)
        run = fold(await store.read(run_id := summary.receiver or run_id))
        if run.state == WITHDRAWN:
            raise unknown_run(run_id)
        is_undecided = run.awaits_turn and run.state == "ready" and summary.has_owner
        if is_undecided and not presence_in(store).is_held_up(run_id):
            await store.until(summary.conversation_id, partial(_has_moved, run))
        elif run.state != TAKEN_IN:
            return run


def _has_moved(run: Run, activities: Activities) -> bool:
    return not activities.has_owner(run.id) or activities[run.id].length != len(run.journal)
