"""A shop whose refunds need the customer's yes, and a model that does what each message says."""

import asyncio

from tests.support.chatting import said
from turnstate import Context, tool
from turnstate.protocols.history.messages import read_history
from turnstate.testing import call, say

CLOSING = "Shall I go ahead? Reply yes to confirm."


def obey(request):
    """`refund A B` calls the tool for each order. The answer repeats the latest message."""
    messages = read_history(request.history)
    latest = messages[-1]
    if latest.role != "user" or not latest.text.startswith("refund"):
        return say(f"Re: {latest.text}")
    first, *others = (call("issue_refund", order_id=x) for x in latest.text.split()[1:])
    return sum(others, first)


class Refunds:
    def __init__(self, model, store=None, *, approval=False, **settings):
        self.price, self.paid, self.quoted = 500, [], 0
        self.may_pay, self.is_paying = asyncio.Event(), asyncio.Event()
        self.may_pay.set()

        async def quote(order_id: str) -> str:
            self.quoted += 1
            return f"Refund {self.price} cents for {order_id}."

        @tool(confirm=quote, approval=approval)
        async def issue_refund(ctx: Context[None], order_id: str) -> str:
            """Pay money back."""
            self.is_paying.set()
            await self.may_pay.wait()
            self.paid.append(ctx.confirmed)
            return "refunded"

        model.play(obey)
        self.tool = issue_refund
        self.agent = model.agent(store=store, tools=[issue_refund], **settings)

    async def send(self, text, **options):
        return await self.agent.run(text, conversation="c", **options)

    async def said(self):
        return said((await self.agent.conversations.get("c")).messages)
