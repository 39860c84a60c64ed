"""What spans and metrics both say, in the terms of OpenTelemetry's GenAI conventions."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from turnstate.journal.records import Transition
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.reply import Usage
from turnstate.run.call import Call
from turnstate.run.state import Run

Attributes = dict[str, Any]

_LONGEST_WORD = 80
_READING = ("generating", "retrieving")
_WENT_WELL = (
    "completed",
    "awaiting_user",
    "awaiting_approval",
    "awaiting_confirmation",
    "awaiting_result",
    "queued",
    "answered",
    "pending_tool",
    "paused_server_turn",
)
_PROVIDERS_BY_HOST = {
    r"(.+\.)?api\.openai\.com": "openai",
    r"api\.anthropic\.com": "anthropic",
    r".+\.(openai|cognitiveservices)\.azure\.com": "azure.ai.openai",
    r".+\.(services|inference|models)\.ai\.azure\.com": "azure.ai.inference",
    r"bedrock[\w.-]*\.(amazonaws\.com|api\.aws)": "aws.bedrock",
    r"([\w-]+-)?aiplatform\.([\w.]+\.)?googleapis\.com": "gcp.vertex_ai",
    r"generativelanguage\.googleapis\.com": "gcp.gemini",
    r"api\.cohere\.(ai|com)": "cohere",
    r"api\.deepseek\.com": "deepseek",
    r"api\.groq\.com": "groq",
    r"(api|codestral)\.mistral\.ai": "mistral_ai",
    r"api\.perplexity\.ai": "perplexity",
    r"api\.x\.ai": "x_ai",
    r"openrouter\.ai": "openrouter",
    r"ollama\.com": "ollama",
}
# For any other host, the conventions ask for the best guess.
_PROVIDERS_BY_PROTOCOL = {
    "responses": "openai",
    "chat": "openai",
    "messages": "anthropic",
    "ollama": "ollama",
}


def present(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}


def shortened(word: str | None) -> str | None:
    """Cut a word that a server has chosen to a length that any backend takes."""
    return word[:_LONGEST_WORD] if word else None


def model_attributes(origin: Origin, url: str = "") -> Attributes:
    """Describe a model and the server that it is on. `url` is empty while that is not known."""
    provider, host, port = _server_at(url)
    return present(
        {
            "gen_ai.provider.name": provider or _PROVIDERS_BY_PROTOCOL[origin.protocol],
            "gen_ai.request.model": origin.model,
            "server.address": host,
            "server.port": port,
        }
    )


@lru_cache(maxsize=64)
def _server_at(url: str) -> tuple[str | None, str | None, int | None]:
    """Return the provider's name, the host and the port, as far as the URL tells them."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:  # A part of it has been hidden as a secret.
        return None, None, None
    names = (name for hosts, name in _PROVIDERS_BY_HOST.items() if re.fullmatch(hosts, host or ""))
    return next(names, None), host, port


def known_tokens(usage: Usage | None) -> dict[str, int]:
    """Return the `input` and `output` tokens. A response that broke off has only the first."""
    if usage is None:
        return {}
    if usage.unknown_attempts:
        return {"input": usage.input_tokens}
    return {"input": usage.input_tokens, "output": usage.output_tokens}


def ends_attempt(step: Transition) -> bool:
    return step.source in _READING and step.dest not in _READING


def error_of_state(state: str) -> str | None:
    """Return the `error.type` for a state that a run or a reply has led to, if it is an error."""
    return None if state in _WENT_WELL else state


def error_of_run(run: Run, raised: BaseException | None) -> str | None:
    return type(raised).__name__ if raised else error_of_state(run.state)


def error_of_try(call: Call, step: Transition) -> str | None:
    """Return the `error.type` of a call that has stopped running, unless it has succeeded."""
    if step.dest == "succeeded":
        return None
    return type(call.exception).__name__ if call.exception else step.dest
