"""A model as plain data: its protocol, its name, and what its request fields imply."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.protocols import ALIASES, PROTOCOLS
from turnstate.protocols.base import Protocol
from turnstate.protocols.learnt import TuningCache
from turnstate.protocols.server_state import WAYS, ServerState
from turnstate.protocols.values import JSON, Object, from_path, present
from turnstate.support.cached import cached_property

CacheMark = Literal["request", "block", None]

# Request fields that bring tools which the request does not list.
_HIDDEN_TOOLS = ("mcp_servers", "prompt")
_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls", *_HIDDEN_TOOLS)
_ABOUT_STORING = ("store", "background", "background_options")
_SDK_KEYWORDS = {"extra_headers": "headers=", "extra_body": "params itself"}


@dataclass(frozen=True)
class Route:
    """What the server's address says about it."""

    is_imitation: bool = False
    """Whether the server is not the vendor's own. Such a server may report endings wrongly."""
    cache_mark: CacheMark = None
    """Where a request says that its prompt is to be cached, if it has to."""


@dataclass(frozen=True)
class ModelSpec:
    protocol: Protocol
    name: str
    params: Mapping[str, JSON] = field(default_factory=dict)
    server_state: ServerState | None = None
    text_calls: bool = False
    route: Route = Route()
    memory: TuningCache = field(default_factory=TuningCache, compare=False)

    @cached_property
    def server_tool_types(self) -> list[str]:
        """The types of the tools in `params` that are not plain functions."""
        types = [str(tool.get("type") or "function") for tool in self.params.get("tools", ())]
        hidden = [name for name in _HIDDEN_TOOLS if self.params.get(name)]
        return [name for name in types if name not in ("function", "custom")] + hidden

    @cached_property
    def server_tool_names(self) -> set[str]:
        """The names under which the model can call the tools in `params`."""
        return {str(x.get("function", x).get("name")) for x in self.params.get("tools", ())}

    @cached_property
    def cap_is_in_params(self) -> bool:
        parents = (path.rpartition(".") for path in self.protocol.cap_fields)
        return any(
            name in ((from_path(self.params, parent) if parent else self.params) or ())
            for parent, _, name in parents
        )

    @property
    def thinking_budget(self) -> int:
        return int(from_path(self.params, "thinking.budget_tokens") or 0)

    @property
    def fixed_window(self) -> int | None:
        """The size of the context window, if the user has chosen one."""
        return int(from_path(self.params, "options.num_ctx") or 0) or None

    @property
    def runs_in_background(self) -> bool:
        return bool(self.params.get("background"))

    @property
    def stores_responses(self) -> bool:
        """Whether the server keeps each response. It is told not to, unless something needs it."""
        # Imitations accept the fields of server state and ignore them.
        holds_history = self.server_state is not None and not self.route.is_imitation
        is_needed = holds_history or self.runs_in_background
        return self.protocol.stores_responses and self.params.get("store", is_needed) is not False

    @property
    def edits_context(self) -> bool:
        """Whether the server was told to compact or clear parts of the conversation by itself."""
        return bool(self.params.get("context_management"))

    def for_plain_text(self) -> "ModelSpec":
        """Return the model without tools, and set to leave nothing on the server."""
        dropped = {*_ABOUT_TOOLS, *filter(self.params.get, _ABOUT_STORING)}
        params = {key: value for key, value in self.params.items() if key not in dropped}
        return replace(self, params=params, server_state=None, text_calls=False)

    def with_server_tools(self, declarations: Sequence[Object]) -> "ModelSpec":
        if not declarations:
            return self
        tools = [*_plain(declarations), *self.params.get("tools", ())]
        return replace(self, params={**self.params, "tools": tools})


def checked_model(
    model: str,
    params: Mapping[str, Any],
    headers: Mapping[str, str],
    server_state: ServerState | None,
    text_calls: bool,
) -> tuple[ModelSpec, dict[str, str]]:
    """Return the model, and the headers that its requests need."""
    protocol, name = _parse(model)
    fields = _checked_params(params, protocol)
    if isinstance(betas := fields.pop("betas", []), str):
        raise UsageError("params['betas'] must be a list.")
    spec = ModelSpec(protocol, name, fields, server_state, text_calls)
    _check_server_state(spec)
    headers = {str(name).lower(): value for name, value in headers.items()}
    betas = [headers.get("anthropic-beta"), *betas, server_state and WAYS[server_state].beta]
    return spec, headers | present(**{"anthropic-beta": ",".join(filter(None, betas))})


def _parse(model: str) -> tuple[Protocol, str]:
    prefix, _, name = str(model).partition(":")
    protocol = PROTOCOLS.get(ALIASES.get(prefix, prefix))
    if protocol is None or not name.strip():
        raise UsageError(
            f"The model {model!r} is not PROTOCOL:NAME, as in 'ollama:qwen3:8b'. "
            f"The protocols are {', '.join([*PROTOCOLS, *ALIASES])}."
        )
    return protocol, name.strip()


def _checked_params(params: Mapping[str, Any], protocol: Protocol) -> Object:
    for name in params:
        if name in protocol.owned_fields:
            hint = " See server_state=." if name in WAYS else ""
            raise UsageError(f"params cannot set {name!r}: turnstate manages that field.{hint}")
        if name in _SDK_KEYWORDS:
            raise UsageError(f"{name} is a keyword of the SDKs. Use {_SDK_KEYWORDS[name]}.")
    tools = params.get("tools", [])
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UsageError("params['tools'] must be a list of the provider's own tool objects.")
    return dict(_plain(dict(params)))


def _plain(data: Any) -> JSON:
    try:
        return json.loads(json.dumps(data, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"params and a provider's tools must be plain JSON data: {error}."
        ) from None


def _check_server_state(model: ModelSpec) -> None:
    way, protocol = model.server_state, model.protocol.name
    choices = [name for name in WAYS if WAYS[name].protocol == protocol]
    if way is not None and way not in choices:
        raise UsageError(f"{protocol!r} has no server_state={way!r}. {suggest(str(way), choices)}")
    if way and model.params.get("store") is False:
        raise UsageError("server_state needs the server to store responses. Remove store: false.")
