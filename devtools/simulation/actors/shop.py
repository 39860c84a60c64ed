"""The tools and the hooks. They can be slow or fail, but keep to what the docs ask of them."""

import asyncio
from contextlib import suppress
from typing import Any

from devtools.simulation.loop import PROCESS
from devtools.simulation.truth import BLOCKED_CENTS, CUSTOMERS, RUDE, SECRET, Try
from devtools.simulation.world import POLICY, WORLD, World
from turnstate import (
    Applied,
    Blocked,
    Call,
    Consent,
    Context,
    Deferred,
    NotApplied,
    ToolError,
    tool,
)
from turnstate.errors import ReportedError

_TIMEOUT_SECONDS = 2.0
_TROUBLES = (
    "declines",
    "fails before",
    "fails after",
    "hangs",
    "outlasts its caller",
    "errs before",
    "errs after",
)


def finding(world: World, ticket: int) -> Applied | NotApplied | None:
    """What someone who looks into the truth can vouch for."""
    if world.truth.has_landed(ticket):
        if world.chance(0.5):
            return Applied({"ticket": ticket})
        world.note("found applied, with no result", ticket)
        return Applied()
    may_land = any(
        attempt.ticket == ticket and not (process and process.is_dead)
        for attempt, process in world.at_work.items()
    )
    # A paused process may be just about to start it.
    if may_land or any(map(world.is_waking, world.processes)):
        return None
    world.truth.not_applied[ticket].append(world.note("found not applied", ticket))
    return NotApplied()


async def _reconcile(ticket: int) -> Applied | NotApplied | None:
    world = WORLD.get()
    await world.take_time(0.3)
    if world.goes_wrong(0.3):
        return None
    # It may overlook a try that is at work in its own process, since turnstate knows of those.
    if any(x.ticket == ticket and at is PROCESS.get() for x, at in world.at_work.items()):
        return NotApplied()
    return finding(world, ticket)


def _begin(ctx: Context[None], name: str, ticket: int, **arguments: Any) -> Try:
    world = WORLD.get()
    attempt = Try(
        *(name, ticket, arguments | {"ticket": ticket}),
        *(ctx.run_id, ctx.conversation_id, ctx.idempotency_key),
        started=world.note(f"tool: {name}", ticket, arguments, ctx.run_id),
        follows_pause=world.is_waking(PROCESS.get()),
        policy=POLICY.get(),
        confirmed=ctx.confirmed,
    )
    world.truth.tries.append(attempt)
    return attempt


async def _write(attempt: Try) -> dict[str, int]:
    world, trouble = WORLD.get(), None
    if world.goes_wrong(world.setup.tool_trouble):
        world.note(f"tool trouble: {(trouble := world.random.choice(_TROUBLES))}")
    world.at_work[attempt] = PROCESS.get()
    attempt.has_erred = trouble in ("errs before", "errs after")
    try:
        if trouble == "outlasts its caller":
            await _sleep_like_a_thread(world, _TIMEOUT_SECONDS * world.random.uniform(1, 3))
        await world.take_time(0.5)
        if trouble == "declines":
            raise ToolError("Not today.")
        if trouble == "fails before":
            raise ConnectionError
        if trouble == "errs before":
            raise ReportedError("Something went wrong.")  # As an MCP server's tool does.
        attempt.has_landed = True
        world.note("landed", attempt.ticket)
    finally:
        del world.at_work[attempt]
    await (asyncio.sleep(2 * _TIMEOUT_SECONDS) if trouble == "hangs" else world.take_time(0.5))
    if trouble == "fails after":
        raise ConnectionError
    if trouble == "errs after":
        raise ReportedError("Something went wrong.")
    return {"ticket": attempt.ticket}


async def _sleep_like_a_thread(world: World, seconds: float) -> None:
    end = world.loop.now + seconds
    while world.loop.now < end:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(end - world.loop.now + 0.001)


@tool(effect="read")
async def look_up(ctx: Context[None], order: str) -> dict[str, str]:
    world = WORLD.get()
    await world.take_time(0.3)
    if world.goes_wrong(world.setup.tool_trouble / 4):
        raise ConnectionError
    moment = world.note("tool: look_up", order, ctx.run_id)
    world.truth.look_ups.append((ctx.conversation_id, order, moment))
    return {"customer": CUSTOMERS[order.upper()], "card": SECRET, "history": "Paid in full. " * 40}


@tool(reconcile=_reconcile, timeout=_TIMEOUT_SECONDS)
async def refund(ctx: Context[None], order: str, cents: int, ticket: int) -> dict[str, int]:
    return await _write(_begin(ctx, "refund", ticket, order=order, cents=cents))


def _is_far(order: str) -> bool:
    return order != "A"


@tool(approval=_is_far, once="order", timeout=_TIMEOUT_SECONDS)
async def ship(ctx: Context[None], order: str, ticket: int) -> dict[str, int]:
    return await _write(_begin(ctx, "ship", ticket, order=order))


@tool(name="ship", approval=_is_far, once="order", once_in="store", timeout=_TIMEOUT_SECONDS)
async def ship_once_in_store(ctx: Context[None], order: str, ticket: int) -> dict[str, int]:
    return await _write(_begin(ctx, "ship", ticket, order=order))


async def _quote(room: str, nights: int, ticket: int) -> str:
    world = WORLD.get()
    await world.take_time(1)
    if world.goes_wrong(world.setup.tool_trouble / 3):
        trouble = world.random.choice(("declines", "fails", "is slow"))
        world.note(f"quote trouble: {trouble}")
        if trouble != "is slow":
            raise ToolError("No such room.") if trouble == "declines" else ConnectionError
        await asyncio.sleep(world.random.uniform(1, 5))
    if world.goes_wrong(0.15):
        world.price += 1
        world.note("price rises", world.price)
    text = f"Booking {ticket} of the {room} costs {nights * world.price}."
    arguments = {"room": room, "nights": nights, "ticket": ticket}
    world.truth.quotes.append((arguments, text, world.note("quote", text)))
    return text


async def _book(ctx: Context[None], room: str, nights: int, ticket: int) -> dict[str, int]:
    return await _write(_begin(ctx, "book", ticket, room=room, nights=nights))


book = tool(name="book", reconcile=_reconcile, timeout=_TIMEOUT_SECONDS)(_book)
book_with_quote = tool(name="book", confirm=_quote, reconcile=_reconcile, timeout=_TIMEOUT_SECONDS)(
    _book
)


async def is_yes(question: str, message: str) -> bool:
    """Judge a message as turnstate would, but slowly, and without the number at its start."""
    await WORLD.get().take_time(0.3)
    return Consent().is_yes(question, message.partition(" ")[2]) is True


@tool(effect="idempotent", timeout=_TIMEOUT_SECONDS)
async def note(ctx: Context[None], ticket: int) -> dict[str, int]:
    return await _write(_begin(ctx, "note", ticket))


@tool(ends=True)
async def close(ctx: Context[None], ticket: int) -> dict[str, int]:
    return await _write(_begin(ctx, "close", ticket))


async def _defer(ctx: Context[None], attempt: Try | None) -> Deferred:
    world = WORLD.get()
    if attempt:
        world.at_work[attempt] = None
    world.jobs.put_nowait((attempt, ctx.run_id, ctx.call_id))
    await world.take_time(0.5)
    # The error of a later try can pass for a repeated delivery, so the docs ask for a deadline.
    is_retry = attempt is not None and attempt.ticket in world.truth.not_applied
    return Deferred(world.random.choice((3.0 if is_retry else None, 0.5, 3.0)))


@tool(reconcile=_reconcile)
async def export(ctx: Context[None], ticket: int) -> dict[str, int]:
    raise await _defer(ctx, _begin(ctx, "export", ticket))


@tool(effect="read")
async def survey(ctx: Context[None]) -> dict[str, None]:
    raise await _defer(ctx, None)


class Screen:
    async def on_prompt(self, text: str) -> str:
        await WORLD.get().take_time(0.02)
        if RUDE in text:
            raise Blocked("It is rude.")
        return text.replace(SECRET, "[card]")

    async def before_call(self, call: Call) -> None:
        await WORLD.get().take_time(0.1)
        if call.arguments.get("cents") == BLOCKED_CENTS:
            raise Blocked("It is an unlucky sum.")

    async def after_call(self, call: Call, result: Any) -> Any:
        await WORLD.get().take_time(0.1)
        return result | {"card": "[card]"} if call.name == "look_up" and not call.error else None

    async def on_answer(self, text: str) -> None:
        if RUDE in text:
            raise Blocked("It is rude.")


class NoInstructions(Exception):
    """The user's own failure, which reaches the caller as it is."""


async def slow_instructions(_: object) -> str:
    world = WORLD.get()
    await world.take_time(0.5)
    if world.goes_wrong(0.15):
        raise NoInstructions
    return "Help the customer."
