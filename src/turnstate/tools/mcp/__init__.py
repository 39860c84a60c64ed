"""Tools from MCP servers. Only `link` imports the `mcp` package."""
