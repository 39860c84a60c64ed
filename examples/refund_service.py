"""A refund chat, as a service that survives its deploys.

    TURNSTATE_MODEL=ollama:qwen3:8b uvicorn --factory examples.refund_service:create_app \\
        --workers 3 --timeout-graceful-shutdown 0

The customer says yes to each refund, and a supervisor to a large one. Both hear by mail when it is
their turn. The chats live in turnstate's store, which is `REFUNDS_STORE` or else a file. The books
are the shop's own.

Its chat page is at `/`, once you have run `npm install && npm run build` in `refund_page`.

Its sign-in is a stand-in that believes the cookie `user`. Put your own in place of `signed_in`.
"""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

import turnstate
from turnstate import Agent, Applied, Context, NotApplied, Outcome, RunSummary, ToolError, tool, ui

SUPERVISOR = "supervisor"
PAGE = Path(__file__).with_name("refund_page") / "dist"
_BOOKS = """
    CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, customer TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT UNIQUE, cents INTEGER);
    CREATE TABLE IF NOT EXISTS mail (key TEXT PRIMARY KEY, recipient TEXT, subject TEXT);
    INSERT OR IGNORE INTO orders VALUES ('A-1042', 'ann', 4900), ('A-1043', 'ann', 25000);
"""


@dataclass
class Shop:
    books: Path

    def open(self) -> None:
        with closing(sqlite3.connect(self.books)) as connection:
            connection.executescript(_BOOKS)

    def query(self, sql: str, *values: object) -> list[dict[str, Any]]:
        with closing(sqlite3.connect(self.books)) as connection, connection:
            connection.row_factory = sqlite3.Row
            return [dict(row) for row in connection.execute(sql, values)]

    def pay(self, key: str, order_id: str, cents: int) -> None:
        self.query("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", key, order_id, cents)

    def refund_with(self, key: str) -> dict[str, Any] | None:
        rows = self.query("SELECT order_id, cents FROM refunds WHERE key = ?", key)
        return rows[0] if rows else None

    def mail(self, key: str, recipient: str, subject: str) -> None:
        self.query("INSERT OR IGNORE INTO mail VALUES (?, ?, ?)", key, recipient, subject)


@dataclass
class Visit:
    shop: Shop
    user: str


@tool(effect="read")
def find_order(ctx: Context[Visit], order_id: str) -> dict[str, Any]:
    """Look up what was paid for one of the customer's orders."""
    sql = "SELECT customer, cents FROM orders WHERE id = ? AND customer = ?"
    for order in ctx.deps.shop.query(sql, order_id, ctx.deps.user):
        return {**order, "is_paid": True}
    raise ToolError(f"The customer has no order {order_id}.")


def quote(order_id: str, cents: int) -> str:
    return f"Refund {cents / 100:.2f} euros for order {order_id}."


def find_refund(ctx: Context[Visit]) -> Applied | NotApplied:
    if refund := ctx.deps.shop.refund_with(ctx.idempotency_key):
        return Applied(refund)
    # A missing row alone proves nothing: a paused process may be about to write it. NotApplied
    # is right here only because the key is the table's primary key, so at most one try lands.
    return NotApplied()


@tool(effect="write", confirm=quote, reconcile=find_refund, once="order_id")
def issue_refund(ctx: Context[Visit], order_id: str, cents: int) -> dict[str, Any]:
    """Pay money back for an order."""
    ctx.progress("Sending the money")
    ctx.deps.shop.pay(ctx.idempotency_key, order_id, cents)
    if refund := ctx.deps.shop.refund_with(ctx.idempotency_key):
        return refund
    raise ToolError("This order has been refunded before.")


def signed_in(request: Request) -> str:
    if user := request.cookies.get("user"):
        return user
    raise HTTPException(401, "Sign in first.")


def signed_in_supervisor(user: Annotated[str, Depends(signed_in)]) -> str:
    if user != SUPERVISOR:
        raise HTTPException(403, "This is for supervisors.")
    return user


class Verdict(BaseModel):
    allow: bool
    reason: str = ""


def _folder() -> Path:
    return Path(os.environ.get("REFUNDS_FOLDER", "."))


def default_shop() -> Shop:
    return Shop(_folder() / "books.db")


def create_agent(shop: Shop) -> Agent[str, Visit]:
    shop.open()

    async def visit_of(run: RunSummary) -> Visit:
        return Visit(shop, run.labels["user"])

    return Agent(
        os.environ.get("TURNSTATE_MODEL", "ollama:qwen3:8b"),
        base_url=os.environ.get("REFUNDS_BASE_URL"),
        name="refunds",
        instructions="You handle refunds. Ask which order it is, look it up, and refund it.",
        tools=[find_order, issue_refund],
        task=Path(__file__).with_name("refund_rules.yaml"),
        deps_type=Visit,
        deps_for=visit_of,
        store=os.environ.get("REFUNDS_STORE") or _folder() / "runs.db",
        limits=turnstate.Limits(lease_seconds=float(os.environ.get("REFUNDS_LEASE_SECONDS", 10))),
    )


def create_app(shop: Shop | None = None) -> FastAPI:
    shop = shop or default_shop()
    agent = create_agent(shop)

    async def notify(outcome: Outcome[str]) -> None:
        is_for_staff = outcome.state in ("awaiting_approval", "unknown_effect")
        recipient = SUPERVISOR if is_for_staff else outcome.labels["user"]
        # A notice may come twice, and then has the same key.
        key = f"{outcome.run_id} {len(outcome.path)}"
        subject = f"Chat {outcome.conversation_id} is {outcome.state}."
        await asyncio.to_thread(shop.mail, key, recipient, subject)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with agent.serving(on_change=notify, erase_after=timedelta(days=90)):
            yield

    async def authorize(request: Request, conversation: str) -> Visit | None:
        user = signed_in(request)
        return Visit(shop, user) if conversation.rpartition(":")[0] == user else None

    def whose(visit: Visit) -> dict[str, str]:
        return {"user": visit.user}

    app = FastAPI(lifespan=lifespan)
    chat = ui.vercel(agent, authorize=authorize, given=whose, labels=whose, by=lambda x: x.user)
    app.mount("/chat", chat)

    @app.exception_handler(turnstate.TurnstateError)
    def refuse(request: Request, error: turnstate.TurnstateError) -> JSONResponse:
        statuses = {turnstate.UnknownRun: 404, turnstate.RunBusy: 409, turnstate.StoreError: 503}
        status = next((x for kind, x in statuses.items() if isinstance(error, kind)), 400)
        return JSONResponse({"error": str(error)}, status)

    @app.get("/chats")
    async def list_chats(user: Annotated[str, Depends(signed_in)]) -> list[dict[str, Any]]:
        return list(map(asdict, await agent.conversations.find(labels={"user": user}, limit=20)))

    @app.delete("/chats", status_code=204)
    async def erase_chats(user: Annotated[str, Depends(signed_in)]) -> None:
        """Also refunds that wait for approval. Repeat it after a 409, which a run at work gives."""
        for chat in await agent.conversations.find(labels={"user": user}, limit=None):
            await agent.conversations.delete(chat.id, force=True)

    @app.get("/queue", dependencies=[Depends(signed_in_supervisor)])
    async def read_queue() -> list[dict[str, Any]]:
        queue = await agent.runs.find(needs=SUPERVISOR, agent="refunds")
        return [(await agent.runs.get(run.run_id)).to_dict() for run in queue]

    @app.post("/queue/{run_id:path}/{call_id}")
    async def decide(
        run_id: str,
        call_id: str,
        verdict: Verdict,
        user: Annotated[str, Depends(signed_in_supervisor)],
    ) -> dict[str, Any]:
        """Safe to repeat. The run goes on if the client hangs up."""
        approve, deny = ([call_id], {}) if verdict.allow else ([], {call_id: verdict.reason})
        outcome = await agent.resume(run_id, approve=approve, deny=deny, by=user, role=SUPERVISOR)
        return outcome.to_dict()

    if PAGE.exists():
        app.mount("/", StaticFiles(directory=PAGE, html=True))
    return app
