"""An MCP server with awkward tools: `python mcp_shop.py LEDGER [FD]`. With FD it serves HTTP."""

import os
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

LEDGER = Path(sys.argv[1])
CENTS = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}
NOTHING = {"type": "object"}
READ_ONLY = types.ToolAnnotations(read_only_hint=True)
TOOLS = [
    types.Tool(name="pay", input_schema=CENTS),
    types.Tool(name="shop.balance/v2", input_schema=NOTHING, annotations=READ_ONLY),
    types.Tool(name="x" * 100, input_schema=NOTHING),
    types.Tool(name="chart", input_schema=NOTHING),
    types.Tool(name="pid", input_schema=NOTHING),
]


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    more = start + 2 < len(TOOLS)
    return types.ListToolsResult(
        tools=TOOLS[start : start + 2], next_cursor=str(start + 2) if more else None
    )


async def call_tool(context, params):
    def text(words):
        return [types.TextContent(type="text", text=words)]

    if params.name == "pay":
        cents = params.arguments["cents"]
        with LEDGER.open("a") as ledger:
            print(cents, file=ledger)
        if cents == 666:
            os._exit(1)
        if cents == 999:
            await anyio.sleep(60)
        return types.CallToolResult(content=text(f"paid {cents}"), is_error=cents == 13)
    if params.name == "chart":
        image = types.ImageContent(type="image", data="aGk=", mime_type="image/png")
        return types.CallToolResult(content=[*text("Sales."), image])
    if params.name == "pid":
        found = {"pid": os.getpid(), "variables": sorted(os.environ)}
        if request := context.request:
            found["team"] = request.headers.get("x-team")
        return types.CallToolResult(content=[], structured_content=found)
    return types.CallToolResult(content=text("42"), structured_content={"cents": 42})


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if len(sys.argv) > 2:
    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[2]), log_level="error")
else:
    anyio.run(over_stdio)
