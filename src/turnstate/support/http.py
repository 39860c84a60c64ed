"""The settings of the HTTP clients that turnstate makes for itself."""

import ipaddress
import ssl
from functools import cache
from typing import Any

import httpx2

# Reads have no timeout of their own: `Limits.stall_seconds` also sees through keep-alives.
TIMEOUT = httpx2.Timeout(None, connect=10)
_MAX_ERROR_BYTES = 2**20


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


def client_settings(url: str | None) -> dict[str, Any]:
    return {
        "verify": _ssl_context(),
        "timeout": TIMEOUT,
        "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=8),
        "follow_redirects": True,
        # What is meant for a model on this machine must not go to a proxy.
        "trust_env": not (url and _is_local(httpx2.URL(url).host)),
        "event_hooks": {"response": [_shorten_error_body]},
    }
