"""The parts of a request to Chat Completions."""

from collections.abc import Sequence

from turnstate.protocols.base import (
    Protocol,
    Reader,
    Request,
    ToolResult,
    ToolSchema,
    present,
    system_messages,
    unanswered_in_messages,
)
from turnstate.protocols.chat.reader import ChatReader
from turnstate.protocols.media import OPENAI_IMAGES, Media, Parts
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.schemas.strict import openai_schema
from turnstate.protocols.values import JSON, Object


class Chat(Protocol):
    name = "chat"
    path = "/chat/completions"
    owned_fields = ("model", "messages", "stream")
    cap_fields = ("max_tokens", "max_completion_tokens")
    format_field = "response_format"
    image_limit = OPENAI_IMAGES
    needs_turn_after_results = True

    def declare(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]:
        return [
            {
                "type": "function",
                "function": {"name": tool.name, "description": tool.description}
                | openai_schema(
                    "parameters", tool.parameters, wants_strict=wants_strict and not tool.is_raw
                ),
            }
            for tool in tools
        ]

    def output_format(self, schema: Object) -> Object:
        wanted = {"name": "answer"} | openai_schema("schema", schema, wants_strict=True)
        return {"response_format": {"type": "json_schema", "json_schema": wanted}}

    def body(self, request: Request) -> Object:
        return {
            "model": request.model,
            **present(tools=request.tools),
            "messages": system_messages(request),
            "stream": True,
            **present(stream_options=request.wants_usage and {"include_usage": True}),
        }

    def results(self, results: Sequence[ToolResult]) -> list[JSON]:
        messages = [
            {"role": "tool", "tool_call_id": result.call.id, "content": result.text}
            for result in results
        ]
        # A tool's message can hold only text, so its media follow in a user's.
        media: Parts = [x for result in results for item in result.media for x in (str(item), item)]
        return [*messages, self.user_message(*media)] if media else list(messages)

    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        entries = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.text}}
            for x in calls
        ]
        return [turn[0] | {"tool_calls": entries}]

    def user_content(self, parts: Parts) -> Object:
        return {"content": list(map(_part, parts))}

    def unanswered_calls(self, history: Sequence[Object]) -> list[str]:
        return unanswered_in_messages(history)

    def reader(self, id_prefix: str, earlier: Reply | None = None) -> Reader:
        return ChatReader(id_prefix)


def _part(part: str | Media) -> Object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "file", "file": {"filename": part.filename, "file_data": part.url}}
