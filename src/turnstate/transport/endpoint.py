"""Where an agent's requests go. Nothing heavy is imported until the first of them."""

import asyncio
import importlib
import inspect
from collections.abc import AsyncGenerator
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from turnstate.errors import UsageError
from turnstate.support.forks import PerProcess
from turnstate.support.threads import in_thread
from turnstate.transport.gate import Gate
from turnstate.transport.own_client import keep_loops_apart

if TYPE_CHECKING:
    from turnstate.transport.connection import Connection
    from turnstate.transport.ollama import WindowCheck

_LIBRARIES = {"responses": "openai", "chat": "openai", "messages": "anthropic", "ollama": "httpx2"}
_imported: set[str] = set()


class Endpoint:
    def __init__(
        self,
        protocol: str,
        base_url: str | None,
        api_key: str | None,
        client: Any,
        headers: dict[str, str],
        max_concurrent: int | None,
    ) -> None:
        if max_concurrent is not None and not (type(max_concurrent) is int and max_concurrent > 0):
            raise UsageError(f"max_concurrent must be 1 or more; got {max_concurrent!r}.")
        if client is not None:
            _check_client(protocol, client, base_url or api_key)
            keep_loops_apart(client, _LIBRARIES[protocol])
        if base_url is not None:
            _check_url(base_url := str(base_url))
        api_key = api_key and api_key.strip()
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UsageError("api_key holds a character that an HTTP header cannot carry.")
        self.gate = PerProcess(partial(Gate, max_concurrent))
        self._protocol = protocol
        self._window_check: WindowCheck | None = None
        self._settings = (base_url, api_key, client, headers)
        self._by_loop = PerProcess(
            dict[asyncio.AbstractEventLoop, "tuple[Connection, AsyncGenerator[None, None]]"]
        )

    @property
    def destination(self) -> tuple[str, str | None]:
        """The address and the key, as they were given."""
        base_url, api_key, client, _ = self._settings
        return str(getattr(client, "base_url", base_url)), getattr(client, "api_key", api_key)

    async def connection(self) -> "Connection":
        """Return the running event loop's connection. Sockets belong to the loop they began on."""
        loop, library = asyncio.get_running_loop(), _LIBRARIES[self._protocol]
        if library not in _imported:
            # This takes seconds, in which the application's other tasks should go on.
            for name in (library, "aiohttp"):
                await in_thread(importlib.import_module, name)
            _imported.add(library)
        # Other threads use it too. Each adds only its own loop, and removes only closed ones.
        if loop not in (by_loop := self._by_loop.get()):
            for closed in filter(lambda other: other.is_closed(), by_loop.copy()):
                by_loop.pop(closed, None)
            connection = self._connect()
            by_loop[loop] = connection, (closer := _close_with_loop(connection))
            await anext(closer)
        return by_loop[loop][0]

    def _connect(self) -> "Connection":
        from turnstate.transport.ollama import OllamaConnection, WindowCheck
        from turnstate.transport.sdk import SDKS, SdkConnection

        if (sdk := SDKS.get(self._protocol)) is None:
            return OllamaConnection(*self._settings)
        connection = SdkConnection(sdk, *self._settings)
        if connection.route.is_imitation:
            self._window_check = self._window_check or WindowCheck()
            connection.prompt_fit = partial(self._window_check.fit, connection)
        return connection


def url_variable(protocol: str) -> str:
    """Return the environment variable that says where a model without a `base_url` is."""
    from turnstate.transport.ollama import URL_VARIABLE
    from turnstate.transport.sdk import SDKS

    return SDKS[protocol].url_variable if protocol in SDKS else URL_VARIABLE


async def _close_with_loop(connection: "Connection") -> AsyncGenerator[None, None]:
    """Close the connection when asyncio finalises the generator, at the latest with its loop."""
    try:
        yield
    finally:
        await connection.aclose()


def _check_url(base_url: str) -> None:
    try:
        parts = urlsplit(base_url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or not base_url.isprintable() or " " in base_url:
        raise UsageError("base_url must be a whole URL, such as 'http://localhost:11434/v1'.")


def _check_client(protocol: str, client: Any, other_settings: str | None) -> None:
    library = _LIBRARIES[protocol]
    libraries = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
    if library not in libraries or not inspect.iscoroutinefunction(getattr(client, "post", None)):
        raise UsageError(
            f"client= for the {protocol!r} protocol must be an async client of the {library!r} "
            f"package; got {type(client).__name__}."
        )
    if other_settings:
        raise UsageError("With client=, set the base URL and the key on that client instead.")
