"""What particular servers turn down, beyond what their protocol's vendor does."""

import json
from collections.abc import Callable, Iterator
from itertools import pairwise

from turnstate.protocols.base import from_path
from turnstate.protocols.values import Object

Objections = Iterator[tuple[int, str]]
"""Each with its HTTP status."""

_SMALL_WINDOW = 8192
_TOKENS_A_MINUTE = 8000


def _tokens(body: Object) -> tuple[int, int]:
    """The prompt's, at four characters each, and the cap."""
    prompt = json.dumps([body["messages"], body.get("tools")])
    return len(prompt) // 4, body.get("max_tokens") or body.get("max_completion_tokens") or 0


def _bedrock(body: Object) -> Objections:
    tools = enumerate(body.get("tools", ()))
    fields = [f"tools.{place}.custom.strict" for place, tool in tools if "strict" in tool]
    fields += (x for x in ("output_config.format", "cache_control") if from_path(body, x))
    return ((400, f"{field}: Extra inputs are not permitted") for field in fields)


def _vllm(body: Object) -> Objections:
    if sum(tokens := _tokens(body)) > _SMALL_WINDOW:
        cap = tokens[1]
        yield (
            400,
            f"This model's maximum context length is {_SMALL_WINDOW} tokens. However, you "
            f"requested {cap} output tokens and your prompt contains at least "
            f"{_SMALL_WINDOW - cap + 1} input tokens.",
        )


def _groq(body: Object) -> Objections:
    if (both := sum(_tokens(body))) > _TOKENS_A_MINUTE:
        limit = f"Limit {_TOKENS_A_MINUTE}, Requested {both}"
        yield 413, f"Request too large on tokens per minute (TPM): {limit}"
    if body.get("response_format") and body.get("tools"):
        yield 400, "json mode cannot be combined with tool/function calling"


def _deepseek(body: Object) -> Objections:
    if from_path(body, "response_format.type") == "json_schema":
        yield 400, "This response_format type is unavailable now"


def _mistral(body: Object) -> Objections:
    if "stream_options" in body:
        yield 422, "body.stream_options: Extra inputs are not permitted"
    if ("tool", "user") in pairwise(message["role"] for message in body["messages"]):
        yield 400, "Unexpected role 'user' after role 'tool'"


def _azure(body: Object) -> Objections:
    for function in (tool["function"] for tool in body.get("tools", ())):
        if function.get("strict") and '"default":' in json.dumps(function["parameters"]):
            yield (
                400,
                f"Invalid schema for function '{function['name']}': 'default' is not permitted.",
            )


SERVERS: dict[str, dict[str, Callable[[Object], Objections]]] = {
    "messages": {"bedrock": _bedrock},
    "chat": {
        "vllm": _vllm,
        "groq": _groq,
        "deepseek": _deepseek,
        "mistral": _mistral,
        "azure": _azure,
    },
}
"""By protocol and name."""
