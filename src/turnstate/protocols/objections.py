"""The words in which servers object to a request."""

import re
from typing import NamedTuple

from turnstate.protocols.learnt import Addition

STATUSES = (400, 413, 422)

# The first that fits, and whose addition is in the request, is given up.
TO_ADDITIONS: list[tuple[Addition, re.Pattern[str]]] = [
    (addition, re.compile(words, re.IGNORECASE))
    for addition, words in list[tuple[Addition, str]](
        [
            (
                "format_beside_tools",
                r"(json mode|response_format)[^.]{0,40}(combined|with)[^.]{0,20}(tool|function)",
            ),  # Groq
            ("format_beside_tools", r"function calling with a response mime type"),  # Gemini
            (
                "strict",
                r"\.strict\b|['\"`]strict['\"`]|strict (mode|tool|is|schema)",
            ),  # Bedrock, Vertex
            ("strict", r"invalid schema for function|'default' is not permitted"),  # OpenAI, Azure
            ("strict", r"compiled grammar|schema is too complex|structured.outputs?"),  # Anthropic
            (
                "format",
                r"response_format|output_(config|format)|json_schema|text\.format",
            ),  # DeepSeek
            ("format", r"compiled grammar|schema is too complex|structured.outputs?"),
            ("usage", r"stream_options|include_usage"),  # Mistral
            ("cache_mark", r"cache_control|prompt caching"),  # Bedrock
        ]
    )
]
TO_REASONING = re.compile(
    r"invalid `?signature`? in `?thinking|bound to a different conversation", re.I
)
TO_CAP = re.compile(
    r"max_(completion_|output_|new_)?tokens|(in|for) the (completion|output)"
    r"|requested [\d,]+ output tokens|Limit [\d,]+, Requested"
)
TO_CAP_NAME = re.compile(
    r"(?i)unsupported param|not supported|unknown|unrecognized|not permitted|instead"
)

_N = r"\d[\d,]{0,11}"
# For a limit that the prompt and the cap share: its size, and the prompt's or the two together's.
_SHARED_LIMITS = [
    re.compile(words.replace("#", _N), re.DOTALL)
    for words in (
        # vLLM, SGLang, OpenRouter, OpenAI
        r"context length (?:is|of) (?P<limit>#) tokens.*?(?<![\d,])(?P<prompt>#) "
        r"(?:input tokens|in the messages|of text input|tokens from the input)",
        r"Limit (?P<limit>#), Requested (?P<both>#)",  # Groq
        r"must be <= (?P<limit>#)\. Given: (?P<prompt>#)",  # TGI
        r"(?P<prompt>#) \+ # > (?P<limit>#)",  # Anthropic
    )
]


_LARGEST_CAP = re.compile(
    r"(?i)(?:>|<=|≤|at most|equal to|up to|\[1,|between \d+ and|limit(?: of| is)?|exceeds?"
    rf"|(?:maximum|max_model_len)[^.\d]{{0,40}})[ `'=(]*({_N})"
)


class SharedLimit(NamedTuple):
    tokens: int
    prompt: int


def shared_limit_in(message: str, cap: int) -> SharedLimit | None:
    for found in filter(None, (words.search(message) for words in _SHARED_LIMITS)):
        named = {name: _number(text) for name, text in found.groupdict().items()}
        return SharedLimit(
            named["limit"], named.get("prompt") or max(named.get("both", 0) - cap, 0)
        )
    return None


def largest_caps_in(message: str) -> list[int]:
    return list(map(_number, _LARGEST_CAP.findall(message)))


def _number(text: str) -> int:
    return int(text.replace(",", ""))
