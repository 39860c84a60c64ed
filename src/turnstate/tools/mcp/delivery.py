"""What became of an MCP request on its way over HTTP. The `mcp` package does not pass that on."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from mcp.client.oauth import OAuthError

# No connection was made, or the server wanted a token that could not be had.
_UNDELIVERED = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    OAuthError,
)
_SEND_IT_ELSEWHERE = (307, 308)


@dataclass
class Delivery:
    """Stays empty for a child process, and then proves nothing."""

    requests: int = 0
    """More than one if a stream was resumed, or if the server asked for another round."""
    status: int = 0
    """That of the last response, or 0 while there is none."""
    error: Exception | None = None

    def was_turned_away(self, statuses: Collection[int]) -> bool:
        """Whether its only request never arrived, or got one of these statuses."""
        is_undelivered = isinstance(self.error, _UNDELIVERED)
        return self.requests == 1 and (is_undelivered or self.status in statuses)


# The `mcp` package sends each message from another task, in a copy of its sender's context.
_current: ContextVar[Delivery | None] = ContextVar("turnstate_mcp_delivery", default=None)


@contextmanager
def tracking() -> Iterator[Delivery]:
    """Note what a `TrackingClient` sends on behalf of the code inside."""
    token = _current.set(delivery := Delivery())
    try:
        yield delivery
    finally:
        _current.reset(token)


class TrackingClient(httpx2.AsyncClient):
    """Overrides `send`, since event hooks see no errors, and do see the requests of a sign-in."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        delivery = _current.get()
        # The goodbye after a failed handshake must not hide why that failed.
        if delivery is None or request.method == "DELETE":
            return await super().send(request, **options)
        if delivery.status not in _SEND_IT_ELSEWHERE:
            delivery.requests += 1
        delivery.status, delivery.error = 0, None
        try:
            response = await super().send(request, **options)
        except Exception as error:
            delivery.error = error
            raise
        delivery.status = response.status_code
        return response


class HangingUpClient(TrackingClient):
    """For SSE, where the `mcp` package only logs a refused message, and waits for its answer."""

    _events: httpx2.Response | None = None

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
        except httpx2.RequestError:
            await self._hang_up()
            raise
        if request.method == "GET":
            self._events = response
        elif not response.is_success and response.status_code not in _SEND_IT_ELSEWHERE:
            await self._hang_up()
        return response

    async def _hang_up(self) -> None:
        if self._events:
            await self._events.aclose()
