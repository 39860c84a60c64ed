"""Tasks that may end with nobody waiting for them."""

import asyncio
from typing import Any


def let_fail_quietly(task: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging its error as never retrieved. Whoever waits still gets it."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
