"""Start a run that outlasts the request which asked for it."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing
from typing import Any

from turnstate.driver.owner import keep_alive
from turnstate.observe.events import Progress
from turnstate.outcome.outcome import Outcome

Events = AsyncGenerator[Progress | Outcome[Any], None]
Listener = Callable[[Progress], None]


async def start_detached(
    events: Events, watching: AbstractContextManager[Listener | None]
) -> asyncio.Future[None]:
    """Wait until a stream with `detach=True` has stored its input, and return a task that reads on.

    A refusal comes before the first event, and so is raised here. The task runs inside `watching`,
    which may give a listener for the events, and gets any later error.
    """

    async def follow(event: Progress | Outcome[Any]) -> None:
        with watching as listener:
            async with aclosing(events):
                while not isinstance(event, Outcome):
                    if listener:
                        listener(event)
                    event = await anext(events)

    return keep_alive(follow(await anext(events)))
