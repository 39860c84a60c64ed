"""The HTTP client that turnstate makes for itself."""

import ipaddress
import ssl
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

import httpx2

# Reads have no timeout of their own: `Limits.stall_seconds` also sees through keep-alives.
TIMEOUT = httpx2.Timeout(None, connect=10)
_MAX_ERROR_BYTES = 2**20
_POOL_SIZE = 8
_IDLE_POOLS = 32


class _Shortened(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> Any:
        room = _MAX_ERROR_BYTES
        async for chunk in self._stream:
            yield chunk[:room]
            if (room := room - len(chunk)) <= 0:
                return

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _shorten_error_body(response: httpx2.Response) -> None:
    # The SDKs read an error body whole, before we see the response.
    if not response.is_success:
        response.stream = _Shortened(response.stream)


@cache
def _ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _settings(url: str | None) -> dict[str, Any]:
    return {
        "verify": _ssl_context(),
        "timeout": TIMEOUT,
        "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=_POOL_SIZE),
        "follow_redirects": True,
        # What is meant for a model on this machine must not go to a proxy.
        "trust_env": not (url and _is_local(httpx2.URL(url).host)),
        "event_hooks": {"response": [_shorten_error_body]},
    }


def plain_client(url: str | None) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(**_settings(url))


class _Borrowed(httpx2.AsyncByteStream):
    def __init__(self, stream: Any, give_back: Callable[[], Awaitable[None]]) -> None:
        self._stream, self._give_back = stream, give_back
        self._is_returned = False

    def __aiter__(self) -> Any:
        return self._stream.__aiter__()

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            # A close that a timeout interrupts is made again.
            if not self._is_returned:
                self._is_returned = True
                await self._give_back()


class ManyPools(httpx2.AsyncClient):
    """A pool looks at all its connections for each request, so many small ones scale better."""

    def __init__(self, url: str | None) -> None:
        super().__init__(**_settings(url))
        self._url = url
        self._loads: dict[httpx2.AsyncClient, int] = {}
        self._with_room: dict[httpx2.AsyncClient, None] = {}

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        pool = next(iter(self._with_room), None) or plain_client(self._url)
        self._loads[pool] = self._loads.get(pool, 0) + 1
        self._with_room[pool] = None
        if self._loads[pool] == _POOL_SIZE:
            del self._with_room[pool]
        response = None
        try:
            response = await pool.send(request, **options)
        finally:
            if response is None or response.is_closed:
                await self._give_back(pool)
        if not response.is_closed:
            response.stream = _Borrowed(response.stream, partial(self._give_back, pool))
        return response

    async def _give_back(self, pool: httpx2.AsyncClient) -> None:
        self._loads[pool] -= 1
        self._with_room[pool] = None
        if not self._loads[pool] and len(self._with_room) > _IDLE_POOLS:
            del self._loads[pool], self._with_room[pool]
            await pool.aclose()

    async def aclose(self) -> None:
        for pool in list(self._loads):
            await pool.aclose()
        await super().aclose()
