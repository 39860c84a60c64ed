"""Fold the events of a Messages stream."""

from dataclasses import dataclass, field

from turnstate.protocols.base import Aside, Reader
from turnstate.protocols.reply import Reply, Usage, WireCall, function_call
from turnstate.protocols.values import (
    JSON,
    Malformed,
    Object,
    clean_text,
    count_in,
    object_in,
    objects_in,
    text_in,
)
from turnstate.protocols.wire.snapshots import Sighting, joined_arguments, superseded

PASSIVE_BLOCKS = {
    *("text", "thinking", "redacted_thinking", "container_upload", "fallback"),
    "mcp_tool_listing",
}
SERVER_CALLS = {"server_tool_use", "mcp_tool_use"}
_JOINED_DELTAS = {"text_delta": "text", "thinking_delta": "thinking"}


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
    def sighting(self) -> Sighting | None:
        if self.fields.get("type") != "tool_use" or self.fields.get("incomplete"):
            return None
        return Sighting(self.call(text_in(self.fields.get("id"))), self.index)

    def for_handler(self, call: WireCall) -> WireCall:
        """One handler serves a whole toolset, and is told which member was called."""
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
        if reason := text_in(self._message.get("stop_reason")):
            self.trigger = f"wire.{reason}"
        else:
            raise Malformed("the message ended without a stop reason")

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
        needless = superseded([x.sighting for x in self._blocks]) if self._blocks[1:] else {}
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
        read = count_in(part.get("cache_read_input_tokens"))
        written = count_in(part.get("cache_creation_input_tokens"))
        total += Usage(
            count_in(part.get("input_tokens")) + read + written,
            count_in(part.get("output_tokens")),
            read,
            written,
            count_in(object_in(part.get("output_tokens_details")).get("thinking_tokens")),
            cache_write_1h_tokens=count_in(
                object_in(part.get("cache_creation")).get("ephemeral_1h_input_tokens")
            ),
            web_searches=count_in(
                object_in(part.get("server_tool_use")).get("web_search_requests")
            ),
        )
    return total if total.total_tokens else None
