"""Errors as providers report them, and what kind each one is."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from turnstate.protocols import objections
from turnstate.protocols.values import JSON, clean_text

_MESSAGE_LIMIT = 2000

_TURNED_AWAY = {408, 409, 429, 503, 529}
_TRANSIENT_WORDS = {
    *("api_error", "overloaded_error", "rate_limit_error", "timeout_error", "server_error"),
    *("rate_limit_exceeded", "vector_store_timeout", "server_is_overloaded", "slow_down"),
    *("service_unavailable_error", "internal_error", "internal_server_error"),
    *("throttlingException", "internalServerException", "modelStreamErrorException"),
    *("serviceUnavailableException", "modelTimeoutException"),
}
_NO_CREDIT_WORDS = {"insufficient_quota", "credit_balance_exhausted", "billing_not_active"}
_NO_CREDIT_TEXT = re.compile(
    r"(?i)credit balance is too low|specified (workspace )?API usage limits|spend(ing)? (limit|cap)"
    r"|billing hard limit|key limit exceeded|budget has been exceeded"
)
_POLICY_WORDS = {
    *("bio_policy", "misalignment_policy_violation", "image_content_policy_violation"),
    *("content_filter", "content_policy_violation"),
}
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
    def remedies(self) -> list[objections.Remedy]:
        """The ways to mend the history that may meet it, the gentlest first."""
        if self.has_too_many_bytes:
            return [objections.FOR_BYTES, *objections.FOR_OVERFLOW]
        if self.is_context_overflow:
            return objections.FOR_OVERFLOW
        if self.status not in objections.HISTORY_STATUSES:
            return []
        said = " ".join([self.message, *self._words])
        return [
            x for words, remedies in objections.TO_HISTORY if words.search(said) for x in remedies
        ]

    @property
    def objects_to_cap(self) -> bool:
        return self.status in objections.STATUSES and bool(objections.TO_CAP.search(self.message))

    @property
    def is_malformed_call(self) -> bool:
        """Whether the server could not parse a call that its own model wrote."""
        return any(map(_MALFORMED_CALL.search, [self.message, *self._words]))


def _word(value: JSON) -> str | None:
    return clean_text(value[:200]) if isinstance(value, str) and value else None


def _delay_in(text: str) -> float | None:
    found = (match.groups() for match in _DELAY.finditer(text[: _MESSAGE_LIMIT * 10]))
    return max(
        (
            float(hours or 0) * 3600
            + float(minutes or 0) * 60
            + float(rest or 0) / (1000 if unit == "ms" else 1)
            for hours, minutes, rest, unit in found
            if hours or minutes or rest
        ),
        default=None,
    )


def _with_cause(fault: Fault, raw: JSON) -> Fault:
    """OpenRouter passes on what the provider behind it said."""
    with suppress(ValueError, TypeError, RecursionError):
        raw = json.loads(raw)
    cause = _read_fault(raw, None)
    return replace(
        fault,
        message=f"{fault.message}: {cause.message}"[:_MESSAGE_LIMIT],
        type=cause.type or fault.type,
        code=cause.code or fault.code,
        retry_after=fault.retry_after or cause.retry_after,
    )


def _error_in(body: JSON) -> JSON:
    if isinstance(body, list) and body:
        body = body[0]
    return body["error"] if isinstance(body, dict) and body.get("error") else body


def read_fault(body: JSON, status: int | None = None) -> Fault:
    """Read an error body or frame, nested or flat, whatever its fields' types."""
    fault, error = _read_fault(body, status), _error_in(body)
    metadata = error.get("metadata") if isinstance(error, dict) else None
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    return _with_cause(fault, raw) if raw else fault


def _read_fault(body: JSON, status: int | None) -> Fault:
    if not isinstance(body := _error_in(body), dict):
        return Fault(clean_text(str(body or "no details given")[:_MESSAGE_LIMIT]), status)
    details = body.get("details")
    code = details.get("error_code") if isinstance(details, dict) else None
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
        code=_word(code) or _word(body.get("code")),
        retry_after=_delay_in(f"{message[:_MESSAGE_LIMIT]} {json.dumps(details)}"),
    )
