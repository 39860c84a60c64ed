"""Ollama's /api/chat, as a server."""

from turnstate.protocols.base import from_path
from turnstate.protocols.values import JSON, Object
from turnstate.testing.script import Step, say
from turnstate.testing.wire.base import (
    REFUSAL,
    Rendered,
    Turn,
    Wire,
    as_object,
    check_tool_messages,
    encode,
    halves,
    require,
)

_FIELDS = {"text": "content", "thinking": "thinking"}


def _line(message: Object, **fields: JSON) -> Object:
    return {"message": {"role": "assistant", "content": "", **message}, "done": False, **fields}


class OllamaWire(Wire):
    path = "/api/chat"
    content_type = "application/x-ndjson"
    keep_alive = b"\n"

    def render(self, step: Step, turn: Turn) -> Rendered:
        lines: list[Object] = []
        message: Object = {}
        for index, part in enumerate((say(REFUSAL) if step.ending == "refusal" else step).parts):
            if key := _FIELDS.get(part.kind):
                message[key] = message.get(key, "") + part.text
                lines += [_line({key: piece}) for piece in halves(part.text)]
            elif part.kind == "call":
                function = {"name": part.name, "arguments": as_object(part.text)}
                call = {"id": f"call_{turn.number}_{index}", "function": function}
                message.setdefault("tool_calls", []).append(call)
                lines.append(_line({"tool_calls": [call]}))
        done = {
            "done": True,
            "done_reason": step.reason or ("length" if step.ending == "cap" else "stop"),
            "prompt_eval_count": turn.input_tokens,
            "eval_count": turn.output_tokens,
        }
        return Rendered(
            [encode(line) + b"\n" for line in lines],
            [encode(_line({}, **done)) + b"\n"],
            _line(message, **done),
        )

    def check(self, body: Object) -> None:
        check_tool_messages(body["messages"])
        for tool in body.get("tools", ()):
            properties = (from_path(tool, "function.parameters.properties") or {}).values()
            require(
                all(isinstance(x, dict) for x in properties), "a property's schema is no object"
            )
        for message in body["messages"]:
            for call in message.get("tool_calls", ()):
                require(isinstance(call["function"]["arguments"], dict), "arguments are no object")

    def cap(self, body: Object) -> int | None:
        return int(body.get("options", {}).get("num_predict", 0)) or None

    def error_body(self, error: Object) -> JSON:
        return {"error": error["message"]}

    def error_frame(self, error: Object) -> bytes:
        return encode(self.error_body(error)) + b"\n"
