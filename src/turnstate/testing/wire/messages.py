"""Anthropic Messages, as a server."""

import json
import re
from itertools import groupby

from turnstate.protocols.media import ImageLimit
from turnstate.protocols.values import JSON, Object
from turnstate.testing.script import Part, Step
from turnstate.testing.wire.base import (
    Rendered,
    Turn,
    Wire,
    as_object,
    check_for_anthropic,
    halves,
    interleaved,
    require,
    require_legal_name,
    sse,
)

_IMAGES = ImageLimit(base64_bytes=10_485_760, pixels=8000)
_REASONS = {"refusal": "refusal", "cap": "max_tokens", "pause": "pause_turn"}


def _blocks(part: Part, suffix: str, has_run: bool) -> list[tuple[Object, Object, list[Object]]]:
    """Return each block three ways: whole, as it starts, and as its deltas."""
    if part.kind == "item":
        return [(json.loads(part.text), json.loads(part.text), [])]
    if part.kind in ("text", "thinking"):
        block = {"type": part.kind, part.kind: part.text}
        deltas = [{"type": f"{part.kind}_delta", part.kind: piece} for piece in halves(part.text)]
        start = block | {part.kind: ""}
        if part.kind == "thinking":
            block["signature"] = f"signed:{part.text}"
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return [(block, start, deltas)]
    kind, prefix = ("tool_use", "toolu") if part.kind == "call" else ("server_tool_use", "srvtoolu")
    head: Object = {"type": kind, "id": f"{prefix}_{suffix}", "name": part.name, "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in halves(part.text)]
    blocks = [(head | {"input": as_object(part.text)}, head, deltas)]
    if part.kind == "server_call" and has_run:
        result = {"type": f"{part.name}_tool_result", "tool_use_id": head["id"], "content": []}
        blocks.append((result, result, []))
    return blocks


def _check_block(block: Object) -> None:
    kind = block["type"]
    require(kind != "text" or block["text"].strip(), "a text block is blank")
    require(kind != "thinking" or block.get("signature"), "no signature")
    require(isinstance(block.get("input", {}), dict), "a call's input is no object")
    if kind == "tool_use":
        require_legal_name(block["name"])
        require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"{block['id']!r} is no legal id")
    if kind == "image" and (data := block["source"].get("data")):
        limit = _IMAGES.passed_by(data)
        require(not limit, f"an image is over {limit}")
    if kind == "tool_result" and isinstance(block.get("content"), list):
        for inner in block["content"]:
            _check_block(inner)


class MessagesWire(Wire):
    path = "/v1/messages"
    keep_alive = sse({"type": "ping"})

    def render(self, step: Step, turn: Turn) -> Rendered:
        blocks = [
            block
            for index, part in enumerate(step.parts)
            for block in _blocks(part, f"{turn.number}_{index}", step.ending != "pause")
        ]
        usage = {"input_tokens": turn.input_tokens, "output_tokens": 1}
        message = {"id": f"msg_{turn.number}", "type": "message", "role": "assistant"}
        opening: Object = {**message, "content": [], "stop_reason": None, "usage": usage}
        events: list[Object] = [{"type": "message_start", "message": opening}]
        for is_call, run in groupby(enumerate(blocks), lambda x: x[1][0]["type"] == "tool_use"):
            streams = [
                [
                    {"type": "content_block_start", "index": index, "content_block": start},
                    *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
                    {"type": "content_block_stop", "index": index},
                ]
                for index, (_, start, deltas) in run
            ]
            events += interleaved(streams) if is_call else (e for s in streams for e in s)
        normal = "tool_use" if any(part.kind == "call" for part in step.parts) else "end_turn"
        stop = {"stop_reason": step.reason or _REASONS.get(step.ending, normal)}
        output = {"output_tokens": turn.output_tokens}
        return Rendered(
            [sse(event) for event in events],
            [
                sse({"type": "message_delta", "delta": stop, "usage": output}),
                sse({"type": "message_stop"}),
            ],
            {**message, **stop, "content": [block[0] for block in blocks], "usage": usage | output},
            signal_frames=2,
        )

    def check(self, body: Object) -> None:
        require(body.get("max_tokens"), "max_tokens is required")
        for tool in body.get("tools", ()):
            if "input_schema" in tool:
                check_for_anthropic(tool)
        due: list[str] = []
        seen: list[str] = []
        server_due: set[str] = set()
        for message in body["messages"]:
            content = message["content"]
            require(content, "a message is empty")
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            answers = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            require(sorted(answers) == sorted(due), f"calls {due} were answered by {answers}")
            leading = blocks[: len(answers)]
            require(all(b["type"] == "tool_result" for b in leading), "results must come first")
            if message["role"] == "user":
                require(not server_due or blocks == leading, "text follows an open server call")
            else:
                server_due = {block["id"] for block in blocks if block["type"] == "server_tool_use"}
                server_due -= {block.get("tool_use_id") for block in blocks}
            for block in blocks:
                _check_block(block)
            due = [block["id"] for block in blocks if block["type"] == "tool_use"]
            seen += due
        require(len(set(seen)) == len(seen), "two calls have one id")
        require(not due, f"these calls have no result: {due}")
        is_prefill = message["role"] == "assistant" and all(b["type"] == "text" for b in blocks)
        require(not is_prefill, "the history ends with the assistant's text")

    def results(self, history: list[Object]) -> list[str]:
        blocks = (b for m in history if isinstance(m["content"], list) for b in m["content"])
        return [block["content"] for block in blocks if block["type"] == "tool_result"]

    def error_body(self, error: Object) -> JSON:
        details = {"details": {"error_code": error["code"]}} if error.get("code") else {}
        inner = {"type": error["type"], "message": error["message"], **details}
        return {"type": "error", "error": inner}
