"""What a server's own tools did, read from the items of its responses."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from turnstate.protocols.server_tools import may_have_effects
from turnstate.protocols.values import JSON, Object

_FRAME = ("type", "id", "call_id", "status", "execution", "created_by")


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


def in_blocks(blocks: Iterable[Object]) -> Iterator[ServerAction]:
    """Messages. A call's result can open a later response, so they are paired by id."""
    blocks = list(blocks)
    results = {str(block.get("tool_use_id")): block for block in blocks}
    for block in blocks:
        if block.get("type") in ("server_tool_use", "mcp_tool_use"):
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


def in_items(items: Iterable[Object], client_ids: set[str]) -> Iterator[ServerAction]:
    """Responses. Some calls hold their result, and some are followed by an output item."""
    items = list(items)
    outputs = {str(x.get("call_id")): x for x in items if str(x.get("type")).endswith("_output")}
    for item in items:
        kind, call_id = str(item.get("type")), item.get("call_id")
        if not (kind.endswith("_call") or kind == "program") or str(call_id) in client_ids:
            continue
        if kind == "function_call":
            continue
        needs_output = kind in ("shell_call", "program")
        ending = outputs.get(str(call_id), {} if needs_output else item) if call_id else item
        status, result = ending.get("status"), ending.get("output")
        has_failed = status == "failed" or ending.get("error") or _is_failure(result)
        has_succeeded = status == "completed" or (status is None and result is not None)
        arguments = item.get("arguments") or item.get("action") or item.get("code")
        if kind == "mcp_call":
            with suppress(ValueError, TypeError, RecursionError):
                arguments = json.loads(str(arguments))
        else:
            result = {key: value for key, value in ending.items() if key not in _FRAME}
        yield ServerAction(
            str(item.get("id") or call_id),
            str(item.get("name") or kind.removesuffix("_call")),
            arguments,
            "failed" if has_failed else "succeeded" if has_succeeded else "unknown",
            ending.get("error") or result,
            item.get("server_label"),
        )
