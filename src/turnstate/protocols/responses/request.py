"""The parts of a request to OpenAI Responses."""

from collections.abc import Mapping, Sequence
from urllib.parse import quote

from turnstate.protocols.base import Protocol, Reader, Request, ToolResult, ToolSchema, present
from turnstate.protocols.media import OPENAI_IMAGES, Parts
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.responses.reader import ResponsesReader
from turnstate.protocols.responses.results import content, result_items
from turnstate.protocols.schemas.strict import openai_schema
from turnstate.protocols.server_actions import ServerAction, in_items
from turnstate.protocols.values import (
    JSON,
    Object,
)

# Here, unlike on Chat, a schema is strict unless the request says otherwise.
_NOT_STRICT = {"strict": False}
_CLIENT_BUILT_INS = ("shell", "local_shell", "apply_patch", "computer", "tool_search")


class Responses(Protocol):
    name = "responses"
    path = "/responses"
    history_field = "input"
    owned_fields = (
        *("model", "input", "instructions", "stream"),
        *("previous_response_id", "conversation"),
    )
    cap_fields = ("max_output_tokens",)
    format_field = "text.format"
    image_limit = OPENAI_IMAGES
    stores_responses = True

    def declare(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]:
        return [
            {"type": "function", "name": tool.name, "description": tool.description}
            | _NOT_STRICT
            | openai_schema(
                "parameters", tool.parameters, wants_strict=wants_strict and not tool.is_raw
            )
            for tool in tools
        ]

    def output_format(self, schema: Object) -> Object:
        wanted = (
            {"type": "json_schema", "name": "answer"}
            | _NOT_STRICT
            | openai_schema("schema", schema, wants_strict=True)
        )
        return {"text": {"format": wanted}}

    def body(self, request: Request) -> Object:
        optional = present(instructions=request.instructions, tools=request.tools)
        if not request.may_be_stored:
            optional["store"] = False
        return {"model": request.model, **optional, "input": [], "stream": True}

    def results(self, results: Sequence[ToolResult]) -> list[JSON]:
        return result_items(list(results))

    def model_turn(self, text: str) -> list[Object]:
        return super().model_turn(text) if text else []

    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        return [*turn] + [
            {"type": "function_call", "call_id": x.id, "name": x.name, "arguments": x.text}
            for x in calls
        ]

    def user_content(self, parts: Parts) -> Object:
        return {"content": content(parts)}

    def unanswered_calls(self, history: Sequence[Object]) -> list[str]:
        calls = [x for x in history if x.get("type") in ("function_call", "custom_tool_call")]
        answered = {x.get("call_id") for x in history if str(x.get("type")).endswith("_output")}
        return [str(call.get("call_id")) for call in calls if call.get("call_id") not in answered]

    def carried_over(self, history: Sequence[JSON], *, has_prompt: bool) -> list[JSON]:
        """An approval whose call was never seen may have been acted on. It is not sent twice."""
        used = {x.get("approval_request_id") for x in history if x.get("type") == "mcp_call"}
        withdrawn = {"approve": False, "reason": "Withdrawn. Whether it already ran is not known."}
        return [
            item | withdrawn
            if item.get("approve") and item.get("approval_request_id") not in used
            else item
            for item in history
        ]

    def built_in(self, declaration: Mapping[str, JSON]) -> tuple[str, str] | None:
        if declaration["type"] == "custom":
            return str(declaration.get("name")), "custom_tool_call"
        name = str(declaration["type"]).removesuffix("_use_preview")
        return (name, f"{name}_call") if name in _CLIENT_BUILT_INS else None

    def runs_on_server(self, call: WireCall) -> bool:
        return call.type == "mcp_approval_request"

    def needs_confirmation(self, call: WireCall) -> bool:
        return call.type == "computer_call" and "pending_safety_checks" in (call.arguments or ())

    def stored_at(self, response_id: str, after_event: int | None = None) -> str:
        # The id is the server's text: it must not climb to another path.
        path = f"{self.path}/{quote(response_id, safe='').replace('.', '%2E')}"
        return path if after_event is None else f"{path}?stream=true&starting_after={after_event}"

    def cancelled_at(self, response_id: str) -> str:
        return f"{self.stored_at(response_id)}/cancel"

    def server_actions(self, replies: Sequence[Reply]) -> list[ServerAction]:
        items = (item for reply in replies for item in reply.items)
        return list(in_items(items, {call.id for reply in replies for call in reply.calls}))

    def reader(self, id_prefix: str, earlier: Reply | None = None) -> Reader:
        return ResponsesReader(id_prefix, earlier)
