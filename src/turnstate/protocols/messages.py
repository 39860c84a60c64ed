"""Anthropic Messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from turnstate.protocols.base import Protocol, Reader, Request, ToolResult, ToolSchema, present
from turnstate.protocols.reply import Reply, Usage, WireCall, function_call
from turnstate.protocols.schemas import strict_for_anthropic, subschemas
from turnstate.protocols.values import (
    JSON,
    Malformed,
    Object,
    count_in,
    object_in,
    objects_in,
    text_in,
)

PASSIVE_BLOCKS = {
    *("text", "thinking", "redacted_thinking", "container_upload", "fallback"),
    "mcp_tool_listing",
}
SERVER_CALLS = {"server_tool_use", "mcp_tool_use"}
_JOINED_DELTAS = {"text_delta": "text", "thinking_delta": "thinking"}

# The strict tools of a request compile into one grammar, and too large a one is a 400.
_MAX_STRICT_TOOLS = 16
_MAX_STRICT_BRANCHES = 12


class Messages(Protocol):
    name = "messages"
    path = "/v1/messages"
    owned_fields = ("model", "messages", "system", "stream")
    cap_fields = ("max_tokens",)
    vendor_needs_cap = True

    def declare(self, tools: Sequence[ToolSchema]) -> list[Object]:
        declared, tools_left, branches_left = [], _MAX_STRICT_TOOLS, _MAX_STRICT_BRANCHES
        for tool in tools:
            entry = {"name": tool.name, "description": tool.description}
            strict = strict_for_anthropic(tool.parameters)
            if strict and tools_left and (branches := _branches(strict)) <= branches_left:
                tools_left, branches_left = tools_left - 1, branches_left - branches
                declared.append({**entry, "input_schema": strict, "strict": True})
            else:
                declared.append({**entry, "input_schema": tool.parameters})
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
        history = list(request.history)
        return {"model": request.model, **optional, "messages": history, "stream": True}

    def results(self, results: Sequence[ToolResult]) -> list[JSON]:
        blocks = [
            {"type": "tool_result", "tool_use_id": result.call.id, "content": result.text}
            | present(is_error=result.is_error)
            for result in results
        ]
        return [{"role": "user", "content": blocks}]

    def reader(self, id_prefix: str, earlier: Reply | None = None) -> Reader:
        return MessagesReader(id_prefix)

    def before_new_prompt(self, history: Sequence[JSON]) -> list[JSON]:
        """Leave out server calls that never ran: the API accepts no user text after one."""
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


def _branches(schema: Object) -> int:
    return sum(
        ("anyOf" in part) + len(part.get("properties", {}).keys() - part.get("required", []))
        for part in subschemas(schema)
    )


@dataclass(slots=True)
class _Block:
    fields: Object
    pieces: dict[str, list[str]] = field(default_factory=dict)
    json_pieces: list[str] = field(default_factory=list)

    def assembled(self) -> Object:
        return self.fields | {
            key: text_in(self.fields.get(key)) + "".join(pieces)
            for key, pieces in self.pieces.items()
        }

    def call(self, call_id: str) -> WireCall:
        arguments = "".join(self.json_pieces) or self.fields.get("input")
        kind = "toolset" if self.fields.get("toolset_name") else "function"
        return function_call(call_id, text_in(self.fields.get("name")), arguments, type=kind)


class MessagesReader(Reader):
    def __init__(self, id_prefix: str) -> None:
        super().__init__(id_prefix)
        self._message: Object = {}
        self._usage: Object = {}
        self._blocks: list[_Block] = []
        self._by_index: dict[JSON, _Block] = {}

    def feed(self, frame: Object) -> None:
        kind = frame.get("type")
        if kind == "content_block_delta":
            self._add(self._by_index[frame["index"]], frame["delta"])
        elif kind == "content_block_start":
            self._by_index[frame["index"]] = self._open(object_in(frame["content_block"]))
        elif kind == "content_block_stop":
            self._close(frame)
        elif kind == "message_start":
            self._start(object_in(frame["message"]))
        elif kind == "message_delta":
            self._update(object_in(frame.get("delta")), frame.get("usage"))
        elif kind == "message_stop":
            self._stop()
        elif kind == "message" or (kind is None and "stop_reason" in frame):
            self._start(frame)
            self._stop()
        elif kind in ("ping", None):
            return
        self.progress += 1

    def _start(self, message: Object) -> None:
        if self._blocks:
            raise Malformed("a second message started inside the first")
        self.response_id = text_in(message.get("id")) or None
        self._update(message, message.get("usage"))
        for index, block in enumerate(objects_in(message.get("content"))):
            self._by_index[index] = self._open(block)

    def _update(self, fields: Object, usage: JSON) -> None:
        # Counts are cumulative, and a null means "no news".
        self._message |= {key: value for key, value in fields.items() if value is not None}
        self._usage |= {key: value for key, value in object_in(usage).items() if value is not None}

    def _stop(self) -> None:
        if reason := text_in(self._message.get("stop_reason")):
            self.trigger = f"wire.{reason}"
        else:
            raise Malformed("the message ended without a stop reason")

    def _open(self, fields: Object) -> _Block:
        self._blocks.append(block := _Block(dict(fields)))
        if fields.get("type") == "text" and fields.get("text"):
            self.texts.append(text_in(fields["text"]))
        return block

    def _add(self, block: _Block, delta: Object) -> None:
        kind = delta["type"]
        if key := _JOINED_DELTAS.get(kind):
            block.pieces.setdefault(key, []).append(piece := text_in(delta[key]))
            if key == "text":
                self.texts.append(piece)
        elif kind == "input_json_delta":
            block.json_pieces.append(text_in(delta["partial_json"]))
        elif kind == "citations_delta":
            block.fields["citations"] = [
                *objects_in(block.fields.get("citations")),
                delta["citation"],
            ]
        elif kind in ("signature_delta", "compaction_delta"):
            block.fields |= {key: value for key, value in delta.items() if key != "type"}

    def _close(self, frame: Object) -> None:
        block = self._by_index.get(frame["index"])
        if block and frame.get("incomplete"):
            block.fields["incomplete"] = True
        elif block and self.on_closed_call and block.fields.get("type") == "tool_use":
            self.on_closed_call(block.call(text_in(block.fields.get("id"))))

    def reply(self) -> Reply:
        details = object_in(self._message.get("stop_details"))
        reply = Reply(
            stop_reason=text_in(self._message.get("stop_reason")) or None,
            detail=text_in(details.get("category")) or None,
            usage=_usage(self._usage) if self.trigger else None,
            container=text_in(object_in(self._message.get("container")).get("id")) or None,
        )
        if reply.stop_reason == "refusal":
            reply.refusal = text_in(details.get("explanation"))
        content = []
        for block in self._blocks:
            reply.items.append(item := block.assembled())
            if item.get("incomplete"):
                # Only a fallback block makes up for a block that the server gave up on.
                reply.has_cut_items = True
            elif item.get("type") != "text" or item.get("text"):
                content.append(self._read_block(block, item, reply))
        reply.answer = reply.text
        if not self.trigger:
            reply.text = "".join(self.texts)
        if reply.answer.strip() or reply.calls or reply.server_items:
            reply.history = [{"role": "assistant", "content": content}]
        return reply

    def _read_block(self, block: _Block, item: Object, reply: Reply) -> Object:
        """Note what the block means, and return it in the form that goes back."""
        kind = text_in(item.get("type"))
        if kind == "text":
            reply.text += text_in(item["text"])
            reply.last_text += item["text"]
        elif kind == "tool_use":
            reply.calls.append(call := block.call(self._call_id(item.get("id"), reply.calls)))
            item["input"] = call.text if call.problem else call.arguments
            return item | {"id": call.id, "input": call.arguments or {}}
        elif kind in SERVER_CALLS:
            item["input"] = block.call("").arguments or {}
            reply.server_items.append(kind if kind == "mcp_tool_use" else text_in(item.get("name")))
            reply.last_text = ""
        elif kind.endswith("_tool_result") or kind == "compaction":
            reply.server_items.append(kind)
            reply.last_text = ""
        elif kind == "fallback":
            reply.has_cut_items = False
        elif kind not in PASSIVE_BLOCKS:
            reply.unknown_items.append(kind)
        return item


def _usage(usage: Object) -> Usage | None:
    # The top-level counts leave out the tokens spent on compaction.
    extra = [part for part in objects_in(usage.get("iterations")) if part["type"] == "compaction"]
    total = Usage()
    for part in [usage, *extra]:
        read = count_in(part.get("cache_read_input_tokens"))
        written = count_in(part.get("cache_creation_input_tokens"))
        total += Usage(
            count_in(part.get("input_tokens")) + read + written,
            count_in(part.get("output_tokens")),
            read,
            written,
            count_in(object_in(part.get("output_tokens_details")).get("thinking_tokens")),
        )
    return total if total.total_tokens else None
