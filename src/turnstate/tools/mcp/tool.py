"""One tool of an MCP server, and its results."""

import functools
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp import types

from turnstate.errors import ReportedError, UsageError
from turnstate.protocols.media import Media
from turnstate.protocols.values import wellformed
from turnstate.support.credentials import Secrets
from turnstate.tools.declare import Context, ToolOptions
from turnstate.tools.endings import Noted
from turnstate.tools.mcp.listing import flaw_of
from turnstate.tools.schema import SchemaTool

Send = Callable[[dict[str, Any]], Awaitable[types.CallToolResult]]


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
        return Noted(whole, f"{said}\n{json.dumps(value, ensure_ascii=False)}")


def _says_more(text: str, data: Any) -> bool:
    """Whether a text is anything but the structured content once more."""
    same = [data]
    if isinstance(data, dict) and data.keys() == {"result"}:
        # Servers wrap a value that is no object like this, and send a text for each item of a list.
        inner = data["result"]
        same += [inner, *(inner if isinstance(inner, list) else ())]
    with suppress(ValueError, RecursionError):
        if json.loads(text) in same:
            return False
    return bool(text.strip()) and text not in same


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
