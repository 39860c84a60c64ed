"""Read an MCP file and its `envFile`, and find the servers and the workspace in it."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnstate.errors import UsageError, needs_extra
from turnstate.protocols.values import from_keys
from turnstate.support.logs import warn

MAX_FILE_BYTES = 256 * 1024
_EDITORS_FOLDERS = (".vscode", ".cursor", ".github", ".claude")


_BACKSLASH_REMEDY = "A single backslash begins an escape. In a path, write / or two backslashes."

_COMMENT_OR_STRING = re.compile(
    r"""//[^\n]*|/\*.*?\*/|("(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?)""", re.DOTALL
)
_DOUBLED = "\0"
# Either JSON does not have the escape, or nobody means it, as with the backspace in `\bin`.
_NO_ESCAPE = re.compile(r"""\\(?!["'/nrt\r\n]|u[0-9a-fA-F]{4})""")
_AFTER_A_DRIVE = re.compile(r"(?<![\w\\])[A-Za-z]:\\(?!/)")
_FOLDER_OR_ESCAPE = re.compile(r"[^\s\\]\\[nrt]\w")
_START_OF_A_PATH = re.compile(
    rf"(?:\$\{{[^}}]*\}}|%\w+%|(?<!\w)[.~])\\[nrt]\w|\w{_DOUBLED}\w|^.{_DOUBLED}"
)


class ServerFile:
    def __init__(self, path: Path, workspace: str | os.PathLike[str] | None) -> None:
        self.path, self.text = path, _text_of(path)
        if workspace and not Path(workspace).is_dir():
            raise UsageError(f"The workspace {workspace} is not a folder.")
        self._project = Path(workspace).resolve() if workspace else _project_of(path)
        nearest = Path.cwd() if _is_the_users(path) else path.absolute().parent
        self.workspace = self._project or nearest
        self._misread: dict[str, int] = {}
        self.document = _servers_part(self._parsed(), self.workspace)
        entries = self.document.get("mcpServers", self.document.get("servers"))
        if not (entries and isinstance(entries, dict)):
            raise UsageError(
                f'{path}: no servers found. Write {{"mcpServers": {{"NAME": {{...}}}}}}.'
            )
        self.entries: dict[str, Any] = entries

    def _parsed(self) -> Any:
        with needs_extra("mcp", "An MCP server"):
            import json5
        misread = list(_misread_strings(self.text))
        try:
            # Editors allow comments and trailing commas in these files.
            document = json5.loads(self.text, allow_duplicate_keys=False)
            self._misread = {json5.loads(literal): line for literal, line in misread}
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("<string>:", "line ")
            hint = f" See line {misread[0][1]}. {_BACKSLASH_REMEDY}" if misread else ""
            raise UsageError(f"{self.path}: this is not valid JSON ({cause}).{hint}") from None
        return document

    def require_as_written(self, value: str) -> None:
        """Refuse a value in use whose backslashes were misread. Unused settings may stay so."""
        if line := self._misread.get(value):
            raise UsageError(
                f"line {line} seems to hold a Windows path. {_BACKSLASH_REMEDY} "
                "For a line break or a tab, write \\u000a or \\u0009."
            )

    def starting_folder(self, cwd: str | None) -> os.PathLike[str] | str | None:
        """Return where a server starts. Editors start a project's servers in the project."""
        if self._project is None:
            return cwd
        return self._project / cwd if cwd else _WhileItExists(self._project)


@dataclass(frozen=True)
class _WhileItExists(os.PathLike[str]):
    """A folder that the entry did not ask for, and so should not keep its server from starting."""

    folder: Path

    def __fspath__(self) -> str:
        if self.folder.is_dir():
            return str(self.folder)
        warn("mcp_workspace_gone", folder=str(self.folder))
        return os.curdir


def _is_the_users(path: Path) -> bool:
    """Return whether a file is the user's own, which serves every project."""
    folder = path.absolute().parent
    return (
        folder == Path.home()
        or (folder.parent == Path.home() and folder.name.startswith("."))
        or "User" in (folder.name, folder.parent.parent.name)
        or path.name in ("claude_desktop_config.json", "mcp-config.json", ".claude.json")
    )


def _project_of(path: Path) -> Path | None:
    """Return the project that a file belongs to, if it is where programs look for one."""
    # `resolve` would follow a link out of the project.
    path = Path(os.path.normpath(path.absolute()))
    if _is_the_users(path):
        return None
    if path.parent.name in _EDITORS_FOLDERS:
        return path.parent.parent
    return path.parent if path.name == ".mcp.json" or path.suffix == ".code-workspace" else None


def _part(data: Any, *keys: str) -> dict[str, Any]:
    return found if isinstance(found := from_keys(data, keys), dict) else {}


def _servers_part(parsed: Any, workspace: Path) -> dict[str, Any]:
    """Return the document in one shape, wherever a program keeps its servers."""
    document = _part(parsed)
    if project := _part(document, "projects", workspace.as_posix()):  # Claude Code's own file.
        servers = _part(document, "mcpServers") | _part(project, "mcpServers")
        off = project.get("disabledMcpServers") or ()
        return document | {"mcpServers": {x: servers[x] for x in servers if x not in off}}
    if document.keys() & {"mcpServers", "servers"}:
        return document
    if section := _part(document, "mcp") or _part(document, "settings", "mcp"):  # VS Code's.
        return document | section
    is_bare = all(_part(entry).keys() & {"command", "url"} for entry in document.values())
    return {"mcpServers": document} if is_bare else {}


def read_env_file(path: Path) -> dict[str, str]:
    with needs_extra("mcp", "An envFile"):
        from dotenv.parser import parse_stream
    variables = {}
    # `dotenv_values` would pass over a line that it cannot read.
    bindings = parse_stream(io.StringIO(_text_of(path), None))
    for key, value, (written, line), is_malformed in bindings:
        line += written[: -len(written.lstrip())].count("\n")
        if is_malformed:
            raise UsageError(f"{path}: line {line} is not NAME=VALUE.")
        quoted = written.partition("=")[2].strip()
        if value and quoted[0] == '"' and value not in quoted and _has_single_backslashes(quoted):
            raise UsageError(f"{path}: line {line}: {_BACKSLASH_REMEDY} Or leave out the quotes.")
        if key and value is not None:
            variables[key] = value
    return variables


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path}: the file may hold {MAX_FILE_BYTES // 1024} KiB at most.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None


def _has_single_backslashes(literal: str) -> bool:
    """Return whether a quoted string, as written, seems a path with single backslashes."""
    text = literal.replace("\\\\", _DOUBLED)
    if _NO_ESCAPE.search(text) or _AFTER_A_DRIVE.search(text):
        return True
    if not _FOLDER_OR_ESCAPE.search(text):
        return False
    # Lines of prose and PEM keys have spaces, and none of the signs of a path.
    return " " not in text or f":{_DOUBLED}" in text or bool(_START_OF_A_PATH.search(text))


def _misread_strings(text: str) -> Iterator[tuple[str, int]]:
    """Yield, as written and with its line, each JSON string with single backslashes."""
    for found in _COMMENT_OR_STRING.finditer(text):
        if found[1] and _has_single_backslashes(found[1]):
            yield found[1], text.count("\n", 0, found.start()) + 1
