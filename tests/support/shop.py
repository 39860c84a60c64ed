"""Two tools that keep their own record of what ran, and helpers that most tests share."""

from turnstate import Limits, Preview, PreviewRetracted, tool
from turnstate.testing import call
from turnstate.testing.wire import WIRES, Turn

PAY = call("pay", cents=1000)
LOOK = call("balance", account="main")


class Shop:
    def __init__(self):
        self.paid = []
        self.looked = []

        @tool(effect="write")
        async def pay(cents: int) -> str:
            """Pay money out."""
            self.paid.append(cents)
            return f"paid {cents}"

        @tool(effect="read")
        async def balance(account: str) -> int:
            """Look up a balance."""
            self.looked.append(account)
            return 42

        self.pay, self.balance = pay, balance
        self.tools = [pay, balance]


def quick(**limits):
    return Limits(**{"backoff_seconds": 0, **limits})


def states(outcome):
    return [step.dest for step in outcome.path]


async def play(model, script, **settings):
    model.play(script)
    return await model.agent(**settings).run("Go.")


def on_screen(events):
    text = ""
    for event in events:
        if isinstance(event, Preview):
            text += event.text
        elif isinstance(event, PreviewRetracted):
            assert text.endswith(event.text)
            text = text.removesuffix(event.text)
    return text


def rendered(protocol, step):
    return WIRES[protocol].render(step, Turn(1, 10, 10))


def unmended(history):
    """Without the turns that go out on Chat between a tool's message and a user's."""
    return [item for item in history if item.get("content") != "I have the results."]
