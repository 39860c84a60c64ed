"""An MCP server's tools and their results. One malformed tool does not cost the others."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import mcp
import pydantic
from mcp import types
from mcp.client import MCPMessage, SendNext
from mcp.types.methods import validate_server_result

from turnstate.errors import ReportedError, UsageError
from turnstate.protocols.media import Media
from turnstate.protocols.values import json_or_text, json_text, wellformed
from turnstate.support.credentials import Secrets
from turnstate.tools.declare import Context, ToolOptions
from turnstate.tools.results import Noted
from turnstate.tools.schema import SchemaTool

Listing = dict[str, types.Tool]

MAX_PAGES = 1000
_FLAW = "turnstate/flaw"


Send = Callable[[dict[str, Any]], Awaitable[types.CallToolResult]]


class EndlessList(Exception):
    """The server has more than `MAX_PAGES` pages of tools."""


async def read_listing(client: mcp.Client) -> Listing:
    tools = Listing()
    if client.server_capabilities.tools is None:
        return tools
    cursors: list[str | None] = [None]
    for _ in range(MAX_PAGES):
        # An empty cursor is a cursor, but some servers write it for none. Asked for that page, they
        # refuse, or begin again.
        may_be_over = cursors[-1] == ""
        try:
            page = await client.list_tools(cursor=cursors[-1])
        except mcp.MCPError as error:
            if may_be_over and error.code == types.INVALID_PARAMS:
                return tools
            raise
        listed = {tool.name: tool for tool in page.tools}
        if may_be_over and page.next_cursor in cursors and listed.keys() <= tools.keys():
            return tools
        tools |= listed
        if page.next_cursor is None:
            return tools
        cursors.append(page.next_cursor)
    raise EndlessList


def is_for_the_model(tool: types.Tool) -> bool:
    """Return whether a model may call the tool. An MCP app has some for its own buttons alone."""
    ui = (tool.meta or {}).get("ui")
    visibility = ui.get("visibility") if isinstance(ui, dict) else None
    return not isinstance(visibility, list) or "model" in visibility


def flaw_of(tool: types.Tool) -> str | None:
    """Say why a tool cannot be called, or what was wrong with the entry that it stands in for."""
    if tool.execution and tool.execution.task_support == "required":
        return "It runs only as an MCP task (taskSupport is required), and tasks are not supported."
    return (tool.meta or {}).get(_FLAW)


async def with_stand_ins(message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    """Replace each malformed tool in a listing, or the `mcp` package would refuse the page."""
    page = await send(message)
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page

    def checked(tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(schema := tool.get("inputSchema"), dict):
            # Servers often write `{}` for a tool without arguments.
            tool = tool | {"inputSchema": {"type": "object"} | schema}
        try:
            version = message.context.protocol_version
            validate_server_result("tools/list", version, page | {"tools": [tool]})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            flaw = f"{'.'.join(map(str, first['loc'][2:]))} is not valid: {first['msg']}."
            name = str(tool.get("name"))
            return {"name": name, "inputSchema": {"type": "object"}, "_meta": {_FLAW: flaw}}
        return tool

    return page | {"tools": [checked(tool) for tool in page["tools"] if isinstance(tool, dict)]}


class RemoteTool(SchemaTool):
    def __init__(
        self, name: str, listed: types.Tool, options: ToolOptions, send: Send, secrets: Secrets
    ) -> None:
        if flaw := flaw_of(listed):
            raise UsageError(flaw)
        description, schema = wellformed([listed.description or "", listed.input_schema])
        super().__init__(name, description, schema, options)
        self._send, self._secrets, self._result_schema = send, secrets, listed.output_schema

    def result_schema(self) -> dict[str, Any] | None:
        return self._result_schema

    def bound(self, arguments: dict[str, Any], context: Context[Any]) -> Callable[[], Any]:
        return functools.partial(self._call, arguments)

    async def _call(self, arguments: dict[str, Any]) -> Any:
        result = await self._send(arguments)
        parts = list(map(_part, result.content))
        texts = [part for part in parts if isinstance(part, str)]
        text, data = "\n".join(texts), result.structured_content
        if result.is_error:
            raise ReportedError(self._secrets.hide(text) or "The server gave no details.")
        value = self._secrets.hide_in_data(text if data is None else data)
        media = [part for part in parts if isinstance(part, Media)]
        whole = [*([value] if value != "" else []), *media] if media else value
        if data is None or not (news := [x for x in texts if _says_more(x, data)]):
            return whole
        said = self._secrets.hide_in_data("\n".join(news))
        return Noted(whole, f"{said}\n{json_text(value)}")


def _says_more(text: str, data: Any) -> bool:
    """Return whether a text is anything but the structured content once more."""
    same = [data]
    if isinstance(data, dict) and data.keys() == {"result"}:
        # Servers wrap a value that is no object like this, and send a text for each item of a list.
        inner = data["result"]
        same += [inner, *(inner if isinstance(inner, list) else ())]
    return bool(text.strip()) and text not in same and json_or_text(text) not in same


def _part(block: types.ContentBlock) -> str | Media:
    item = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(item, types.TextContent | types.TextResourceContents):
        return item.text
    if isinstance(item, types.ResourceLink):
        return f"[{item.name}: {item.uri}]"
    data = item.blob if isinstance(item, types.BlobResourceContents) else item.data
    with suppress(UsageError):
        return Media(item.mime_type or "", data)
    return f"[Left out: {item.mime_type} content, which a model cannot be shown.]"
