"""The agent that the test's workers run. Its ledger has no unique key, so a repeat would show."""

import os
import signal
import time

import psycopg

from turnstate import Agent, Context, Limits, tool


def make(base_url, store):
    @tool(approval=lambda cents: cents > 100)
    def pay(ctx: Context[None], cents: int):
        with psycopg.connect(store) as connection:
            connection.execute("INSERT INTO ledger VALUES (%s)", [ctx.run_id])
        if cents == 66 and os.environ.get("MAY_DIE"):
            signal.raise_signal(signal.SIGKILL)
        time.sleep(0.2)
        return "private result"

    limits = Limits(lease_seconds=4, backoff_seconds=0)
    return Agent("ollama:scripted", base_url=base_url, tools=[pay], store=store, limits=limits)


if "CLERK_STORE" in os.environ:
    agent = make(os.environ["CLERK_URL"], os.environ["CLERK_STORE"])
