"""Whether a prompt reached the model whole, on Ollama's /v1 endpoints.

When a conversation outgrows the context window, they drop its oldest messages and report success.
The same host's native API tells the window's size, and refuses a prompt that does not fit.
"""

import json

import httpx2

from turnstate.protocols.faults import read_fault
from turnstate.protocols.ollama.translation import as_native
from turnstate.protocols.reply import PromptFit, Usage
from turnstate.protocols.values import JSON, Object
from turnstate.support.logs import warn
from turnstate.transport.connection import Connection

# What a chat template adds to a message, and what a picture may cost, in tokens at most.
_MARKUP_TOKENS = 64
_IMAGE_TOKENS = 16_384
_TRIES = 3


def loaded_window(listing: Object, model: str) -> int | None:
    """From the reply of /api/ps."""
    sizes = {entry["name"].lower(): entry.get("context_length") for entry in listing["models"]}
    size = sizes.get(model.lower()) or sizes.get(f"{model.lower()}:latest")
    return int(size) if size else None


class WindowCheck:
    """One for each agent and server. A server that is not Ollama is asked only once."""

    def __init__(self) -> None:
        self._is_ollama = False
        self._tries_left = _TRIES

    async def fit(
        self, connection: Connection, protocol: str, body: Object, usage: Usage, seconds: float
    ) -> PromptFit | None:
        """None where the server is not Ollama, or the model is not one that it runs itself."""
        if not (self._is_ollama or self._tries_left > 0) or body["model"].endswith(
            (":cloud", "-cloud")
        ):
            return None
        try:
            status, listing = await connection.ask_beside("GET", "/api/ps")
            is_listing = isinstance(listing, dict) and isinstance(listing.get("models"), list)
            self._is_ollama |= status == httpx2.codes.OK and is_listing
            if not self._is_ollama:
                may_pass = read_fault(listing, status).is_transient
                self._tries_left = self._tries_left - 1 if may_pass else 0
                return None
            request = as_native(protocol, body)
            window = loaded_window(listing, body["model"])
            # Past the window's end, Ollama makes room for the output in the same way.
            if window and (usage.input_tokens >= window or usage.total_tokens > window + 1):
                return "cut"
            if window and _plainly_fits(request, usage.input_tokens, window):
                return "whole"
            return await _fit_by_trying(connection, request, seconds)
        except Exception as error:
            warn("window_not_checked", error)
            self._tries_left -= 1
            return "unknown" if self._is_ollama else None


def _most_tokens(value: JSON) -> int:
    """No token is shorter than a byte."""
    return len(json.dumps(value, ensure_ascii=False).encode())


def _plainly_fits(request: Object, counted: int, window: int) -> bool:
    messages = request["messages"]
    images = sum(len(message.get("images", ())) for message in messages) * _IMAGE_TOKENS
    if _most_tokens(request) + images < window and counted <= window // 2:
        return True
    # Later releases cut a single long message down to about half the window.
    if images or abs(counted - window // 2) <= _MARKUP_TOKENS // 4:
        return False
    # Ollama keeps as many messages as fit. So if any one more would have, none was dropped.
    droppable = [_most_tokens(x) + _MARKUP_TOKENS for x in messages[:-1] if x["role"] != "system"]
    return counted + max(droppable, default=0) < window


async def _fit_by_trying(connection: Connection, request: Object, seconds: float) -> PromptFit:
    """A prompt that fits costs one token, since the server still has it in its cache."""
    request |= {"stream": False, "truncate": False, "options": {"num_predict": 1}}
    status, answer = await connection.ask_beside("POST", "/api/chat", request, seconds)
    if status == httpx2.codes.OK:
        return "whole"
    if read_fault(answer, status).is_context_overflow:
        return "cut"
    warn("window_not_checked", status=status)
    return "unknown"
