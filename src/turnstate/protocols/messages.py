"""Anthropic Messages: requests, and reading replies."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from turnstate.protocols.base import Aside, Protocol, Reader, Request, ToolResult, ToolSchema
from turnstate.protocols.media import ImageLimit, Media, Parts
from turnstate.protocols.reply import Reply, Usage, WireCall, function_call
from turnstate.protocols.schema_dialects import for_anthropic, strict_for_anthropic
from turnstate.protocols.schemas import subschemas
from turnstate.protocols.server_tools import SERVER_CALLS
from turnstate.protocols.snapshots import Snapshot, joined_arguments, superseded
from turnstate.protocols.values import (
    JSON,
    Malformed,
    Object,
    clean_text,
    count_at,
    object_in,
    objects_in,
    present,
    text_in,
    without,
)

# The strict tools of a request compile into one grammar, and too large a one is a 400.
_MAX_STRICT_TOOLS = 16
_MAX_STRICT_BRANCHES = 12


PASSIVE_BLOCKS = {
    "text", "thinking", "redacted_thinking", "container_upload", "fallback",
    "mcp_tool_listing",
}  # fmt: skip
_JOINED_DELTAS = {"text_delta": "text", "thinking_delta": "thinking"}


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
        blocks = []
        for result in results:
            content = list(map(_content_block, result.parts)) if result.media else result.text
            block = {"type": "tool_result", "tool_use_id": result.call.id, "content": content}
            blocks.append(block | present(is_error=result.is_error) | result.call.echo)
        return [{"role": "user", "content": blocks}]

    def reader(self, id_prefix: str) -> Reader:
        return MessagesReader(id_prefix)

    def model_turn(self, text: str) -> list[Object]:
        return [{"role": "assistant", "content": [_content_block(text)] if text else []}]

    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        blocks = list(turn[0]["content"])
        blocks += (
            {"type": "tool_use", "id": x.id, "name": x.name, "input": x.arguments} for x in calls
        )
        return [turn[0] | {"content": blocks}]

    def user_content(self, parts: Parts) -> Object:
        return {"content": list(map(_content_block, parts))}

    def unanswered_calls(self, history: Sequence[Object]) -> list[str]:
        blocks = _blocks_in(history)
        answered = {block.get("tool_use_id") for block in blocks}
        return [b["id"] for b in blocks if b["type"] == "tool_use" and b["id"] not in answered]

    def built_in(self, declaration: Mapping[str, JSON]) -> tuple[str, str] | None:
        if family := re.fullmatch(r"(computer|browser)_toolset_\d+", str(declaration["type"])):
            return family[1], "toolset"
        is_ours = re.fullmatch(r"(bash|text_editor|computer|memory)_\d+", str(declaration["type"]))
        return (str(declaration.get("name")), "function") if is_ours else None

    def carried_over(self, history: Sequence[JSON], *, has_prompt: bool) -> list[JSON]:
        """Leave out server calls that never ran: the API accepts no user text after one."""
        if not has_prompt:
            return list(history)
        blocks = _blocks_in(history)
        ran = {block.get("tool_use_id") for block in blocks}
        never_ran = [b for b in blocks if b.get("type") in SERVER_CALLS and b.get("id") not in ran]
        kept = []
        for message in history:
            if isinstance(content := message["content"], list):
                content = [block for block in content if block not in never_ran]
            if content:
                kept.append({**message, "content": content})
        return kept


def _blocks_in(history: Sequence[Object]) -> list[Object]:
    return [block for x in history if isinstance(x["content"], list) for block in x["content"]]


def _content_block(part: str | Media) -> Object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.type, "data": part.base64}
    return {"type": "image" if part.is_image else "document", "source": source}


def _branches(schema: Object) -> int:
    return sum(
        ("anyOf" in part) + len(part.get("properties", {}).keys() - part.get("required", []))
        for part in subschemas(schema)
    )


@dataclass(slots=True)
class _Block:
    fields: Object
    index: JSON
    pieces: dict[str, list[str]] = field(default_factory=dict)
    json_pieces: list[str] = field(default_factory=list)

    def assembled(self) -> Object:
        return self.fields | {
            key: text_in(self.fields.get(key)) + "".join(pieces)
            for key, pieces in self.pieces.items()
        }

    def call(self, call_id: str) -> WireCall:
        arguments = joined_arguments(self.json_pieces) or self.fields.get("input")
        return function_call(call_id, text_in(self.fields.get("name")), arguments)

    @property
    def snapshot(self) -> Snapshot | None:
        if self.fields.get("type") != "tool_use" or self.fields.get("incomplete"):
            return None
        return Snapshot(self.call(text_in(self.fields.get("id"))), self.index)

    def for_handler(self, call: WireCall) -> WireCall:
        """Address a toolset's call to its one handler, which is told the member's name."""
        if not (family := text_in(self.fields.get("toolset_name"))):
            return call
        arguments = call.text if call.problem else {"action": call.name, "input": call.arguments}
        echo = {"toolset_name": clean_text(family)}
        return function_call(call.id, family, arguments, type="toolset", echo=echo)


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
            self._open(object_in(frame["content_block"]), frame["index"])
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
            self._open(block, index)

    def _update(self, fields: Object, usage: JSON) -> None:
        # Counts are cumulative, and a null means "no news".
        self._message |= {key: value for key, value in fields.items() if value is not None}
        self._usage |= {key: value for key, value in object_in(usage).items() if value is not None}

    def _stop(self) -> None:
        if not (reason := text_in(self._message.get("stop_reason"))):
            raise Malformed("the message ended without a stop reason")
        self.trigger = f"wire.{reason}"

    def _open(self, fields: Object, index: JSON) -> None:
        self._blocks.append(block := _Block(dict(fields), index))
        self._by_index[index] = block
        if fields.get("type") == "text" and fields.get("text"):
            self.texts.append(text_in(fields["text"]))
        elif fields.get("type") == "tool_use":
            self.asides.append(Aside("", id(block), text_in(fields.get("name"))))

    def _add(self, block: _Block, delta: Object) -> None:
        kind = delta["type"]
        if key := _JOINED_DELTAS.get(kind):
            block.pieces.setdefault(key, []).append(piece := text_in(delta[key]))
            if key == "text":
                self.texts.append(piece)
            else:
                self.asides.append(Aside(piece))
        elif kind == "input_json_delta":
            block.json_pieces.append(piece := text_in(delta["partial_json"]))
            if block.fields.get("type") == "tool_use":
                self.asides.append(Aside(piece, id(block)))
        elif kind == "citations_delta":
            earlier = objects_in(block.fields.get("citations"))
            block.fields["citations"] = [*earlier, delta["citation"]]
        elif kind in ("signature_delta", "compaction_delta"):
            block.fields |= without(delta, "type")

    def _close(self, frame: Object) -> None:
        block = self._by_index.get(frame["index"])
        if block and frame.get("incomplete"):
            block.fields["incomplete"] = True
        elif block and self.on_closed_call and block.fields.get("type") == "tool_use":
            self.on_closed_call(block.for_handler(block.call(text_in(block.fields.get("id")))))

    def reply(self) -> Reply:
        details = object_in(self._message.get("stop_details"))
        reply = Reply(
            stop_reason=text_in(self._message.get("stop_reason")) or None,
            detail=text_in(details.get("category")) or None,
            usage=_usage(self._usage),
            container=text_in(object_in(self._message.get("container")).get("id")) or None,
        )
        if reply.stop_reason == "refusal":
            reply.refusal = text_in(details.get("explanation"))
        content = []
        needless = superseded([x.snapshot for x in self._blocks]) if self._blocks[1:] else {}
        for position, block in enumerate(self._blocks):
            reply.items.append(item := block.assembled())
            if position in needless:
                reply.is_altered = True
            elif item.get("incomplete"):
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
            call = block.call(self._call_id(item.get("id"), reply.calls))
            reply.calls.append(block.for_handler(call))
            reply.is_altered |= bool(call.problem) or call.id != item.get("id")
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
            reply.has_cut_items, reply.is_altered = False, True
        elif kind not in PASSIVE_BLOCKS:
            reply.unknown_items.append(kind)
        return item


def _usage(usage: Object) -> Usage | None:
    # The top-level counts leave out the tokens spent on compaction.
    extra = [part for part in objects_in(usage.get("iterations")) if part["type"] == "compaction"]
    total = Usage()
    for part in [usage, *extra]:
        read = count_at(part, "cache_read_input_tokens")
        written = count_at(part, "cache_creation_input_tokens")
        total += Usage(
            count_at(part, "input_tokens") + read + written,
            count_at(part, "output_tokens"),
            read,
            written,
            count_at(part, "output_tokens_details.thinking_tokens"),
            cache_write_1h_tokens=count_at(part, "cache_creation.ephemeral_1h_input_tokens"),
            web_searches=count_at(part, "server_tool_use.web_search_requests"),
        )
    return total if total.total_tokens else None
