"""A refund chat: questions, streamed previews, an approval, and a ledger that is paid once.

    TURNSTATE_MODEL=ollama:qwen3:8b uvicorn --factory examples.refund_service:create_app

The chats, and whose they are, live in turnstate's store. The ledger is the shop's own.

It has no authentication. Put your own in front of it, above all of the approval endpoint.
"""

import asyncio
import json
import logging
import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

import turnstate
from turnstate import Agent, Applied, Context, NotApplied, ToolError, receipt, tool

AGENT_NAME = "refunds"
AT_WORK = ["queued", "ready", "generating", "retrieving", "backing_off", "pending_tool", "answered"]
ORDER_CENTS = {"A-1042": 4900, "A-1043": 1250}


@dataclass
class Ledger:
    path: Path

    def query(self, sql: str, *values: object) -> list[dict[str, Any]]:
        with closing(sqlite3.connect(self.path)) as connection, connection:
            connection.row_factory = sqlite3.Row
            connection.execute(
                "CREATE TABLE IF NOT EXISTS refunds "
                "(key TEXT PRIMARY KEY, order_id TEXT UNIQUE, cents INTEGER)"
            )
            return [dict(row) for row in connection.execute(sql, values)]

    def refund_with(self, key: str) -> dict[str, Any] | None:
        rows = self.query("SELECT order_id, cents FROM refunds WHERE key = ?", key)
        return rows[0] if rows else None


@tool(effect="read")
def find_order(order_id: str) -> dict[str, object]:
    """Look up what was paid for an order."""
    if order_id not in ORDER_CENTS:
        raise ToolError(f"There is no order {order_id}.")
    return {"order_id": order_id, "cents": ORDER_CENTS[order_id]}


def find_refund(ctx: Context[Ledger]) -> Applied | NotApplied:
    if refund := ctx.deps.refund_with(ctx.idempotency_key):
        return Applied(refund)
    # A missing row alone proves nothing: a paused process may be about to write it. NotApplied
    # is right here only because the key is the table's primary key, so at most one try lands.
    return NotApplied()


@tool(effect="write", approval=True, reconcile=find_refund, once="order_id")
def issue_refund(
    ctx: Context[Ledger], order_id: str, cents: Annotated[int, Field(gt=0)]
) -> dict[str, Any]:
    """Pay money back for an order."""
    if cents > ORDER_CENTS.get(order_id, 0):
        raise ToolError("That is more than was paid for this order.")
    ledger, key = ctx.deps, ctx.idempotency_key
    ledger.query("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", key, order_id, cents)
    if refund := ledger.refund_with(key):
        return refund
    raise ToolError("This order has been refunded before.")


class Incoming(BaseModel):
    user: str
    text: str


class Verdict(BaseModel):
    allow: bool
    reason: str = ""


def _frame(event: object) -> str:
    data: object
    match event:
        case turnstate.Preview(text=text):
            name, data = "preview", text
        case turnstate.PreviewRetracted(text=text):
            name, data = "retracted", text
        case turnstate.Transition(dest=state):
            name, data = "state", state
        case turnstate.Outcome():
            name, data = "outcome", event.to_dict()
        case _:
            return ""
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


async def _streamed(events: Any) -> StreamingResponse:
    # Before the headers go out, so that a mistake still gets its HTTP status.
    first = await anext(events)

    async def frames() -> AsyncIterator[str]:
        async with aclosing(events):
            yield _frame(first)
            async for event in events:
                yield _frame(event)

    return StreamingResponse(frames(), media_type="text/event-stream")


def create_app() -> FastAPI:
    folder = Path(os.environ.get("REFUNDS_FOLDER", "."))
    ledger = Ledger(folder / "ledger.db")
    limits = turnstate.Limits(lease_seconds=float(os.environ.get("REFUNDS_LEASE_SECONDS", 10)))
    agent = Agent(
        os.environ.get("TURNSTATE_MODEL", "ollama:qwen3:8b"),
        base_url=os.environ.get("REFUNDS_BASE_URL"),
        name=AGENT_NAME,
        instructions="You handle refunds. Ask which order it is, look it up, and refund it.",
        tools=[find_order, issue_refund],
        done_when=[receipt(issue_refund)],
        store=folder / "runs.db",
        limits=limits,
    )

    async def resume(run_id: str) -> None:
        try:
            await agent.resume(run_id, deps=ledger)
        except turnstate.RunBusy:
            pass  # Another process was quicker.
        except turnstate.TurnstateError as error:
            logging.getLogger(__name__).warning("Run %s was not resumed: %s", run_id, error)

    async def resume_interrupted_runs() -> None:
        """Other agents may share the store, and their runs are theirs to resume."""
        async with asyncio.TaskGroup() as resuming:
            while True:
                with suppress(turnstate.StoreError):
                    for run in await agent.runs.find(AT_WORK, agent=AGENT_NAME, limit=None):
                        if run.is_interrupted:
                            resuming.create_task(resume(run.run_id))
                await asyncio.sleep(limits.lease_seconds)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(resume_interrupted_runs())
        yield
        sweeper.cancel()

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(turnstate.TurnstateError)
    def refuse(request: Request, error: turnstate.TurnstateError) -> JSONResponse:
        statuses = {turnstate.UnknownRun: 404, turnstate.RunBusy: 409, turnstate.StoreError: 503}
        status = next((x for kind, x in statuses.items() if isinstance(error, kind)), 400)
        return JSONResponse({"error": str(error)}, status)

    @app.put("/chats/{chat_id}/messages/{message_id}")
    async def send(chat_id: str, message_id: str, message: Incoming) -> StreamingResponse:
        """Safe to repeat. The run goes on if the client hangs up.

        "Any news?" joins the run that waits for its approval, and leaves that approval open.
        """
        events = agent.stream(
            message.text,
            conversation=chat_id,
            run_id=f"{chat_id}:{message_id}",
            labels={"user": message.user},
            if_busy="steer",
            deps=ledger,
            detach=True,
        )
        return await _streamed(events)

    @app.get("/chats/{chat_id}")
    async def read_chat(chat_id: str) -> dict[str, Any]:
        chat = await agent.conversations.get(chat_id)
        said = [x for x in chat.messages if x.role != "tool" and x.text and not x.is_internal]
        return {"state": chat.state, "messages": [{"role": x.role, "text": x.text} for x in said]}

    @app.get("/users/{user}/chats")
    async def list_chats(user: str, before: str | None = None) -> list[dict[str, Any]]:
        page = await agent.conversations.find(labels={"user": user}, limit=20, before=before)
        return list(map(asdict, page))

    @app.delete("/users/{user}", status_code=204)
    async def forget_user(user: str) -> None:
        """Also refunds that wait for approval. Repeat it after a 409, which a run at work gives."""
        chats = await agent.conversations.find(labels={"user": user}, limit=None)
        await asyncio.gather(*(agent.conversations.delete(chat.id, force=True) for chat in chats))

    @app.get("/approvals")
    async def list_approvals() -> list[dict[str, Any]]:
        waiting = await agent.runs.find("awaiting_approval", agent=AGENT_NAME)
        return [(await agent.runs.get(run.run_id)).to_dict() for run in waiting]

    @app.get("/runs/{run_id}/events")
    async def follow_run(run_id: str) -> StreamingResponse:
        return await _streamed(agent.attach(run_id))

    @app.post("/runs/{run_id}/calls/{call_id}")
    async def decide(run_id: str, call_id: str, verdict: Verdict) -> StreamingResponse:
        approve, deny = ([call_id], {}) if verdict.allow else ([], {call_id: verdict.reason})
        return await _streamed(
            agent.resume_stream(run_id, approve=approve, deny=deny, deps=ledger, detach=True)
        )

    @app.post("/runs/{run_id}/cancel")
    async def cancel_run(run_id: str) -> dict[str, Any]:
        return (await agent.cancel(run_id)).to_dict()

    return app
