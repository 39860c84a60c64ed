"""The parts of a request to Ollama's /api/chat."""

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
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.ollama.reader import OllamaReader
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.schemas.shown import for_ollama
from turnstate.protocols.values import JSON, Object


class Ollama(Protocol):
    name = "ollama"
    path = "/api/chat"
    owned_fields = ("model", "messages", "stream", "truncate", "shift")
    cap_fields = ("options.num_predict",)
    vendor_needs_cap = True
    format_silences_tools = True
    format_field = "format"
    reads_pdfs = False

    def declare(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]:
        return [{"type": "function", "function": _function(tool)} for tool in tools]

    def output_format(self, schema: Object) -> Object:
        return {"format": schema}

    def body(self, request: Request) -> Object:
        return {
            "model": request.model,
            **present(tools=request.tools, options=present(num_ctx=request.window)),
            "messages": system_messages(request),
            "stream": True,
            # By default Ollama makes room by dropping the oldest messages, the task included.
            "truncate": False,
            "shift": False,
        }

    def results(self, results: Sequence[ToolResult]) -> list[JSON]:
        return [
            {
                "role": "tool",
                "tool_name": result.call.name,
                "tool_call_id": result.call.id,
                **self.user_content(result.parts),
            }
            for result in results
        ]

    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        entries = [
            {"id": x.id, "function": {"name": x.name, "arguments": x.arguments}} for x in calls
        ]
        return [turn[0] | {"tool_calls": entries}]

    def user_content(self, parts: Parts) -> Object:
        images = [part.base64 for part in parts if isinstance(part, Media) and part.is_image]
        texts = [
            part if isinstance(part, str) else "[Left out: a PDF, which Ollama cannot read.]"
            for part in parts
            if isinstance(part, str) or not part.is_image
        ]
        return {"content": "\n\n".join(texts)} | present(images=images)

    def unanswered_calls(self, history: Sequence[Object]) -> list[str]:
        return unanswered_in_messages(history)

    def reader(self, id_prefix: str, earlier: Reply | None = None) -> Reader:
        return OllamaReader(id_prefix)


def _function(tool: ToolSchema) -> Object:
    """At a schema's root, Ollama drops the description too."""
    parameters = for_ollama(tool.parameters)
    description = f"{tool.description} {parameters.pop('description', '')}".strip()
    return {"name": tool.name, "description": description, "parameters": parameters}
