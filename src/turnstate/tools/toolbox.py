"""Sort what an agent is given as `tools=`, and name each tool once."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, TypeVar

from turnstate.errors import UsageError
from turnstate.protocols.base import Protocol
from turnstate.protocols.values import Object
from turnstate.support.logs import warn
from turnstate.tools.base import Tool, legal_name, with_digest
from turnstate.tools.declare import Context, name_of, options_of
from turnstate.tools.function import FunctionTool
from turnstate.tools.mcp.server import MCPServer
from turnstate.tools.typed import ContextFunction, OtherCallable


class AllTools(dict[str, Tool]):
    """An agent's own tools and those of its servers, by the names that the model sees."""

    def __init__(self, local: Mapping[str, Tool], listings: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(local)
        self.listings = listings
        self.left_out: dict[str, str] = {}
        """For each tool that cannot be used, why not."""

    def require_usable(self, names: Iterable[str], needed_by: str) -> None:
        for name in names:
            if name in self.left_out:
                raise UsageError(f"{needed_by} needs the tool {name!r}, {self.left_out[name]}")


D = TypeVar("D")
AnyTool = (
    ContextFunction[Callable[Concatenate[Context[D], ...], Any]]
    | OtherCallable
    | Tool
    | MCPServer
    | Mapping[str, Any]
)


class Toolbox:
    def __init__(
        self, given: Iterable[AnyTool[Any]], protocol: Protocol, like: "Toolbox | None" = None
    ) -> None:
        """Sort the given tools, reusing any that `like` has made of the same functions."""
        made = {id(x.made_of): x for x in like.local.values()} if like else {}
        if callable(given) or isinstance(given, Mapping | Tool | MCPServer):
            raise UsageError("tools must be a list.")
        self.local: dict[str, Tool] = {}
        self.sources: list[MCPServer] = []
        self.declarations: list[Object] = []
        """The provider's own tools."""
        self._latest: AllTools | None = None
        for entry in given:
            if isinstance(entry, MCPServer):
                self.sources.append(entry)
            elif isinstance(entry, Mapping):
                self.declarations.append(dict(entry))
            else:
                tool = entry if isinstance(entry, Tool) else made.pop(id(entry), None)
                tool = tool or _from_function(entry, protocol)  # type: ignore[arg-type]
                if self.local.setdefault(tool.name, tool) is not tool:
                    raise UsageError(
                        f"Two tools are named {tool.name!r}. Rename one with tool(name=...)."
                    )

    def covers(self, other: "Toolbox") -> bool:
        """Return whether this has each of the other's tools and servers."""
        return (
            all(_is_same(self.local.get(name), tool) for name, tool in other.local.items())
            and all(source in self.sources for source in other.sources)
            and all(declared in self.declarations for declared in other.declarations)
        )

    async def all_tools(self) -> AllTools:
        """Return every tool: the same object for as long as the servers list the same tools."""
        listings = await asyncio.gather(*(source.listing() for source in self.sources))
        if (tools := self._latest) is None or tools.listings != listings:
            listed = [name for source in self.sources for name in source.ever_listed]
            for source in self.sources:
                source.refuse_misspelt(listed)
            self._latest = tools = self._named(listings)
        return tools

    def _named(self, listings: Sequence[Mapping[str, Any]]) -> AllTools:
        """Name each server's tool: by its own name if it can, or with the server's in front.

        Task files know it by both, unless one is the name of another of the agent's tools.
        """
        tools = AllTools(self.local, listings)
        uses = Counter([*tools, *(legal_name(name) for names in listings for name in names)])
        for source, names in zip(self.sources, listings, strict=True):
            for own in sorted(names):
                name = legal_name(own if uses[legal_name(own)] == 1 else f"{source.name}_{own}")
                while (
                    name in tools
                    or name in tools.left_out
                    or (name != legal_name(own) and uses[name])
                ):
                    name = with_digest(name, f"{source.name}/{own}/{name}")
                try:
                    tools[name] = tool = source.tool(names[own], name)
                    tool.source = source
                    tool.aliases = legal_name(own), legal_name(f"{source.name}_{own}")
                except UsageError as error:
                    tools.left_out[name] = f"but that of {source.name!r} cannot be used. {error}"
                    warn("mcp_tool_left_out", server=source.name, tool=own, cause=str(error))
        for tool in (tool for tool in tools.values() if tool.source):
            tool.aliases = tuple(alias for alias in tool.aliases if alias not in tools)
        return tools


def _from_function(function: Callable[..., Any], protocol: Protocol) -> Tool:
    if not callable(function):
        raise UsageError(
            "A tool must be a function, an MCPServer, or a provider's own tool as a dict; "
            f"got {type(function).__name__}."
        )
    options, name, call_type = options_of(function), name_of(function), "function"
    if "type" in options.vendor:
        if (built_in := protocol.built_in(options.vendor)) is None:
            raise UsageError(
                f"{name} is declared as a built-in of type {options.vendor['type']!r}, which "
                f"clients do not run on the {protocol.name!r} protocol."
            )
        name, call_type = built_in
    if options.schema is None:
        tool: Tool = FunctionTool(function, name)
    else:
        from turnstate.tools.schema import SchemaFunctionTool

        tool = SchemaFunctionTool(function, name)
    tool.call_type, tool.made_of = call_type, function
    return tool


def _is_same(one: Tool | None, other: Tool) -> bool:
    if one is None or one.made_of is None:
        return one is other
    return (one.made_of, one.options) == (other.made_of, other.options)
