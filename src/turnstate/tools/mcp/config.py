"""The `mcpServers` JSON that other programs read too, with the variables in its values."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pydantic

from turnstate.errors import UsageError
from turnstate.journal.ledger import Effect
from turnstate.machine.document import suggest
from turnstate.support.credentials import in_fields
from turnstate.support.logs import warn
from turnstate.tools.mcp.files import ServerFile, read_env_file
from turnstate.tools.mcp.selection import Selection, is_switched_on, servers_kept, tools_kept
from turnstate.tools.mcp.server import MCPServer

if TYPE_CHECKING:
    import httpx2

Scalar = str | int | float | bool

_COPILOTS = "COPILOT_MCP_"
_REFERENCE = re.compile(
    r"\$\{\{\s*(?P<store>secrets|vars?|env)\.(?P<stored>\w+)\s*\}\}"
    r"|\$\{(?P<name>[^}]*?)(?::-(?P<default>(?:\$\{[^}]*\}|[^}])*))?\}"
    r"|\$(?P<bare>[A-Z_][A-Z0-9_]*)\b"
    rf"|\A(?P<whole>{_COPILOTS}\w+)\Z"
)
_OF_AN_OPEN_EDITOR = re.compile(
    r".*:.*|file([A-Z]\w*)?|relativeFile\w*|lineNumber|columnNumber|selectedText|execPath"
)


# Editors try SSE too when they are told `http`, so their files rely on that.
_TRANSPORTS: dict[str, Literal["auto", "http", "sse"]] = {
    "stdio": "auto",
    "local": "auto",
    "http": "auto",
    "remote": "auto",
    "streamablehttp": "http",
    "sse": "sse",
}


def _as_text(value: Scalar) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class _Input(pydantic.BaseModel):
    id: str
    password: bool = False
    default: Scalar | None = None
    options: list[Scalar | dict[str, Any]] = []

    @property
    def choices(self) -> list[str]:
        return [_as_text(x.get("value", "") if isinstance(x, dict) else x) for x in self.options]


_INPUTS = pydantic.TypeAdapter(list[_Input])


def _first_mistake(under: str, error: pydantic.ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(map(str, [under, *first["loc"][:2]]))
    return f"{place}: {first['msg'].removeprefix('Value error, ')}."


class Inputs:
    """The values for which an editor would prompt."""

    def __init__(self, file: ServerFile, given: Mapping[str, str]) -> None:
        try:
            listed = _INPUTS.validate_python(file.document.get("inputs") or [])
        except pydantic.ValidationError as error:
            raise UsageError(_first_mistake("inputs", error)) from None
        self.declared, self._given = {x.id: x for x in listed}, given
        known = {*self.declared, *re.findall(r"\$\{input:([^}]*?)(?::-|\})", file.text)}
        for id, value in given.items():
            # A misspelt id would leave the default in force.
            if id not in known:
                raise UsageError(f"there is no input {id!r}. {suggest(str(id), known)}")
            if not isinstance(value, Scalar):
                raise UsageError(f"the input {id!r} must be a string.")

    def answer(self, id: str) -> str | None:
        """Return the value that the caller or the environment gives an input."""
        return _as_text(self._given[id]) if id in self._given else os.getenv(_variable(id)) or None


def _variable(input_id: str) -> str:
    return "MCP_INPUT_" + re.sub(r"[^A-Z0-9]", "_", input_id.upper())


class Variables:
    """Expands the values of one server, and notes the secrets that go into them."""

    def __init__(self, file: ServerFile, inputs: Inputs, *, is_copilots: bool) -> None:
        self.file, self._inputs, self._is_copilots = file, inputs, is_copilots
        self.env: dict[str, str] = {}
        """The server's own variables, to which its other values may refer."""
        self.secrets: set[str] = set()
        self._open_inputs: set[str] = set()
        folder = file.workspace
        self._predefined = {
            **dict.fromkeys(["workspaceFolder", "workspaceRoot", "cwd"], str(folder)),
            **dict.fromkeys(["workspaceFolderBasename", "workspaceRootFolderName"], folder.name),
            **dict.fromkeys(["pathSeparator", "/"], os.sep),
            f"workspaceFolder:{folder.name}": str(folder),
            "userHome": str(Path.home()),
        }
        self._claudes = dict.fromkeys(["CLAUDE_PROJECT_DIR", "CLAUDE_PLUGIN_ROOT"], str(folder))

    def expand(self, value: Scalar) -> str:
        self.file.require_as_written(text := _as_text(value))
        return _REFERENCE.sub(self._value_of, text)

    def path(self, value: str) -> str:
        # `Path` would drop the `./` that makes a command a file in this folder.
        return os.path.expanduser(self.expand(value))  # noqa: PTH111

    def _value_of(self, found: re.Match[str]) -> str:
        if name := found["stored"]:
            value = self._variable(name, None)
            self.secrets.update([value] if found["store"] == "secrets" else ())
            return value
        if name := found["bare"] or found["whole"]:
            is_set = name in self.env or name in os.environ
            is_variable = self._is_copilots and (is_set or name.startswith(_COPILOTS))
            return self._variable(name, None) if is_variable else found[0]
        name, default = found["name"], found["default"]
        if name in self._predefined:
            return self._predefined[name]
        if name.startswith("input:"):
            return self._input(name.removeprefix("input:"), default)
        if name.startswith("env:") or not _OF_AN_OPEN_EDITOR.fullmatch(name):
            return self._variable(name.removeprefix("env:"), default)
        if default is None:
            raise UsageError(f"only an editor knows ${{{name}}}. Write its value in its place.")
        return self.expand(default)

    def _variable(self, name: str, default: str | None) -> str:
        places = [self.env, os.environ] if self._is_copilots else [os.environ, self.env]
        value = next((place[name] for place in [*places, self._claudes] if name in place), None)
        if not value and default is not None:
            value = self.expand(default)
        if value is None:
            raise UsageError(f"the variable {name} is not set. Export it first.")
        self.secrets |= in_fields({name: value}).certain
        return value

    def _input(self, id: str, fallback: str | None) -> str:
        declared = self._inputs.declared.get(id, _Input(id=id))
        default = fallback if declared.default is None else declared.default
        value = self._inputs.answer(id)
        if value is None and default is not None and id not in self._open_inputs:
            self._open_inputs.add(id)
            value = self.expand(default)
            self._open_inputs.remove(id)
        if value is None:
            raise UsageError(
                f"the input {id!r} has no value. Export {_variable(id)}, or pass "
                f"inputs={{{id!r}: ...}} to mcp_servers."
            )
        if declared.choices and value not in declared.choices:
            raise UsageError(f"the input {id!r} must be one of: {', '.join(declared.choices)}.")
        self.secrets |= {value} if declared.password else in_fields({id: value}).certain
        return value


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
        """Return whether the entry is Copilot's, the only program to expand a bare `$NAME`."""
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
    """Return the servers in an MCP file of VS Code, Copilot, Cursor or Claude, not yet started.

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
            if not is_kept(name) or (isinstance(fields, dict) and not is_switched_on(fields)):
                continue
            entry = _Entry.model_validate(fields)
            variables = Variables(file, answers, is_copilots=entry.is_copilots(file.path))
            tools = tools_kept(file.document, name, fields)
            servers.append(_server(name, entry, tools, variables, (auth or {}).get(name)))
        except pydantic.ValidationError as error:
            raise UsageError(f"{path}: {_first_mistake(name, error)}") from None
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
