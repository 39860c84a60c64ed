"""Ollama's own API. Its Python client cannot forbid truncation, so requests go over plain HTTP.

Ollama's /v1 endpoints drop the oldest messages of a conversation that outgrows the context window,
and report success. `WindowCheck` finds out through the same host's native API, which tells the
window's size and refuses a prompt that does not fit.
"""

import json
import os

import httpx2

from turnstate.protocols.faults import read_fault
from turnstate.protocols.model_spec import Route
from turnstate.protocols.ollama import as_native
from turnstate.protocols.reply import PromptFit, Reply, Usage, Window
from turnstate.protocols.values import JSON, Object, from_path
from turnstate.support.credentials import in_request
from turnstate.support.http import TIMEOUT
from turnstate.support.logs import logged, warn
from turnstate.transport.aiohttp_client import AiohttpClient
from turnstate.transport.connection import Connection

URL_VARIABLE = "OLLAMA_HOST"
_DEFAULT_PORT = 11434
_LOOKUP_ERRORS = (httpx2.HTTPError, OSError, ValueError, LookupError, TypeError, AttributeError)


# What a chat template adds to a message, and what a picture may cost, in tokens at most.
_MARKUP_TOKENS = 64
_IMAGE_TOKENS = 16_384
_TRIES = 3


def url_from_host(host: str) -> str:
    """Read OLLAMA_HOST as Ollama does: the scheme, the address and the port are all optional."""
    scheme, has_scheme, rest = host.strip().strip("\"'").rpartition("://")
    address, slash, path = rest.partition("/")
    if address.count(":") > 1 and not address.startswith("["):
        address = f"[{address}]"
    name, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        name, port = address, ""
    # A server that listens on every address is reached on the loopback one.
    name = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(name, name)
    port = port or ("" if has_scheme else str(_DEFAULT_PORT))
    return f"{scheme or 'http'}://{name}{port and ':'}{port}{slash}{path}"


class OllamaConnection(Connection):
    route = Route()
    is_ollama = True
    takes_bytes = True
    key_hint = "Pass the right api_key= (--api-key-env on the command line)."

    def __init__(
        self,
        base_url: str | None,
        api_key: str | None,
        client: httpx2.AsyncClient | None,
        headers: dict[str, str],
    ) -> None:
        url = base_url or (client and str(client.base_url))
        url = url or url_from_host(os.environ.get(URL_VARIABLE, ""))
        self.url = httpx2.URL(url)
        self._is_ours = client is None
        self._client = client or AiohttpClient()
        self._headers = ({"authorization": f"Bearer {api_key}"} if api_key else {}) | headers
        self._headers["content-type"] = "application/json"
        self.secrets = in_request(self.url, {**self._client.headers, **self._headers}.items())

    async def _send(
        self, method: str, target: str | httpx2.URL, body: Object | bytes | None
    ) -> httpx2.Response:
        url = self.url_at(target) if isinstance(target, str) else target
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        request = self._client.build_request(
            method, url, content=content, headers=self._headers, timeout=TIMEOUT
        )
        return await self._client.send(request, stream=True, follow_redirects=False)

    async def aclose(self) -> None:
        if self._is_ours:
            await self._client.aclose()

    async def window(self, model: str, reply: Reply) -> Window | None:
        if reply.stop_reason != "length" and not (reply.error and reply.error.is_context_overflow):
            return None
        current = maximum = None
        with logged("window_not_checked", *_LOOKUP_ERRORS):
            current = loaded_window(await self.ask("GET", "/api/ps"), model)
        with logged("window_not_checked", *_LOOKUP_ERRORS):
            info = (await self.ask("POST", "/api/show", {"model": model}))["model_info"]
            maximum = max(int(info[key]) for key in info if key.endswith(".context_length"))
        return Window(current, maximum)


def loaded_window(listing: Object, model: str) -> int | None:
    """Return the size of a model's window, from the reply of /api/ps."""
    sizes = {entry["name"].lower(): entry.get("context_length") for entry in listing["models"]}
    size = sizes.get(model.lower()) or sizes.get(f"{model.lower()}:latest")
    return int(size) if size else None


class WindowCheck:
    """One for each agent and server. A server that is not Ollama is asked only once."""

    def __init__(self) -> None:
        self._is_ollama = False
        self._tries_left = _TRIES

    async def fit(
        self, connection: Connection, protocol: str, body: Object, usage: Usage, seconds: float
    ) -> PromptFit | None:
        """Say whether the model saw all of a prompt. None unless Ollama itself runs the model."""
        is_in_cloud = body["model"].endswith((":cloud", "-cloud"))
        if is_in_cloud or not (self._is_ollama or self._tries_left > 0):
            return None
        try:
            status, listing = await connection.ask_beside("GET", "/api/ps")
            is_listing = isinstance(from_path(listing, "models"), list)
            self._is_ollama |= status == httpx2.codes.OK and is_listing
            if not self._is_ollama:
                may_pass = read_fault(listing, status).is_transient
                self._tries_left = self._tries_left - 1 if may_pass else 0
                return None
            request = as_native(protocol, body)
            window = loaded_window(listing, body["model"])
            # Past the window's end, Ollama makes room for the output in the same way.
            if window and (usage.input_tokens >= window or usage.total_tokens > window + 1):
                return "cut"
            if window and _plainly_fits(request, usage.input_tokens, window):
                return "whole"
            return await _fit_by_trying(connection, request, seconds)
        except Exception as error:
            warn("window_not_checked", error)
            self._tries_left -= 1
            return "unknown" if self._is_ollama else None


def _most_tokens(value: JSON) -> int:
    """Return an upper bound on a value's tokens: no token is shorter than a byte."""
    return len(json.dumps(value, ensure_ascii=False).encode())


def _plainly_fits(request: Object, counted: int, window: int) -> bool:
    messages = request["messages"]
    images = sum(len(message.get("images", ())) for message in messages) * _IMAGE_TOKENS
    if _most_tokens(request) + images < window and counted <= window // 2:
        return True
    # Later releases cut a single long message down to about half the window.
    if images or abs(counted - window // 2) <= _MARKUP_TOKENS // 4:
        return False
    # Ollama keeps as many messages as fit. So if any one more would have, none was dropped.
    droppable = [_most_tokens(x) + _MARKUP_TOKENS for x in messages[:-1] if x["role"] != "system"]
    return counted + max(droppable, default=0) < window


async def _fit_by_trying(connection: Connection, request: Object, seconds: float) -> PromptFit:
    """Send the prompt again, natively. One that fits is still cached, and costs one token."""
    request |= {"stream": False, "truncate": False, "options": {"num_predict": 1}}
    status, answer = await connection.ask_beside("POST", "/api/chat", request, seconds)
    if status == httpx2.codes.OK:
        return "whole"
    if read_fault(answer, status).is_context_overflow:
        return "cut"
    warn("window_not_checked", status=status)
    return "unknown"
