"""Tools that fail or wait on cue."""

import asyncio

from turnstate import Context, tool
from turnstate.testing import call

CHARGE = call("charge", cents=5)


def flaky(*behaviours, **options):
    """A tool that raises or returns each behaviour in turn, and the keys of its tries."""
    keys = []

    @tool(**options)
    async def charge(ctx: Context[None], cents: int):
        keys.append(ctx.idempotency_key)
        behaviour = behaviours[min(len(keys), len(behaviours)) - 1]
        if isinstance(behaviour, BaseException):
            raise behaviour
        return behaviour

    return charge, keys


class Gate:
    def __init__(self):
        self.entered, self.open = asyncio.Event(), asyncio.Event()

        async def charge(cents: int):
            self.entered.set()
            await self.open.wait()
            return "charged"

        self.charge = charge
