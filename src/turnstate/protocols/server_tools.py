"""The tools that a server runs by itself: which may change the world, and what they did."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from turnstate.protocols.reply import Reply
from turnstate.protocols.values import JSON, Object, json_or_text, without

SERVER_CALLS = {"server_tool_use", "mcp_tool_use"}
"""The blocks in which Messages calls them."""
# Searches and lookups, and tools that the client runs. Any other name may have effects.
_HARMLESS = re.compile(
    r"(web_search|web_fetch|file_search|x_search|tool_search|mcp_list_tools|clock|advisor"
    r"|image_generation|video_read|video_metadata|compaction|function|custom|namespace|computer"
    r"|browser_toolset|local_shell|apply_patch|memory|(bash|text_editor)_\d+)(_|$)"
)


_FRAME = ("type", "id", "call_id", "status", "execution", "created_by")


def may_have_effects(tool_name: str) -> bool:
    return not _HARMLESS.match(tool_name)


def writing_tools(params: Mapping[str, JSON]) -> list[list[str]]:
    """Return, for each tool in `params` that may have effects, the names that it goes by."""
    declared = [
        [tool.get("server_label"), tool.get("mcp_server_name"), tool.get("name"), tool["type"]]
        for tool in params.get("tools", ())
        if may_have_effects(str(tool.get("type") or "function"))
    ]
    declared += [[server.get("name"), "mcp_servers"] for server in params.get("mcp_servers") or ()]
    if params.get("prompt"):
        declared.append(["prompt"])
    return [[str(name) for name in names if name] for names in declared]


@dataclass(frozen=True)
class ServerAction:
    """One use of a tool that the provider runs itself, such as its web search."""

    id: str
    name: str
    arguments: JSON
    state: Literal["succeeded", "failed", "unknown"]
    result: JSON = None
    server: str | None = None
    """The label of a remote MCP server."""

    @property
    def may_write(self) -> bool:
        """Whether it may have changed something: all but searches, fetches and the like."""
        return self.server is not None or may_have_effects(self.name)


def actions_in(replies: Sequence[Reply]) -> list[ServerAction]:
    """Return what a server's tools did in the replies, which may be of any protocol."""
    items = [item for reply in replies for item in reply.items]
    client_ids = {call.id for reply in replies for call in reply.calls}
    return [*_in_blocks(items), *_in_items(items, client_ids)]


def _in_blocks(blocks: list[Object]) -> Iterator[ServerAction]:
    """Yield the actions in Messages blocks. A result can open a later response than its call."""
    results = {str(block.get("tool_use_id")): block for block in blocks}
    for block in blocks:
        if str(block.get("type")) in SERVER_CALLS:
            result = results.get(call_id := str(block.get("id")))
            content = result and result.get("content")
            has_failed = result and (result.get("is_error") or _is_failure(content))
            yield ServerAction(
                call_id,
                str(block.get("name")),
                block.get("input"),
                "unknown" if not result else "failed" if has_failed else "succeeded",
                content,
                block.get("server_name"),
            )


def _is_failure(content: JSON) -> bool:
    if isinstance(content, list):
        return any(map(_is_failure, content))
    if not isinstance(content, dict):
        return False
    outcome = content.get("outcome")
    return bool(
        str(content.get("type")).endswith("_error")
        or content.get("return_code")
        or (isinstance(outcome, dict) and outcome.get("exit_code", 1))
    )


def _in_items(items: list[Object], client_ids: set[str]) -> Iterator[ServerAction]:
    """Yield the actions in Responses items. A result is in its call, or in an output item."""
    outputs = {str(x.get("call_id")): x for x in items if str(x.get("type")).endswith("_output")}
    for item in items:
        kind, call_id = str(item.get("type")), item.get("call_id")
        is_call = kind.endswith("_call") or kind == "program"
        if not is_call or kind == "function_call" or str(call_id) in client_ids:
            continue
        needs_output = kind in ("shell_call", "program")
        ending = outputs.get(str(call_id), {} if needs_output else item) if call_id else item
        status, result = ending.get("status"), ending.get("output")
        has_failed = status == "failed" or ending.get("error") or _is_failure(result)
        has_succeeded = status == "completed" or (status is None and result is not None)
        arguments = item.get("arguments") or item.get("action") or item.get("code")
        if kind == "mcp_call":
            arguments = json_or_text(arguments) if isinstance(arguments, str) else arguments
        else:
            result = without(ending, *_FRAME)
        yield ServerAction(
            str(item.get("id") or call_id),
            str(item.get("name") or kind.removesuffix("_call")),
            arguments,
            "failed" if has_failed else "succeeded" if has_succeeded else "unknown",
            ending.get("error") or result,
            item.get("server_label"),
        )
