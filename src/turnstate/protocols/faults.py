"""Errors as providers report them: what kind each one is, and what may be done about it."""

import json
import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from turnstate.protocols.learnt import Addition
from turnstate.protocols.values import JSON, clean_text, from_path, json_or_text

STATUSES = (400, 413, 422)

# The first that fits, and whose addition is in the request, is given up.
TO_ADDITIONS: list[tuple[Addition, str]] = [
    (
        "format_beside_tools",
        r"(json mode|response_format)[^.]{0,40}(combined|with)[^.]{0,20}(tool|function)",
    ),  # Groq
    ("format_beside_tools", r"function calling with a response mime type"),  # Gemini
    ("strict", r"\.strict\b|['\"`]strict['\"`]|strict (mode|tool|is|schema)"),  # Bedrock, Vertex
    ("strict", r"invalid schema for function|'default' is not permitted"),  # OpenAI, Azure
    ("strict", r"compiled grammar|schema is too complex|structured.outputs?"),  # Anthropic
    ("format", r"response_format|output_(config|format)|json_schema|text\.format"),  # DeepSeek
    ("format", r"compiled grammar|schema is too complex|structured.outputs?"),
    ("usage", r"stream_options|include_usage"),  # Mistral
    ("cache_mark", r"cache_control|prompt caching"),  # Bedrock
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
    "left_over",  # new in an earlier run that did not fit
    "latest",
]
Remedy = tuple[MendName, Reach]

# Local servers answer 500 when their template raises, and gateways 404 when no model fits.
HISTORY_STATUSES = (*STATUSES, 404, 415, 500, None)
FOR_BYTES: Remedy = ("drop_media", "older_half")
FOR_OVERFLOW: list[Remedy] = [("cut_texts", "left_over"), ("drop_media", "left_over")]
_CLOSE_LOOP: Remedy = ("close_tool_loop", "latest")

# Of all the rows that fit, the first remedy that changes the request is taken.
TO_HISTORY: list[tuple[str, list[Remedy]]] = [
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


_MESSAGE_LIMIT = 2000

_TURNED_AWAY = {408, 409, 429, 503, 529}
_TRANSIENT_WORDS = {
    "api_error", "overloaded_error", "rate_limit_error", "timeout_error", "server_error",
    "rate_limit_exceeded", "vector_store_timeout", "server_is_overloaded", "slow_down",
    "service_unavailable_error", "internal_error", "internal_server_error",
    "throttlingException", "internalServerException", "modelStreamErrorException",
    "serviceUnavailableException", "modelTimeoutException",
}  # fmt: skip
_NO_CREDIT_WORDS = {"insufficient_quota", "credit_balance_exhausted", "billing_not_active"}
_NO_CREDIT_TEXT = re.compile(
    r"(?i)credit balance is too low|specified (workspace )?API usage limits|spend(ing)? (limit|cap)"
    r"|billing hard limit|key limit exceeded|budget has been exceeded"
)
_POLICY_WORDS = {
    "bio_policy", "misalignment_policy_violation", "image_content_policy_violation",
    "content_filter", "content_policy_violation",
}  # fmt: skip
_OVERFLOW_WORDS = {"context_length_exceeded", "exceed_context_size_error"}
_OVERFLOW_TEXT = re.compile(
    r"(prompt|input) is too long|maximum (context|prompt|model) length"
    r"|exceed[^.]{0,40} context (length|size|window|limit)"
    r"|context (length|size|window)[^.]{0,30} exceeded"
    r"|input token count[^.]{0,30} exceeds"
    r"|(too (long|large)|longer than|greater than)[^.]{0,40} context (length|size|window)"
    r"|context (length|size|window|limit) (is|of) only|reduce the length of the messages"
    r"|exceeded[^.]{0,20} token limit|too many (input )?tokens:|range of input length"
    r"|tokens? count of \d+ exceeds|exceeds (the )?max(imum)? (input )?length|inputs. tokens \+"
    r"|must be at least 1, got -",
    re.IGNORECASE,
)
# What tells a template's objection from a fault that a retry may get past, under the same status.
_LASTING_TEXT = re.compile(r"(?i)not support|unsupported|alternate|missing data required")
_BYTES_TEXT = re.compile(r"(?i)payload size exceeds|request (body|entity) (is )?too large")
_MALFORMED_CALL = re.compile(
    r"(?i)tool_use_failed|output_parse_failed|malformed_function_call"
    r"|(error parsing|failed to parse) tool call|failed to parse input at pos"
)
# Gemini's RetryInfo, and the words of OpenAI, Azure and Groq.
_DELAY = re.compile(
    r'(?i)(?:retryDelay[\\":\s]+|(?:try again|retry) (?:in|after) )'
    r"(?:(\d{1,4})h)?(?:(\d{1,4})m(?!s))?(?:(\d{1,9}(?:\.\d+)?) ?(ms|s))?"
)


class SharedLimit(NamedTuple):
    tokens: int
    prompt: int


def shared_limit_in(message: str, cap: int) -> SharedLimit | None:
    for found in filter(None, (words.search(message) for words in _SHARED_LIMITS)):
        named = {name: _number(text) for name, text in found.groupdict().items()}
        prompt = named.get("prompt") or max(named.get("both", 0) - cap, 0)
        return SharedLimit(named["limit"], prompt)
    return None


def largest_caps_in(message: str) -> list[int]:
    return list(map(_number, _LARGEST_CAP.findall(message)))


def _number(text: str) -> int:
    return int(text.replace(",", ""))


@dataclass(frozen=True, slots=True)
class Fault:
    message: str
    status: int | None = None
    """The HTTP status, or the one that an error inside a stream names."""
    type: str | None = None
    code: str | None = None
    retry_after: float | None = None
    should_retry: bool | None = None
    """The server's, or the transport's, own word on it. It outranks the status."""
    remedy: str | None = None

    @property
    def _words(self) -> set[str]:
        return {word for word in (self.type, self.code) if word}

    @property
    def is_out_of_credit(self) -> bool:
        if self.status == 402 or _NO_CREDIT_TEXT.search(self.message):
            return True
        return any(word in _NO_CREDIT_WORDS or "spend_limit" in word for word in self._words)

    @property
    def is_transient(self) -> bool:
        if self.should_retry is not None:
            return self.should_retry
        if self.is_out_of_credit:
            return False
        if self.status is None:
            return bool(self._words & _TRANSIENT_WORDS)
        return self.status in _TURNED_AWAY or (self.status >= 500 and self.status != 501)

    @property
    def was_turned_away(self) -> bool:
        return self.status is not None and (self.status < 500 or self.status in _TURNED_AWAY)

    @property
    def is_policy_block(self) -> bool:
        return bool(self._words & _POLICY_WORDS)

    @property
    def is_context_overflow(self) -> bool:
        if self._words & _OVERFLOW_WORDS or self.has_too_many_bytes:
            return True
        return self.status != 429 and bool(_OVERFLOW_TEXT.search(self.message))

    @property
    def has_too_many_bytes(self) -> bool:
        if self.status == 413 or "request_too_large" in self._words:
            return True
        return bool(_BYTES_TEXT.search(self.message))

    @property
    def remedies(self) -> list[Remedy]:
        """The ways to mend the history that may meet it, the gentlest first."""
        if self.has_too_many_bytes:
            return [FOR_BYTES, *FOR_OVERFLOW]
        if self.is_context_overflow:
            return FOR_OVERFLOW
        if self.status not in HISTORY_STATUSES:
            return []
        if self.is_transient and not _LASTING_TEXT.search(self.message):
            return []
        said = " ".join([self.message, *self._words])
        fitting = (found for words, found in TO_HISTORY if re.search(words, said, re.IGNORECASE))
        return [remedy for found in fitting for remedy in found]

    @property
    def objects_to_cap(self) -> bool:
        return self.status in STATUSES and bool(TO_CAP.search(self.message))

    @property
    def is_malformed_call(self) -> bool:
        """Whether the server could not parse a call that its own model wrote."""
        return any(map(_MALFORMED_CALL.search, [self.message, *self._words]))


def _word(value: JSON) -> str | None:
    return clean_text(value[:200]) if isinstance(value, str) and value else None


def _delay_in(text: str) -> float | None:
    delays = []
    for hours, minutes, rest, unit in _DELAY.findall(text[: _MESSAGE_LIMIT * 10]):
        if hours or minutes or rest:
            seconds = float(rest or 0) / (1000 if unit == "ms" else 1)
            delays.append(float(hours or 0) * 3600 + float(minutes or 0) * 60 + seconds)
    return max(delays, default=None)


def _error_in(body: JSON) -> JSON:
    if isinstance(body, list) and body:
        body = body[0]
    return body["error"] if isinstance(body, dict) and body.get("error") else body


def read_fault(body: JSON, status: int | None = None) -> Fault:
    """Read an error body or frame, nested or flat, whatever its fields' types."""
    fault = _read_fault(body, status)
    # OpenRouter passes on what the provider behind it has said.
    if not (raw := from_path(_error_in(body), "metadata.raw")):
        return fault
    cause = _read_fault(json_or_text(raw) if isinstance(raw, str) else raw, None)
    return replace(
        fault,
        message=f"{fault.message}: {cause.message}"[:_MESSAGE_LIMIT],
        type=cause.type or fault.type,
        code=cause.code or fault.code,
        retry_after=fault.retry_after or cause.retry_after,
    )


def _read_fault(body: JSON, status: int | None) -> Fault:
    if not isinstance(body := _error_in(body), dict):
        return Fault(clean_text(str(body or "no details given")[:_MESSAGE_LIMIT]), status)
    for named in (body.get("code"), body.get("status_code"), body.get("status")):
        if status is None and re.fullmatch(r"[45]\d\d", str(named)):
            status = int(named or 0)
    message = body.get("message")
    if not isinstance(message, str):
        message = json.dumps(body)
    return Fault(
        clean_text(message[:_MESSAGE_LIMIT]),
        status,
        type=None if body.get("type") == "error" else _word(body.get("type")),
        code=_word(from_path(body, "details.error_code")) or _word(body.get("code")),
        retry_after=_delay_in(f"{message[:_MESSAGE_LIMIT]} {json.dumps(body.get('details'))}"),
    )
