"""The words in which servers object to a request."""

import re
from typing import Literal, NamedTuple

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

MendName = Literal[
    "empty_reasoning",
    "blank_reasoning",
    "skip_signatures",
    "close_tool_loop",
    "drop_reasoning",
    "retell_server_work",
    "alternate_roles",
    "drop_images",
    "drop_pdfs",
    "drop_media",
    "cut_texts",
    "drop_refused",
]
Reach = Literal[
    "always",  # every entry of the transcript, also those to come
    "so_far",
    "older_half",  # of the entries that the mend would change
    "unanswered",  # since the model's latest turn
    "left_over",  # unanswered, and from before the message at hand
    "latest",
]
Remedy = tuple[MendName, Reach]

# Local servers answer 500 when their template raises, and gateways 404 when no model fits.
HISTORY_STATUSES = (*STATUSES, 404, 415, 500, None)
FOR_BYTES: Remedy = ("drop_media", "older_half")
FOR_OVERFLOW: list[Remedy] = [("cut_texts", "left_over"), ("drop_media", "left_over")]
_CLOSE_LOOP: Remedy = ("close_tool_loop", "latest")

# Of all the rows that fit, the first remedy that changes the request is taken.
TO_HISTORY: list[tuple[re.Pattern[str], list[Remedy]]] = [
    (re.compile(words, re.IGNORECASE), remedies)
    for words, remedies in list[tuple[str, list[Remedy]]](
        [
            (  # DeepSeek, Kimi
                r"reasoning_content.{0,60}(passed back|is missing)|missing .?reasoning_content",
                [("empty_reasoning", "always"), ("blank_reasoning", "always"), _CLOSE_LOOP],
            ),
            (  # Gemini
                r"missing an? .?thought.signature",
                [("skip_signatures", "always"), _CLOSE_LOOP],
            ),
            (  # Anthropic, and DeepSeek on its protocol
                r"expected .?thinking|must start with a thinking|thinking.{0,60}passed back",
                [_CLOSE_LOOP],
            ),
            (  # Groq, Mistral, Cerebras
                r"messages.{0,80}(reasoning|extra_content|thought_signature)"
                r".{0,60}(unsupported|not permitted|not supported)",
                [("drop_reasoning", "always")],
            ),
            (  # Anthropic, Gemini
                r"invalid .?signature.? in .?thinking|bound to a different conversation"
                r"|thinking\.(signature|thinking)|thinking.? blocks?.{0,60}(must contain|modified)"
                r"|(invalid|corrupted) thought.signature|thought.signature is not valid",
                [("drop_reasoning", "so_far")],
            ),
            (  # Responses, Anthropic's web search
                r"encrypted.(content|index)|item with id '.{0,100}' not found"
                r"|provided without its required",
                [("drop_reasoning", "so_far"), ("retell_server_work", "so_far")],
            ),
            (  # The templates of Mistral and Gemma, DeepSeek, Bedrock
                r"roles? (must|should) alternate|(successive|consecutive) .?(user|assistant)"
                r"|first message must use the .?user|must start with a user",
                [("alternate_roles", "always")],
            ),
            (
                r"too (many|much) (images|media|documents)|many-image|\d (images|image\(s\))"
                r"|image count|number of (images|media)|\d PDF pages",
                [FOR_BYTES],
            ),
            (  # One that is damaged, or a model that takes none.
                r"\bimages?\b|image_url|input_image|invalid_image|image_parse|multi-?modal|\bvision",
                [("drop_images", "unanswered"), ("drop_images", "so_far")],
            ),
            (
                r"\bpdfs?\b|\bdocument\b|input_file|file_data|\bfile\b.{0,40}(expected|support)"
                r"|multi-?modal",
                [("drop_pdfs", "unanswered"), ("drop_pdfs", "so_far")],
            ),
        ]
    )
]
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
