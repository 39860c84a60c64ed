"""A model, and the way to reach it."""

from collections.abc import Mapping
from typing import Any

from turnstate.protocols.model_spec import ModelSpec, checked_model
from turnstate.protocols.server_state import ServerState
from turnstate.support.escaping import checked_headers
from turnstate.transport.endpoint import Endpoint


class Model:
    """A model on one server. Agents that share one share its connections.

    `name` is `PROTOCOL:NAME`, as in `"chat:qwen3"`. `base_url` and `api_key` say where it is, or
    `client` is an SDK's async client that knows. `params` are laid over each request's JSON, and
    `headers` are added to each. `server_state` lets the server hold the conversation.
    `text_calls` takes calls from a response's text, for a server that does not parse them.
    `max_concurrent` bounds how many of its requests are under way at once in this process.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        server_state: ServerState | None = None,
        text_calls: bool = False,
        max_concurrent: int | None = None,
    ) -> None:
        self._spec, headers = checked_model(
            name, params or {}, headers or {}, server_state, text_calls
        )
        self._endpoint = Endpoint(
            self.protocol, base_url, api_key, client, checked_headers(headers), max_concurrent
        )

    @property
    def protocol(self) -> str:
        """`responses`, `messages`, `chat` or `ollama`."""
        return self._spec.protocol.name

    @property
    def name(self) -> str:
        """The name as the server knows it, without the protocol."""
        return self._spec.name

    def __repr__(self) -> str:
        return f"Model({f'{self.protocol}:{self.name}'!r})"


def parts_of(model: Model) -> tuple[ModelSpec, Endpoint]:
    """Return what deciding needs to know of a model, and what sends its requests."""
    return model._spec, model._endpoint
