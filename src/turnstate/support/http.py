"""The settings of the HTTP clients that turnstate makes for itself."""

import os
import ssl
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import httpx2

from turnstate.errors import UsageError
from turnstate.support.proxies import proxy_for

# Reads have no timeout of their own: `Limits.stall_seconds` also sees through keep-alives.
TIMEOUT = httpx2.Timeout(None, connect=10)
_MAX_ERROR_BYTES = 2**20

MakeTransport = Callable[[ssl.SSLContext, httpx2.Proxy | None], httpx2.AsyncBaseTransport]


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
    folder = os.environ.get("SSL_CERT_DIR")
    if folder and not os.environ.get("SSL_CERT_FILE") and not Path(folder).is_dir():
        raise UsageError(f"SSL_CERT_DIR names {folder!r}, which is not a folder")
    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        if not (file := os.environ.get("SSL_CERT_FILE")):
            raise
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"SSL_CERT_FILE names {file!r}, which cannot be read: {cause}") from None


def httpx2_transport(
    verify: ssl.SSLContext, proxy: httpx2.Proxy | None
) -> httpx2.AsyncBaseTransport:
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=8)
    return httpx2.AsyncHTTPTransport(verify=verify, proxy=proxy, limits=limits)


class _TransportForEachOrigin(httpx2.AsyncBaseTransport):
    """Reads the settings for proxies and certificates when a request first needs them."""

    def __init__(self, make: MakeTransport) -> None:
        self._make = make
        self._routes: dict[httpx2.Origin, tuple[httpx2.AsyncBaseTransport, bool]] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if (origin := request.url.origin) not in self._routes:
            self._routes[origin] = self._route_to(request.url)
        transport, has_proxy = self._routes[origin]
        try:
            return await transport.handle_async_request(request)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            if not has_proxy:
                raise
            cause = str(error) or type(error).__name__
            raise httpx2.ProxyError(f"through the proxy: {cause}") from None

    def _route_to(self, url: httpx2.URL) -> tuple[httpx2.AsyncBaseTransport, bool]:
        proxy = proxy_for(url)
        if url.scheme == "https" or (proxy and proxy.url.scheme == "https"):
            verify = _ssl_context()
        else:
            verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It trusts nobody, and is not used.
        return self._make(verify, proxy), proxy is not None

    async def aclose(self) -> None:
        for transport, _ in [*self._routes.values()]:
            await transport.aclose()


def client_settings(make_transport: MakeTransport = httpx2_transport) -> dict[str, Any]:
    return {
        "transport": _TransportForEachOrigin(make_transport),
        "timeout": TIMEOUT,
        # httpx2 would take every header but `Authorization` along to any other server.
        "follow_redirects": False,
        "event_hooks": {"response": [_shorten_error_body]},
    }
