"""Leave a message with a run, in whichever process that is."""

import asyncio
import time
import uuid
from typing import Any

from turnstate.conversation.opening import Opening
from turnstate.driver.owner import POLL_SECONDS
from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import Blocked, HandedOver, RunBusy, UsageError
from turnstate.journal.records import Heard
from turnstate.store.summaries import RunSummary
from turnstate.tools.declare import Context
from turnstate.tools.hooks import on_prompt


async def send(
    runtime: Runtime, run_id: str, opening: Opening, message_id: str | None, deps: Any
) -> str:
    """Returns the id that the message has in transcripts."""
    run = await _receiver(runtime, run_id)
    if run.agent != runtime.plan.agent:
        raise UsageError(f"Run {run.run_id!r} belongs to another agent, {run.agent!r}. Use that.")
    if run.state == "queued":
        raise RunBusy(
            f"Run {run.run_id!r} has not begun. Send the text as the conversation's next message."
        )
    context = Context(deps, run.run_id, "", "", run.conversation_id)
    passage = await on_prompt(runtime.plan, opening.parts, context)
    if block := passage.block:
        raise Blocked(block.reason) from block.exception
    name = f"{run.run_id}+{message_id or uuid.uuid4().hex[:12]}"
    message = Heard(name, time.time(), passage.value, passage.verdicts)
    await runtime.store.post(run.run_id, name, message)
    return name


async def _receiver(runtime: Runtime, run_id: str) -> RunSummary:
    presence = presence_in(runtime.store)
    while presence.preparing(run_id) and not presence.is_held_up(run_id):
        await asyncio.sleep(POLL_SECONDS)
    try:
        return await runtime.store.summary(run_id)
    except HandedOver as message:
        return await runtime.store.summary(message.receiver)
