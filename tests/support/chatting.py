"""An agent that does what each message says, and can be held up in the middle of one."""

import asyncio

from turnstate import tool
from turnstate.protocols.history.messages import read_history
from turnstate.testing import call, say


def obey(request):
    """`hold`, `pay` and `break` call that tool. The answer repeats the latest message."""
    messages = read_history(request.history)
    text = next(x.text for x in reversed(messages) if x.role == "user")
    word = text.split()[0]
    if messages[-1].role == "user" and word in ("hold", "pay", "break"):
        return call(word, note=text)
    return say(f"Re: {text}")


def said(messages):
    return [x.text for x in messages if x.role != "tool" and x.text]


async def until(question):
    async with asyncio.timeout(30):
        while not await question():
            await asyncio.sleep(0.005)


class Desk:
    def __init__(self, model, store=None, **settings):
        self.is_holding, self.may_go_on, self.paid = asyncio.Event(), asyncio.Event(), []

        @tool(effect="read")
        async def hold(note: str):
            self.is_holding.set()
            await self.may_go_on.wait()

        @tool(approval=True)
        async def pay(note: str):
            self.paid.append(note)

        @tool(name="break")
        async def break_off(note: str):
            raise OSError

        model.play(obey)
        self.model, self.tools = model, [hold, pay, break_off]
        self.agent = model.agent(store=store, tools=self.tools, **settings)

    def send(self, text, **options):
        return asyncio.create_task(self.agent.run(text, conversation="c", **options))

    async def held(self, **options):
        """A run that is at work until `may_go_on` is set."""
        task = self.send("hold", **options)
        await self.is_holding.wait()
        return task

    async def queued(self, text, **options):
        async def is_queued():
            return text in [run.prompt for run in await self.agent.runs.find("queued")]

        task = self.send(text, **options)
        await until(is_queued)
        return task

    async def said(self):
        return said((await self.agent.conversations.get("c")).messages)
