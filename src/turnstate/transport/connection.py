"""What every way of reaching a server has in common."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

import httpx2

from turnstate.protocols.model_spec import Route
from turnstate.protocols.reply import PromptFit, Reply, Usage, Window
from turnstate.protocols.values import JSON, Object
from turnstate.support.cached import cached_property
from turnstate.support.credentials import Secrets, in_url

_LOOKUP_SECONDS = 10
_MOST_REDIRECTS = 20
_ACCOUNT_DIGITS = 4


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
    secrets: Secrets
    """Those known beforehand. A client's own hooks can add more to a request."""
    prompt_fit: Callable[[str, Object, Usage, float], Awaitable[PromptFit | None]] | None = None
    """Finds out whether the model saw all of a prompt, where the server may be one that cuts it."""
    key_hint: str
    """How this connection gets its key, for the remedy after a 401."""

    async def open(
        self, method: str, path: str, body: Object | bytes | None = None
    ) -> httpx2.Response:
        """Return the response, whatever its status, with the body not yet read.

        A redirect is followed only on the same server, for which the key and the headers are meant.
        """
        response = await self._send(method, path, body)
        for _ in range(_MOST_REDIRECTS):
            onward = response.next_request
            if onward is None or not _is_same_server(response.request.url, onward.url):
                break
            await response.aclose()
            if onward.method != method:
                method, body = onward.method, None
            history = [*response.history, response]
            response = await self._send(method, onward.url, body)
            response.history = history
        return response

    @abstractmethod
    async def _send(
        self, method: str, target: str | httpx2.URL, body: Object | bytes | None
    ) -> httpx2.Response:
        """Make one request, to a path of the API or to a whole URL. Follow no redirect."""

    @abstractmethod
    async def aclose(self) -> None:
        """Close what we opened. A client of the user's is left alone."""

    async def window(self, model: str, reply: Reply) -> Window | None:
        """Return the context window's size, if the server can tell and it matters to the reply."""
        return None

    async def ask(self, method: str, path: str, body: Object | None = None) -> Object:
        """Make a small request on the side, and return its JSON."""
        return dict((await self.fetch(method, path, body)).json())

    async def ask_beside(
        self, method: str, path: str, body: Object | None = None, seconds: float = _LOOKUP_SECONDS
    ) -> tuple[int, JSON]:
        """Return the status and the JSON, if any, at a path beside /v1 on the same server."""
        response = await self.fetch(method, str(self.url_at(path, "/v1")), body, seconds)
        try:
            return response.status_code, response.json()
        except (ValueError, httpx2.ResponseNotRead):
            return response.status_code, None

    def url_at(self, path: str, in_place_of: str = "") -> httpx2.URL:
        root = self.url.raw_path.decode().partition("?")[0].rstrip("/").removesuffix(in_place_of)
        return self.url.copy_with(path=root + path)

    async def fetch(
        self, method: str, path: str, body: Object | None = None, seconds: float = _LOOKUP_SECONDS
    ) -> httpx2.Response:
        async with asyncio.timeout(seconds):
            with self.secrets.hidden_in_logs():
                response = await self.open(method, path, body)
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response

    @property
    def account(self) -> str:
        """A few digits that tell these credentials from others, too few to give any away."""
        known = [self._identity(), sorted(self.secrets.certain | self.secrets.possible)]
        return hashlib.sha256(repr(known).encode()).hexdigest()[:_ACCOUNT_DIGITS]

    def _identity(self) -> list[str]:
        """Return what decides, beside `secrets`, whose objects a request can reach."""
        return []

    @cached_property
    def public_url(self) -> str:
        """The URL for messages. It holds no credential."""
        url = str(self.url.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")
        return in_url(url).hide(url)


def _is_same_server(old: httpx2.URL, new: httpx2.URL) -> bool:
    """Return whether two URLs are on one server. A step to https on the default ports counts."""
    is_upgrade = new.scheme == "https" and old.port is None
    return (old.host, old.port) == (new.host, new.port) and (old.scheme == new.scheme or is_upgrade)
