"""OpenAI Responses, as a server."""

import json
from itertools import groupby, pairwise

from turnstate.protocols.values import Object
from turnstate.testing.script import Part, Step
from turnstate.testing.wire.base import (
    REFUSAL,
    Rendered,
    Turn,
    Wire,
    as_object,
    check_for_openai,
    halves,
    interleaved,
    require,
    require_legal_name,
    sse,
)

_DELTAS = {
    "text": "response.output_text.delta",
    "call": "response.function_call_arguments.delta",
    "thinking": "response.reasoning_summary_text.delta",
}


def _message(content: Object) -> Object:
    return {"type": "message", "role": "assistant", "content": [content]}


def _item(part: Part, suffix: str) -> Object:
    match part.kind:
        case "text":
            return _message({"type": "output_text", "text": part.text})
        case "thinking":
            summary = [{"type": "summary_text", "text": part.text}]
            return {
                "type": "reasoning",
                "summary": summary,
                "encrypted_content": f"sealed:{part.text}",
            }
        case "call":
            call_id = f"call_{suffix}"
            return {"type": "function_call", "call_id": call_id, "name": part.name} | {
                "arguments": part.text
            }
        case "server_call":
            return {"type": f"{part.name}_call", "status": "completed"}
    return dict(json.loads(part.text))


class ResponsesWire(Wire):
    base_path = "/v1"
    path = "/v1/responses"
    keep_alive = sse({"type": "keepalive"})
    history_field = "input"

    def render(self, step: Step, turn: Turn) -> Rendered:
        parts = list(step.parts)
        if step.ending == "refusal":
            parts.append(
                Part("item", json.dumps(_message({"type": "refusal", "refusal": REFUSAL})))
            )
        response: Object = {"id": f"resp_{turn.number}", "object": "response"}
        opening = response | {"status": "in_progress", "output": []}
        events: list[Object] = [{"type": "response.created", "response": opening}]
        items: list[Object] = []
        for is_call, run in groupby(parts, lambda part: part.kind == "call"):
            streams = []
            for part in run:
                at = {"output_index": len(items)}
                suffix = f"{turn.number}_{len(items)}"
                items.append(item := {"id": f"item_{suffix}"} | _item(part, suffix))
                pieces = halves(part.text) if part.kind in _DELTAS else []
                streams.append(
                    [
                        {"type": "response.output_item.added", **at, "item": _opened(item)},
                        *({"type": _DELTAS[part.kind], **at, "delta": piece} for piece in pieces),
                        {"type": "response.output_item.done", **at, "item": item},
                    ]
                )
            events += interleaved(streams) if is_call else (e for s in streams for e in s)
        word = step.reason or ("incomplete.max_output_tokens" if step.ending == "cap" else None)
        status, _, detail = (word or "completed").partition(".")
        usage = {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
        response |= {"status": status, "output": items, "usage": usage}
        if detail and status == "failed":
            response["error"] = {"code": detail, "message": "The response failed."}
        elif detail:
            response["incomplete_details"] = {"reason": detail}
        name = status if status in ("incomplete", "failed") else "completed"
        events.append({"type": f"response.{name}", "response": response})
        frames = [sse(event | {"sequence_number": number}) for number, event in enumerate(events)]
        return Rendered(frames[:-1], frames[-1:], response)

    def check(self, body: Object) -> None:
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                check_for_openai(tool)
        due: list[str] = []
        seen: set[str] = set()
        for item, following in pairwise([*body["input"], {"role": "user"}]):
            kind = item.get("type")
            if kind == "function_call":
                require(item["call_id"] not in seen, "two calls have one id")
                require_legal_name(item["name"])
                seen.add(item["call_id"])
                require(isinstance(as_object(item["arguments"]), dict), "arguments are no object")
                due.append(item["call_id"])
            elif kind == "function_call_output":
                require(item["call_id"] in due, "an output answers no open call")
                due.remove(item["call_id"])
            elif kind == "reasoning":
                require(following.get("role") != "user", "reasoning lacks its following item")
            elif item.get("role") == "user":
                require(not due, f"these calls have no output: {due}")
            require("created_by" not in item, "created_by is not an input field")
        require(not due, f"these calls have no output: {due}")

    def results(self, history: list[Object]) -> list[str]:
        return [item["output"] for item in history if item.get("type") == "function_call_output"]

    def cap(self, body: Object) -> int | None:
        return body.get("max_output_tokens")

    def error_frame(self, error: Object) -> bytes:
        return sse({"type": "error", "code": error["type"], "message": error["message"]})


def _opened(item: Object) -> Object:
    empty = {"content": [], "arguments": ""}
    return {key: empty.get(key, value) for key, value in item.items()}
