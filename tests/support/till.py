"""A shop that refunds orders, and the ways of saying "only once" to it."""

import asyncio
import json

import pytest

from turnstate import Context, ToolError, tool
from turnstate.errors import ReportedError
from turnstate.testing import call, say

BY_FACT = """
name: shop
facts:
  refunded: {from: refund, key: args.order, value: result.cents}
rules:
  once: {tools: [refund], require: "!(args.order in refunded)", says: Not twice.}
"""
BY_MACHINE = """
name: shop
lasts: conversation
per: order
initial: open
tools: [look]
states:
  open: {accepting: true, tools: [refund]}
  refunded: {accepting: true}
transitions:
  - {source: open, trigger: refund, dest: refunded}
"""
WAYS = {"fact": BY_FACT, "machine": BY_MACHINE, "key": None}


def obey(request):
    """A model that makes the call which its user names, as in `refund "A"`."""
    if request.history[-1]["role"] == "tool":
        return say("Done.")
    name, _, order = request.history[-1]["content"].partition(" ")
    return call(name, order=json.loads(order)) if order else say("Hello.")


class Till:
    def __init__(self, model, store, task_file):
        self.model, self.store, self._task_file = model, store, task_file
        self.paid, self.trouble, self.receipts = [], None, []
        model.play(obey)

    def agent(self, way=None, *, text=None, hooks=(), **options):
        @tool(**({"once": "order"} if way == "key" else {}) | options)
        async def refund(ctx: Context[None], order: str | int) -> dict[str, int]:
            self.receipts = ctx.receipts
            if self.trouble == "declines":
                raise ToolError("Not now.")
            self.paid.append(order)
            await asyncio.sleep(0)
            if self.trouble:
                raise {"lost": ConnectionError, "errs": ReportedError}[self.trouble]("Oh.")
            return {"cents": 5}

        @tool(effect="read")
        async def look(order: str | int) -> dict[str, str]:
            if self.trouble:
                raise ToolError("Not now.")
            return {"status": "paid", "address": "12 Private Road"}

        text = text or WAYS.get(way)
        task = text and self._task_file(text)
        return self.model.agent(tools=[refund, look], task=task, store=self.store, hooks=hooks)


@pytest.fixture
def till(chat, store, task_file):
    return Till(chat, store, task_file)


async def ask(agent, text='refund "A"', **options):
    return await agent.run(text, **({} if "after" in options else {"conversation": "c"}) | options)
