"""An MCP server as a source of tools."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from turnstate.errors import ToolError, UsageError, needs_extra
from turnstate.journal.ledger import Effect
from turnstate.machine.document import suggest
from turnstate.support import credentials
from turnstate.support.blocking import on_shared_loop
from turnstate.support.credentials import SecretsAndTokens
from turnstate.support.escaping import checked_headers
from turnstate.support.forks import PerProcess
from turnstate.tools.base import Tool, legal_name
from turnstate.tools.declare import ToolOptions
from turnstate.tools.mcp.selection import Selection

if TYPE_CHECKING:
    import httpx2
    import mcp.types

    from turnstate.tools.mcp.connection import Link

T = TypeVar("T")
Names = Collection[str] | Callable[[str], object]


class MCPServer:
    """An MCP server as a source of tools: a `command` to start, or a `url`.

    It starts with the first run that needs it. It stops at the end of `with`, at `close()`, or when
    Python exits. [MCP](mcp.md) describes the options.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        transport: Literal["auto", "http", "sse"] = "auto",
        auth: "httpx2.Auth | None" = None,
        name: str = "mcp",
        tools: Names | None = None,
        exclude: Collection[str] = (),
        approval: bool | Names = False,
        polls: Collection[str] = (),
        trust: bool = False,
        effects: Mapping[str, Effect] | None = None,
        timeout: float | None = 120,
        secrets: Collection[str] = (),
    ) -> None:
        if (command is None) == (url is None):
            raise UsageError(f"The MCP server {name!r} needs either a command or a url.")
        lists = args, tools, exclude, approval, polls, secrets
        if any(isinstance(value, str) for value in lists):
            raise UsageError(
                "args, tools, exclude, approval, polls and secrets take lists, not a string."
            )
        if any(isinstance(value, Mapping) for value in (tools, exclude, approval)):
            raise UsageError("tools, exclude and approval take lists of names, not mappings.")
        if url is not None and not url.startswith(("http://", "https://")):
            raise UsageError(f"The url of the MCP server {name!r} must begin with http(s)://.")
        for effect in ["write", *(effects or {}).values()]:
            ToolOptions(effect, timeout=timeout)
        with needs_extra("mcp", "An MCP server"):
            from httpx2 import Auth

            from turnstate.tools.mcp.connection import Link
            from turnstate.tools.mcp.transports import OVER_HTTP, Stdio, Transport
        if transport not in OVER_HTTP:
            raise UsageError(
                f"There is no transport {transport!r}. {suggest(str(transport), OVER_HTTP)}"
            )
        if url is None and (auth is not None or transport != "auto"):
            raise UsageError(f"auth and transport are for a url, and {name!r} has a command.")
        if not isinstance(auth, Auth | None):
            raise UsageError(
                "auth takes an httpx2.Auth, such as BrowserAuth, ClientCredentialsAuth or "
                "BearerAuth from mcp.client.oauth."
            )
        self.name = name
        self.ever_listed = frozenset[str]()  # Also the tools that are not offered.
        self._wanted, self._exclude, self._approval = tools, exclude, approval
        self._trust, self._effects, self._timeout = trust, dict(effects or {}), timeout
        self._polls = polls
        self._secrets = SecretsAndTokens(
            credentials.certain(*secrets)
            | credentials.in_request(url or "", (headers or {}).items())
            | credentials.in_fields(env)
            | credentials.in_command([os.fspath(command or ""), *map(str, args)])
        )
        if url is None:
            way: Transport = Stdio(os.fspath(command or ""), list(args), dict(env or {}), cwd)
        else:
            way = OVER_HTTP[transport](url, checked_headers(headers or {}), auth, self._secrets)
        self._links = PerProcess(lambda: Link(name, way, self._secrets))

    @property
    def _link(self) -> "Link":
        """The process's link. A forked child starts its own server, and leaves its parent's."""
        return self._links.get()

    def __repr__(self) -> str:
        return f"MCPServer(name={self.name!r})"

    async def listing(self) -> dict[str, "mcp.types.Tool"]:
        from turnstate.tools.mcp.remote_tools import is_for_the_model

        atexit.unregister(self.close)
        atexit.register(self.close)
        listing = await self._from_any_loop(self._link.list_tools())
        self.ever_listed = seen = self.ever_listed.union(listing)
        excluded = [x for x in self._exclude if x not in map(legal_name, seen)]
        for names in (self._wanted, self._effects, self._polls, excluded):
            self._require_among(names, seen)
        if isinstance(self._wanted, Selection):
            self._require_among(self._wanted.unmatched(seen), seen)
        # A name that is misspelt, or that the server has changed, would lose a tool its approval.
        self._require_among(self._approval, listing)
        wanted = True if self._wanted is None else self._wanted
        return {
            name: listed
            for name, listed in listing.items()
            if is_for_the_model(listed)
            and not {name, legal_name(name)} & {*self._exclude}
            and _is_among(name, wanted)
        }

    def refuse_misspelt(self, listed: Collection[str]) -> None:
        # An exclusion at the top of a file may be meant for any server, so `listed` has them all.
        if isinstance(self._wanted, Selection):
            for name in self._wanted.misspelt(listed):
                raise UsageError(
                    f"No MCP server has the excluded tool {name!r}. {suggest(name, listed)}"
                )

    def _require_among(self, names: bool | Names | None, listed: Collection[str]) -> None:
        known = {*listed, *(map(legal_name, listed) if isinstance(names, Selection) else ())}
        named = names.plain_names if isinstance(names, Selection) else names
        for name in named if isinstance(named, Collection) else ():
            if name not in known:
                raise UsageError(
                    f"The MCP server {self.name!r} has no tool {name!r}. {suggest(name, listed)}"
                )

    def tool(self, listed: "mcp.types.Tool", name: str) -> Tool:
        from turnstate.tools.mcp.remote_tools import RemoteTool

        own_name = listed.name
        hints = listed.annotations if self._trust else None
        hinted: Effect = "write"
        if hints and (hints.read_only_hint or hints.idempotent_hint):
            hinted = "read" if hints.read_only_hint else "idempotent"
        effect = self._effects.get(own_name, hinted)
        needs_approval, polls = _is_among(own_name, self._approval), own_name in self._polls
        options = ToolOptions(effect, needs_approval, self._timeout, polls=polls)

        async def call(arguments: dict[str, Any]) -> "mcp.types.CallToolResult":
            return await self._call(own_name, arguments, may_write=effect != "read")

        try:
            return RemoteTool(name, listed, options, call, self._secrets)
        except UsageError as error:
            raise UsageError(self._secrets.hide(str(error))) from None

    async def _call(
        self, name: str, arguments: dict[str, Any], may_write: bool
    ) -> "mcp.types.CallToolResult":
        # Whoever takes it first decides: the link's thread that it sends, or a stop that it won't.
        first = threading.Lock()
        is_sent = False

        def on_send() -> None:
            nonlocal is_sent
            is_sent = is_sent or first.acquire(blocking=False)
            if not is_sent:
                raise asyncio.CancelledError

        try:
            return await self._from_any_loop(self._link.call(name, arguments, may_write, on_send))
        except asyncio.CancelledError:
            if first.acquire(blocking=False):
                raise ToolError(
                    f"The call was stopped before the MCP server {self.name!r} was ready. "
                    "It was not sent."
                ) from None
            raise

    def close(self) -> None:
        """Stop the server, and wait for it. A later run starts it again."""
        atexit.unregister(self.close)
        on_shared_loop(self._link.close()).result()

    async def aclose(self) -> None:
        """Stop the server and wait for it, from async code."""
        atexit.unregister(self.close)
        await self._from_any_loop(self._link.close())

    async def _from_any_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Do the work on the shared event loop, to which the connection belongs."""
        with self._secrets.hidden_in_logs():
            future = on_shared_loop(work)
        return await asyncio.wrap_future(future)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _is_among(name: str, names: bool | Names) -> bool:
    if isinstance(names, bool):
        return names
    return bool(names(name)) if callable(names) else name in names
