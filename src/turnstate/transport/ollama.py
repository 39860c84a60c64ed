"""Ollama's own API. Its Python client cannot forbid truncation, so this speaks plain HTTP."""

import json
import os

import httpx2

from turnstate.protocols.model_spec import Route
from turnstate.protocols.reply import Reply, Window
from turnstate.protocols.values import Object
from turnstate.support.credentials import in_request
from turnstate.support.http import TIMEOUT
from turnstate.support.logs import logged
from turnstate.transport.connection import Connection
from turnstate.transport.ollama_window import loaded_window
from turnstate.transport.sockets.client import AiohttpClient

URL_VARIABLE = "OLLAMA_HOST"
_DEFAULT_PORT = 11434
_LOOKUP_ERRORS = (httpx2.HTTPError, OSError, ValueError, LookupError, TypeError, AttributeError)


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
        request = self._client.build_request(
            method,
            url,
            content=body if isinstance(body, bytes | None) else json.dumps(body),
            headers=self._headers,
            timeout=TIMEOUT,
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
