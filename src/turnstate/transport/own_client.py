"""Let a user's HTTP client serve several event loops and processes.

Its pool of connections belongs to the loop that first used it. From another thread it would race,
and after a fork two processes would read each other's responses from one socket. Neither httpx2 nor
the SDKs can copy a client with its settings and without its connections, so this reaches inside.
"""

import asyncio
import copy
import threading
from typing import Any

from turnstate.support.forks import PerProcess
from turnstate.transport.private_parts import require_parts, unsupported

_installing = PerProcess(threading.Lock)


class _PoolForEachLoop:
    """Stands in for a pool. The first loop gets the pool itself, and each other an empty copy."""

    def __init__(self, pool: Any) -> None:
        self._original = pool
        self._unused = PerProcess(list[Any])
        self._unused.get().append(pool)
        self._by_loop = PerProcess(dict[asyncio.AbstractEventLoop, Any])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def _pool(self) -> Any:
        by_loop, loop = self._by_loop.get(), asyncio.get_running_loop()
        if loop not in by_loop:
            for closed in filter(lambda other: other.is_closed(), by_loop.copy()):
                by_loop.pop(closed, None)
            try:
                by_loop[loop] = self._unused.get().pop()
            except IndexError:
                by_loop[loop] = pool = copy.copy(self._original)
                pool._connections, pool._requests = [], []
        return by_loop[loop]

    async def handle_async_request(self, request: Any) -> Any:
        return await self._pool().handle_async_request(request)

    async def aclose(self) -> None:
        await self._pool().aclose()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def keep_loops_apart(client: Any, library: str) -> None:
    """Give an httpx2 client, or an SDK's, a pool for each event loop, if it has a pool at all."""
    http, package = _http_client_of(client, library)
    require_parts(package, http, "_transport", "_mounts")
    with _installing.get():
        for transport in [http._transport, *http._mounts.values()]:
            if type(transport).__name__ == "AsyncHTTPTransport":
                require_parts(package, transport, "_pool")
            pool = getattr(transport, "_pool", None)
            if pool is not None and not isinstance(pool, _PoolForEachLoop):
                require_parts(package, pool, "_connections", "_requests")
                transport._pool = _PoolForEachLoop(pool)


def _http_client_of(client: Any, library: str) -> tuple[Any, str]:
    """Find it by its type, since the name under which an SDK keeps it is private.

    It comes with its package's name: OpenAI's SDK also takes a client of the older httpx.
    """
    for candidate in [client, *vars(client).values()]:
        for kind in type(candidate).__mro__:
            if kind.__name__ == "AsyncClient" and kind.__module__ in ("httpx2", "httpx"):
                return candidate, kind.__module__
    raise unsupported(library, "an HTTP client among its client's attributes")
