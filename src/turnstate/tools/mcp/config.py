"""The `mcpServers` JSON that other programs read, too."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import pydantic

from turnstate.errors import UsageError, needs_extra
from turnstate.journal.receipts import Effect
from turnstate.support.credentials import in_fields
from turnstate.tools.mcp.selection import Selection, is_switched_on, servers_kept, tools_kept
from turnstate.tools.mcp.server import MCPServer

MAX_FILE_BYTES = 256 * 1024
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")
_Scalar = str | int | float | bool


class _Own(pydantic.BaseModel, extra="forbid", strict=True):
    trust: bool = False
    approval: bool | list[str] = False
    tools: list[str] | None = None
    exclude: list[str] = []
    effects: dict[str, Effect] = {}
    timeout: float | None = 120


class _Entry(pydantic.BaseModel):
    """Keys of other programs are passed over here. `selection` reads those that take away."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "streamable_http"] = "stdio"
    command: str | None = None
    args: list[_Scalar] = []
    env: dict[str, _Scalar] = {}
    cwd: str | None = None
    url: str | None = pydantic.Field(
        None, validation_alias=pydantic.AliasChoices("url", "serverUrl", "httpUrl")
    )
    headers: dict[str, _Scalar] = {}
    turnstate: _Own = _Own()


def mcp_servers(path: str | os.PathLike[str]) -> list[MCPServer]:
    """The servers of a configuration file. None of them is started yet."""
    document = _read(Path(path))
    entries = isinstance(document, dict) and document.get("mcpServers", document.get("servers"))
    if not (entries and isinstance(entries, dict)):
        raise UsageError(f'{path}: no servers found. Write {{"mcpServers": {{"NAME": {{...}}}}}}.')
    servers = []
    for name, fields in entries.items():
        try:
            if not servers_kept(document)(name):
                continue
            if isinstance(fields, dict) and not is_switched_on(fields):
                continue
            entry = _Entry.model_validate(fields)
            servers.append(_server(name, entry, tools_kept(document, name, fields)))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, [name, *first["loc"][:2]]))
            raise UsageError(f"{path}: {place}: {first['msg']}.") from None
        except UsageError as error:
            raise UsageError(f"{path}: {name}: {error}") from None
    return servers


def _read(path: Path) -> Any:
    with needs_extra("mcp", "An MCP server"):
        import json5
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path}: the file may hold {MAX_FILE_BYTES // 1024} KiB at most.")
    try:
        # Editors allow comments and trailing commas in these files.
        return json5.loads(data.decode("utf-8-sig"), allow_duplicate_keys=False)
    except UnicodeDecodeError:
        raise UsageError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("<string>:", "line ")
        raise UsageError(f"{path}: this is not valid JSON ({cause}).") from None


def _expanded(value: _Scalar) -> str:
    def lookup(found: re.Match[str]) -> str:
        if (text := os.environ.get(found[1]) or found[2]) is None and found[1] not in os.environ:
            raise UsageError(f"the variable {found[1]} is not set. Export it first.")
        return text or ""

    return _VARIABLE.sub(lookup, value) if isinstance(value, str) else json.dumps(value)


def _server(name: str, entry: _Entry, tools: Selection) -> MCPServer:
    own = entry.turnstate
    tools.keeps += [] if own.tools is None else [own.tools]
    tools.keeps = [list(map(_expanded, names)) for names in tools.keeps]
    tools.drops = list(map(_expanded, tools.drops + own.exclude))
    variables = {found[1] for found in _VARIABLE.finditer(entry.model_dump_json())}
    return MCPServer(
        _expanded(entry.command) if entry.command else None,
        list(map(_expanded, entry.args)),
        env={key: _expanded(value) for key, value in entry.env.items()},
        cwd=_expanded(entry.cwd) if entry.cwd else None,
        url=_expanded(entry.url) if entry.url else None,
        headers={key: _expanded(value) for key, value in entry.headers.items()},
        name=name,
        tools=tools,
        approval=own.approval if isinstance(own.approval, bool) else Selection([own.approval]),
        trust=own.trust,
        effects=own.effects,
        timeout=own.timeout,
        secrets=in_fields({name: os.environ.get(name) for name in variables}).certain,
    )
