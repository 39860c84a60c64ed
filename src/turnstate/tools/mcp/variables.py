"""The variables and inputs in the values of an MCP file."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.support.credentials import in_fields
from turnstate.tools.mcp.files import ServerFile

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


class Inputs:
    """The values for which an editor would prompt."""

    def __init__(self, file: ServerFile, given: Mapping[str, str]) -> None:
        try:
            listed = pydantic.TypeAdapter(list[_Input]).validate_python(
                file.document.get("inputs") or []
            )
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, ["inputs", *first["loc"][:2]]))
            raise UsageError(f"{place}: {first['msg']}.") from None
        self.declared, self._given = {x.id: x for x in listed}, given
        known = {*self.declared, *re.findall(r"\$\{input:([^}]*?)(?::-|\})", file.text)}
        for id, value in given.items():
            # A misspelt id would leave the default in force.
            if id not in known:
                raise UsageError(f"there is no input {id!r}. {suggest(str(id), known)}")
            if not isinstance(value, Scalar):
                raise UsageError(f"the input {id!r} must be a string.")

    def answer(self, id: str) -> str | None:
        """What the caller or the environment says."""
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
