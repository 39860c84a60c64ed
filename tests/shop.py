"""Two tools that keep their own record of what ran, and helpers that most tests share."""

from turnstate import Limits, tool
from turnstate.testing import call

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
