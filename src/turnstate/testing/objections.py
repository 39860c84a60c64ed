"""What particular servers turn down, beyond what their protocol's vendor does."""

import json
from collections.abc import Callable, Iterator
from itertools import cycle, pairwise, takewhile

from turnstate.protocols.history.shapes import IMAGES
from turnstate.protocols.media import ImageLimit, image_type
from turnstate.protocols.values import Object, fields_in, from_path

Objections = Iterator[tuple[int, str]]
"""Each with its HTTP status."""

_SMALL_WINDOW = 8192
_TOKENS_A_MINUTE = 8000
_PROXY_BYTES = 2**20
_MANY_IMAGES, _MOST_IMAGES = 20, 100


def _tokens(body: Object) -> tuple[int, int]:
    """Return the prompt's tokens, at four characters each, and the cap."""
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
            name = function["name"]
            yield 400, f"Invalid schema for function '{name}': 'default' is not permitted."


def _tool_turns(messages: list[Object]) -> Iterator[Object]:
    return (message for message in messages if message.get("tool_calls"))


def _deepseek_thinking(body: Object) -> Objections:
    if any(turn.get("reasoning_content") is None for turn in _tool_turns(body["messages"])):
        yield 400, "The `reasoning_content` in the thinking mode must be passed back to the API."


def _gemini(body: Object) -> Objections:
    since_user = list(takewhile(lambda x: x["role"] != "user", reversed(body["messages"])))
    for turn in _tool_turns(since_user):
        if not from_path(turn["tool_calls"][0], "extra_content.google.thought_signature"):
            yield 400, "Function call is missing a thought_signature in functionCall parts."


def _alternating(body: Object) -> Objections:
    """Object to roles that do not alternate. Mistral's templates count no calls or results."""
    speakers = (x["role"] for x in body["messages"] if not x.get("tool_calls"))
    roles = [role for role in speakers if role in ("user", "assistant")]
    if any(role != wanted for role, wanted in zip(roles, cycle(["user", "assistant"]))):
        yield 400, "Conversation roles must alternate user/assistant/user/assistant/..."


def _history_in(body: Object) -> Iterator[Object]:
    history = body.get("messages") or body.get("input")
    return (value for _, value in fields_in("", history) if isinstance(value, dict))


def _text_only(body: Object) -> Objections:
    if any(part.get("type") in IMAGES or part.get("images") for part in _history_in(body)):
        yield 400, f"{body['model']} is not a multimodal model"


def _proxy(body: Object) -> Objections:
    if len(json.dumps(body)) > _PROXY_BYTES:
        yield 413, "Request Entity Too Large"


def _other_account(body: Object) -> Objections:
    for part in _history_in(body):
        if part.get("encrypted_content"):
            yield 400, "The encrypted content for an item could not be verified."
        if part.get("signature"):
            yield 400, "Invalid `signature` in `thinking` block"


def _anthropic(body: Object) -> Objections:
    sources = [x["source"] for x in _history_in(body) if x.get("type") == "image"]
    sources = [source for source in sources if "data" in source]
    for source in sources:
        if (real := image_type(source["data"])) is None:
            yield 400, "Could not process image"
        elif real != source["media_type"]:
            yield 400, f"The image was specified as {source['media_type']}, but is {real}"
    is_large = any(ImageLimit(pixels=2000).passed_by(source["data"]) for source in sources)
    if len(sources) > _MANY_IMAGES and is_large:
        yield 400, "An image exceeds the max allowed size for many-image requests: 2000 pixels"
    if len(sources) > _MOST_IMAGES:
        yield 400, f"Too much media: {len(sources)} images > {_MOST_IMAGES}"


_ON_ANY_PROTOCOL = {"text-only": _text_only, "proxy": _proxy}
SERVERS: dict[str, dict[str, Callable[[Object], Objections]]] = {
    "responses": {"other-account": _other_account, **_ON_ANY_PROTOCOL},
    "messages": {
        "anthropic": _anthropic,
        "bedrock": _bedrock,
        "other-account": _other_account,
        **_ON_ANY_PROTOCOL,
    },
    "chat": {
        "vllm": _vllm,
        "groq": _groq,
        "deepseek": _deepseek,
        "deepseek-thinking": _deepseek_thinking,
        "gemini": _gemini,
        "mistral": _mistral,
        "azure": _azure,
        "alternating": _alternating,
        **_ON_ANY_PROTOCOL,
    },
    "ollama": {"alternating": _alternating, **_ON_ANY_PROTOCOL},
}
"""By protocol and name."""
