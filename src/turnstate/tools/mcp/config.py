"""The `mcpServers` JSON that other programs read, too."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pydantic

from turnstate.errors import UsageError
from turnstate.journal.receipts import Effect
from turnstate.machine.document import suggest
from turnstate.support.logs import warn
from turnstate.tools.mcp.files import ServerFile, read_env_file
from turnstate.tools.mcp.selection import Selection, is_switched_on, servers_kept, tools_kept
from turnstate.tools.mcp.server import MCPServer
from turnstate.tools.mcp.variables import Inputs, Scalar, Variables

if TYPE_CHECKING:
    import httpx2

# Editors try SSE too when they are told `http`, so their files rely on that.
_TRANSPORTS: dict[str, Literal["auto", "http", "sse"]] = {
    "stdio": "auto",
    "local": "auto",
    "http": "auto",
    "remote": "auto",
    "streamablehttp": "http",
    "sse": "sse",
}


class _Own(pydantic.BaseModel, extra="forbid", strict=True):
    trust: bool = False
    approval: bool | list[str] = False
    polls: list[str] = []
    tools: list[str] | None = None
    exclude: list[str] = []
    effects: dict[str, Effect] = {}
    timeout: float | None = 120


class _Entry(pydantic.BaseModel):
    """Keys of other programs are passed over here. `selection` reads those that take away."""

    type: str | None = None
    command: str | None = None
    args: list[Scalar] = []
    env: dict[str, Scalar | None] = {}
    env_file: str | None = pydantic.Field(
        None, validation_alias=pydantic.AliasChoices("envFile", "env_file")
    )
    cwd: str | None = None
    url: str | None = pydantic.Field(
        None, validation_alias=pydantic.AliasChoices("url", "serverUrl", "httpUrl")
    )
    headers: dict[str, Scalar] = {}
    headers_helper: Any = pydantic.Field(None, alias="headersHelper")
    is_sandboxed: bool = pydantic.Field(False, alias="sandboxEnabled")
    tools: Any = None
    turnstate: _Own = _Own()

    @pydantic.field_validator("type")
    @classmethod
    def _known_type(cls, given: str | None) -> str | None:
        word = given and given.lower().replace("-", "").replace("_", "")
        if word and word not in _TRANSPORTS:
            raise ValueError(f"{given!r} is not supported. Write stdio, http or sse")
        return word

    def is_copilots(self, path: Path) -> bool:
        """Only Copilot reads `$NAME` as a variable. Elsewhere it may be part of a password."""
        return (
            self.type == "local"
            or bool(self.type and isinstance(self.tools, list))
            or path.name == "mcp-config.json"
            or "COPILOT_MCP_" in self.model_dump_json()
        )


def mcp_servers(
    path: str | os.PathLike[str],
    *,
    inputs: Mapping[str, str] | None = None,
    workspace: str | os.PathLike[str] | None = None,
    auth: "Mapping[str, httpx2.Auth] | None" = None,
) -> list[MCPServer]:
    """The servers in an MCP file of VS Code, Copilot, Cursor or Claude. None is started yet.

    `inputs` has the values of `${input:ID}`, by id. `workspace` is the folder that
    `${workspaceFolder}` stands for. `auth` has the `auth` of an `MCPServer`, by the server's name.
    """
    if not (isinstance(inputs, Mapping | None) and isinstance(auth, Mapping | None)):
        raise UsageError("inputs takes a mapping by id, and auth a mapping by the server's name.")
    file = ServerFile(Path(path), workspace)
    try:
        answers, is_kept = Inputs(file, inputs or {}), servers_kept(file.document, file.entries)
        for name in (auth or {}).keys() - file.entries.keys():
            raise UsageError(f"auth= names no server: {name!r}. {suggest(name, file.entries)}")
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    servers = []
    for name, fields in file.entries.items():
        try:
            if not is_kept(name):
                continue
            if isinstance(fields, dict) and not is_switched_on(fields):
                continue
            entry = _Entry.model_validate(fields)
            variables = Variables(file, answers, is_copilots=entry.is_copilots(file.path))
            tools = tools_kept(file.document, name, fields)
            servers.append(_server(name, entry, tools, variables, (auth or {}).get(name)))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, [name, *first["loc"][:2]]))
            cause = first["msg"].removeprefix("Value error, ")
            raise UsageError(f"{path}: {place}: {cause}.") from None
        except UsageError as error:
            raise UsageError(f"{path}: {name}: {error}") from None
    return servers


def _server(
    name: str, entry: _Entry, tools: Selection, variables: Variables, auth: "httpx2.Auth | None"
) -> MCPServer:
    if entry.is_sandboxed:
        raise UsageError(
            "sandboxEnabled is not supported. Remove it to run the server without a sandbox."
        )
    if entry.headers_helper:
        warn("mcp_headers_helper_not_run", server=name)
    own, expand, file = entry.turnstate, variables.expand, variables.file
    if entry.env_file:
        variables.env = read_env_file(file.workspace / variables.path(entry.env_file))
    env = variables.env | {key: expand(x) for key, x in entry.env.items() if x is not None}
    variables.env = env = {key: x for key, x in env.items() if entry.env.get(key, x) is not None}
    tools.keeps += [] if own.tools is None else [own.tools]
    tools.keeps = [list(map(expand, names)) for names in tools.keeps]
    tools.drops = list(map(expand, tools.drops + own.exclude))
    tools.shared_drops = list(map(expand, tools.shared_drops))
    return MCPServer(
        variables.path(entry.command) if entry.command else None,
        list(map(expand, entry.args)),
        env=env,
        cwd=file.starting_folder(variables.path(entry.cwd) if entry.cwd else None),
        url=expand(entry.url) if entry.url else None,
        headers={key: expand(value) for key, value in entry.headers.items()},
        transport=_TRANSPORTS[entry.type] if entry.type and entry.url else "auto",
        auth=auth,
        name=name,
        tools=tools,
        polls=own.polls,
        approval=own.approval if isinstance(own.approval, bool) else Selection([own.approval]),
        trust=own.trust,
        effects=own.effects,
        timeout=own.timeout,
        secrets=variables.secrets,
    )
