"""Chat Completions, as a server."""

from turnstate.protocols.values import Object
from turnstate.testing.script import Step
from turnstate.testing.wire.base import (
    REFUSAL,
    Rendered,
    Turn,
    Wire,
    as_object,
    check_for_openai,
    check_tool_messages,
    halves,
    interleaved,
    require,
    require_legal_name,
    sse,
)

_FIELDS = {"text": "content", "thinking": "reasoning_content"}


class ChatWire(Wire):
    base_path = "/v1"
    path = "/v1/chat/completions"

    def render(self, step: Step, turn: Turn) -> Rendered:
        message: Object = {"role": "assistant", "content": None}
        deltas = [dict(message)]
        words = [(_FIELDS[part.kind], part.text) for part in step.parts if part.kind in _FIELDS]
        if step.ending == "refusal":
            words.append(("refusal", REFUSAL))
        for key, text in words:
            message[key] = (message.get(key) or "") + text
            deltas += [{key: piece} for piece in halves(text)]
        streams = []
        for index, part in enumerate(part for part in step.parts if part.kind == "call"):
            head = {"id": f"call_{turn.number}_{index}", "type": "function"}
            function = {"name": part.name, "arguments": part.text}
            message.setdefault("tool_calls", []).append({**head, "function": function})
            pieces: list[Object] = [{**head, "function": function | {"arguments": ""}}]
            pieces += [{"function": {"arguments": piece}} for piece in halves(part.text)]
            streams.append([{"tool_calls": [{"index": index, **piece}]} for piece in pieces])
        deltas += interleaved(streams)
        normal = "tool_calls" if streams and step.ending != "refusal" else "stop"
        finish = {"finish_reason": step.reason or ("length" if step.ending == "cap" else normal)}
        usage = {"prompt_tokens": turn.input_tokens, "completion_tokens": turn.output_tokens}
        head = {"id": f"chatcmpl-{turn.number}"}
        return Rendered(
            [sse({**head, "choices": [{"index": 0, "delta": delta}]}) for delta in deltas],
            [
                sse({**head, "choices": [{"index": 0, "delta": {}, **finish}]}),
                sse({**head, "choices": [], "usage": usage}),
                b"data: [DONE]\n\n",
            ],
            {**head, "choices": [{"index": 0, "message": message, **finish}], "usage": usage},
        )

    def check(self, body: Object) -> None:
        check_tool_messages(body["messages"])
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                check_for_openai(tool["function"])
        for message in body["messages"]:
            require(message.get("tool_calls") != [], "tool_calls is empty")
            for call in message.get("tool_calls", ()):
                require_legal_name(call["function"]["name"])
                arguments = as_object(call["function"]["arguments"])
                require(isinstance(arguments, dict), "a call's arguments are not a JSON object")
