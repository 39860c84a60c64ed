"""What every way of reaching a server has in common."""

import asyncio
from abc import ABC, abstractmethod

import httpx2

from turnstate.protocols.reply import Reply, Window
from turnstate.protocols.values import Object
from turnstate.run.plan import Route

_LOOKUP_SECONDS = 10


class CannotSend(Exception):
    """Something is missing on our side. The message is the cause, and `remedy` the cure."""

    public_url = ""
    route = Route()

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


class Connection(ABC):
    """A client, bound to the event loop that first uses it."""

    url: httpx2.URL
    route: Route
    is_ollama = False
    takes_bytes = False
    """Cloud clients rewrite a body, and so need it as data."""
    secret: str | None
    key_hint: str
    """How this connection gets its key, for the remedy after a 401."""

    @abstractmethod
    async def open(
        self, method: str, path: str, body: Object | bytes | None = None
    ) -> httpx2.Response:
        """Return the response, whatever its status, with the body not yet read."""

    @abstractmethod
    async def aclose(self) -> None:
        """Close what we opened. A client of the user's is left alone."""

    async def window(self, model: str, reply: Reply) -> Window | None:
        """The context window's size, where the server can tell and the reply makes it matter."""
        return None

    async def ask(self, method: str, path: str, body: Object | None = None) -> Object:
        """A small request on the side."""
        async with asyncio.timeout(_LOOKUP_SECONDS):
            response = await self.open(method, path, body)
            try:
                await response.aread()
            finally:
                await response.aclose()
        return dict(response.json())

    @property
    def public_url(self) -> str:
        return str(self.url.copy_with(userinfo=b"", query=None)).rstrip("/")
