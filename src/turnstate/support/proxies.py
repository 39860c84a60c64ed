"""Choose the proxy for a URL, from the environment or the system's settings."""

import ipaddress
from urllib.request import getproxies

import httpx2

from turnstate.errors import UsageError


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
    """Whether an entry of NO_PROXY names the URL. urllib's own test knows no networks."""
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
