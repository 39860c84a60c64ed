"""Read a server's list of tools, so that one malformed tool does not cost the others."""

from typing import Any

import mcp
import pydantic
from mcp import types
from mcp.client import MCPMessage, SendNext
from mcp.types.methods import validate_server_result

Listing = dict[str, types.Tool]

MAX_PAGES = 1000
_FLAW = "turnstate/flaw"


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
    """An MCP app can have tools that only its own buttons call."""
    ui = (tool.meta or {}).get("ui")
    visibility = ui.get("visibility") if isinstance(ui, dict) else None
    return not isinstance(visibility, list) or "model" in visibility


def flaw_of(tool: types.Tool) -> str | None:
    """Say why a tool cannot be called, or what was wrong with the entry that it stands in for."""
    if tool.execution and tool.execution.task_support == "required":
        return "It runs only as an MCP task (taskSupport is required), and tasks are not supported."
    return (tool.meta or {}).get(_FLAW)


async def with_stand_ins(message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    """Client middleware. The `mcp` package refuses a whole page for one malformed entry."""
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
