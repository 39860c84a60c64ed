"""From the command line's options to an agent and a prompt."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from turnstate.agent import Agent
from turnstate.errors import TurnstateError, UsageError


@dataclass(frozen=True)
class AgentOptions:
    model: str | None
    base_url: str | None
    api_key_env: str | None
    tools: list[Path]
    instructions: str
    agent: str | None

    def build(self) -> Agent[Any]:
        if self.agent:
            if self.model or self.base_url or self.api_key_env or self.tools or self.instructions:
                raise UsageError("--agent brings its own model, tools and instructions.")
            return _agent_in(self.agent)
        if not (model := self.model or os.environ.get("TURNSTATE_MODEL")):
            raise UsageError("Name a model, as in --model ollama:qwen3:8b, or pass --agent.")
        if self.api_key_env and not os.environ.get(self.api_key_env):
            # The name is left out in case the key itself was given.
            raise UsageError("The variable that --api-key-env names is not set. Export it first.")
        return Agent(
            model,
            instructions=self.instructions,
            tools=[tool for path in self.tools for tool in _tools_in(path)],
            base_url=self.base_url,
            api_key=os.environ[self.api_key_env] if self.api_key_env else None,
        )


def read_prompt(argument: str | None) -> str:
    if argument not in (None, "-"):
        return str(argument)
    if argument is None and sys.stdin.isatty():
        raise UsageError("Give a prompt as the argument, or pipe one in.")
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise UsageError("The prompt on stdin is not UTF-8 text.") from None


def _import(path: Path) -> ModuleType:
    name = f"_turnstate_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"{path} is not a Python file.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # As when Python runs the file itself, it can import its neighbours.
    sys.path.append(str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == spec.origin]
        kind = "" if isinstance(error, TurnstateError) else f"{type(error).__name__}: "
        raise UsageError(f"{path}{f':{lines[-1]}' if lines else ''}: {kind}{error}") from error
    return module


def _tools_in(path: Path) -> list[Callable[..., Any]]:
    """The functions marked `@tool` or, if none is, the file's own public functions."""
    module = _import(path)
    public = [v for k, v in vars(module).items() if inspect.isfunction(v) and k[0] != "_"]
    declared = [function for function in public if hasattr(function, "tool_options")]
    tools = declared or [function for function in public if function.__module__ == module.__name__]
    if not tools:
        raise UsageError(f"{path} defines no tools. Write typed functions, and mark them @tool.")
    return list(dict.fromkeys(tools))


def _agent_in(reference: str) -> Agent[Any]:
    path, _, name = reference.rpartition(":")
    if not name.isidentifier() or not path:
        raise UsageError("--agent takes FILE.py:NAME, where NAME is an Agent in that file.")
    agent = getattr(_import(Path(path)), name, None)
    if not isinstance(agent, Agent):
        raise UsageError(f"{path} has no Agent named {name!r}.")
    return agent
