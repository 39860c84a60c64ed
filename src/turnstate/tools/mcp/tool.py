"""One tool of an MCP server, and its results."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp import types

from turnstate.errors import ReportedError, UsageError
from turnstate.protocols.media import Media
from turnstate.protocols.values import wellformed
from turnstate.support.credentials import Secrets
from turnstate.tools.declare import Context, ToolOptions
from turnstate.tools.schema import SchemaTool

Send = Callable[[dict[str, Any]], Awaitable[types.CallToolResult]]


class RemoteTool(SchemaTool):
    def __init__(
        self, name: str, listed: types.Tool, options: ToolOptions, send: Send, secrets: Secrets
    ) -> None:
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
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ReportedError(self._secrets.hide(text) or "The server gave no details.")
        value = text if result.structured_content is None else result.structured_content
        value = self._secrets.hide_in_data(value)
        media = [part for part in parts if isinstance(part, Media)]
        return [*([value] if value != "" else []), *media] if media else value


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
