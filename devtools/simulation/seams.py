"""Put the simulation in place of the clocks, the random numbers, the threads and the process."""

import asyncio
import random
import secrets
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from devtools.simulation.database import RenewerOnTimers, WatcherOnTimers
from devtools.simulation.loop import PROCESS, VirtualLoop
from turnstate.driver import owner
from turnstate.store import sql
from turnstate.store.base import Lease
from turnstate.support.forks import PerProcess
from turnstate.support.threads import Threads

_FIRST_MOMENT = 1_900_000_000.0


@contextmanager
def replaced(target: object, name: str, value: object) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


def _at_once(_: Threads, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    future = Future[Any]()
    try:
        future.set_result(work(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


@contextmanager
def seams(loop: VirtualLoop, seed: int) -> Iterator[None]:
    ids, real_get = random.Random(f"ids {seed}"), PerProcess.get

    def get(kept: PerProcess[Any]) -> Any:
        if (process := PROCESS.get(None)) is None:
            return real_get(kept)
        if kept not in process.values:
            process.values[kept] = kept._make()
        return process.values[kept]

    with ExitStack() as stack:
        for seam in [
            (time, "time", lambda: _FIRST_MOMENT + loop.now),
            (time, "monotonic", loop.time),
            (uuid, "uuid4", lambda: uuid.UUID(int=ids.getrandbits(128), version=4)),
            (secrets, "randbits", ids.getrandbits),
            (secrets, "token_hex", lambda size: ids.randbytes(size).hex()),
            (random, "random", random.Random(f"jitter {seed}").random),
            (PerProcess, "get", get),
            # Leases are kept in sets, whose order must not depend on memory addresses.
            (Lease, "__hash__", lambda lease: lease.epoch),
            (Threads, "submit", _at_once),
            (sql, "LeaseRenewer", RenewerOnTimers),
            (sql, "Watcher", WatcherOnTimers),
            (owner, "on_shared_loop", asyncio.ensure_future),
        ]:
            stack.enter_context(replaced(*seam))
        yield
