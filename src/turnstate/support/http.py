"""The settings of turnstate's own HTTP clients: timeouts, certificates and proxies."""

import ipaddress
import os
import ssl
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from urllib.request import getproxies

import httpx2

from turnstate.errors import UsageError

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


def proxy_for(url: httpx2.URL) -> httpx2.Proxy | None:
    """Return None for a direct connection. Only the setting that applies has to be usable."""
    settings = getproxies()
    kind = url.scheme if settings.get(url.scheme) else "all"
    exceptions = settings.get("no", "").lower().replace(",", " ").split()
    if not settings.get(kind) or _is_local(url.host) or any(_covers(x, url) for x in exceptions):
        return None
    scheme, _, address = settings[kind].strip().rpartition("://")
    # Desktops write `socks` for version 5.
    scheme = {"": "http", "socks": "socks5"}.get(scheme.lower(), scheme)
    try:
        return httpx2.Proxy(f"{scheme}://{address}")
    except (ValueError, httpx2.InvalidURL):
        # The value may hold a password.
        raise UsageError(
            f"{kind.upper()}_PROXY is not the URL of an http, https or socks5 proxy"
        ) from None


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _covers(entry: str, url: httpx2.URL) -> bool:
    """Return whether an entry of NO_PROXY names the URL. urllib's own test knows no networks."""
    if entry == "*":
        return True
    try:
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        pass
    try:
        named = httpx2.URL(entry if "://" in entry else f"all://{entry}")
    except httpx2.InvalidURL:
        return False
    if named.scheme not in ("all", url.scheme) or named.port not in (None, url.origin.port):
        return False
    domain = named.host.removeprefix("*")
    return url.host == domain or url.host.endswith(f".{domain.removeprefix('.')}")
