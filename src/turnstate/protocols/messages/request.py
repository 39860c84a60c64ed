"""The parts of a request to Anthropic Messages."""

import re
from collections.abc import Mapping, Sequence

from turnstate.protocols.base import Protocol, Reader, Request, ToolResult, ToolSchema, present
from turnstate.protocols.media import ImageLimit, Media, Parts
from turnstate.protocols.messages.reader import SERVER_CALLS, MessagesReader
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.schemas.shown import for_anthropic
from turnstate.protocols.schemas.strict import strict_for_anthropic
from turnstate.protocols.schemas.walking import subschemas
from turnstate.protocols.server_actions import ServerAction, in_blocks
from turnstate.protocols.values import (
    JSON,
    Object,
)

# The strict tools of a request compile into one grammar, and too large a one is a 400.
_MAX_STRICT_TOOLS = 16
_MAX_STRICT_BRANCHES = 12


class Messages(Protocol):
    name = "messages"
    path = "/v1/messages"
    owned_fields = ("model", "messages", "system", "stream", "thread", "compaction", "resumption")
    cap_fields = ("max_tokens",)
    vendor_needs_cap = True
    format_field = "output_config.format"
    leaves_server_calls_open = True
    signs_history = True
    image_limit = ImageLimit(base64_bytes=10 * 2**20, pixels=8000)

    def declare(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]:
        declared, tools_left, branches_left = [], _MAX_STRICT_TOOLS, _MAX_STRICT_BRANCHES
        for tool in tools:
            entry = {"name": tool.name, "description": tool.description}
            shown = for_anthropic(tool.parameters)
            strict = strict_for_anthropic(shown) if wants_strict and not tool.is_raw else None
            if strict and tools_left and (branches := _branches(strict)) <= branches_left:
                tools_left, branches_left = tools_left - 1, branches_left - branches
                declared.append({**entry, "input_schema": strict, "strict": True})
            else:
                declared.append({**entry, "input_schema": shown})
        return declared

    def output_format(self, schema: Object) -> Object:
        strict = strict_for_anthropic(schema)
        if strict is None or _branches(strict) > _MAX_STRICT_BRANCHES:
            return {}
        return {"output_config": {"format": {"type": "json_schema", "schema": strict}}}

    def body(self, request: Request) -> Object:
        optional = present(
            system=request.instructions, tools=request.tools, container=request.container
        )
        return {"model": request.model, **optional, "messages": [], "stream": True}

    def results(self, results: Sequence[ToolResult]) -> list[JSON]:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": result.call.id,
                "content": list(map(_block, result.parts)) if result.media else result.text,
            }
            | present(is_error=result.is_error)
            | result.call.echo
            for result in results
        ]
        return [{"role": "user", "content": blocks}]

    def reader(self, id_prefix: str, earlier: Reply | None = None) -> Reader:
        return MessagesReader(id_prefix)

    def model_turn(self, text: str) -> list[Object]:
        return [{"role": "assistant", "content": [_block(text)] if text else []}]

    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        blocks = list(turn[0]["content"])
        blocks += (
            {"type": "tool_use", "id": x.id, "name": x.name, "input": x.arguments} for x in calls
        )
        return [turn[0] | {"content": blocks}]

    def user_content(self, parts: Parts) -> Object:
        return {"content": list(map(_block, parts))}

    def unanswered_calls(self, history: Sequence[Object]) -> list[str]:
        blocks = [b for m in history if isinstance(m["content"], list) for b in m["content"]]
        answered = {block.get("tool_use_id") for block in blocks}
        return [b["id"] for b in blocks if b["type"] == "tool_use" and b["id"] not in answered]

    def built_in(self, declaration: Mapping[str, JSON]) -> tuple[str, str] | None:
        if family := re.fullmatch(r"(computer|browser)_toolset_\d+", str(declaration["type"])):
            return family[1], "toolset"
        is_ours = re.fullmatch(r"(bash|text_editor|computer|memory)_\d+", str(declaration["type"]))
        return (str(declaration.get("name")), "function") if is_ours else None

    def server_actions(self, replies: Sequence[Reply]) -> list[ServerAction]:
        return list(in_blocks(block for reply in replies for block in reply.items))

    def carried_over(self, history: Sequence[JSON], *, has_prompt: bool) -> list[JSON]:
        """Leave out server calls that never ran: the API accepts no user text after one."""
        if not has_prompt:
            return list(history)
        listed = [message for message in history if isinstance(message["content"], list)]
        answered = {block.get("tool_use_id") for message in listed for block in message["content"]}
        kept = []
        for message in history:
            if isinstance(content := message["content"], list):
                content = [
                    block
                    for block in content
                    if block.get("type") not in SERVER_CALLS or block.get("id") in answered
                ]
            if content:
                kept.append({**message, "content": content})
        return kept


def _block(part: str | Media) -> Object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.type, "data": part.base64}
    return {"type": "image" if part.is_image else "document", "source": source}


def _branches(schema: Object) -> int:
    return sum(
        ("anyOf" in part) + len(part.get("properties", {}).keys() - part.get("required", []))
        for part in subschemas(schema)
    )
