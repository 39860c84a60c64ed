"""Read the prompt and the Python files that the command line names."""

import importlib.util
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from turnstate.conversation.opening import checked_given
from turnstate.errors import TurnstateError, UsageError
from turnstate.protocols.values import Object

MAX_PROMPT_BYTES = 16 * 2**20


def read_prompt(argument: str | None, *, is_needed: bool) -> str | None:
    if argument not in (None, "-"):
        return argument
    if argument is None and sys.stdin.isatty():
        prompt = ""
    else:
        prompt = _decoded(sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1))
    if is_needed and not prompt:
        raise UsageError("Give a prompt as the argument, or pipe one in.")
    return prompt or None


def read_lines() -> Iterator[str]:
    """Yield the lines of stdin that are not blank, each as soon as it comes."""
    lines = iter(partial(sys.stdin.buffer.readline, MAX_PROMPT_BYTES + 1), b"")
    return filter(None, map(_decoded, lines))


def _decoded(prompt: bytes) -> str:
    if len(prompt) > MAX_PROMPT_BYTES:
        raise UsageError(f"A prompt on stdin may hold {MAX_PROMPT_BYTES // 2**20} MiB at most.")
    try:
        return prompt.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise UsageError("The prompt on stdin is not UTF-8 text.") from None


def given_in(option: str | None) -> Object | None:
    try:
        return None if option is None else checked_given(json.loads(option) or {})
    except (ValueError, RecursionError):
        raise UsageError('--given takes a JSON object, as in \'{"user": "u-19"}\'.') from None


def labels_in(options: list[str] | None) -> dict[str, str]:
    pairs = [option.partition("=") for option in options or ()]
    labels = {name: value for name, _, value in pairs}
    if not all(equals for _, equals, _ in pairs) or len(labels) < len(set(pairs)):
        raise UsageError("--label takes NAME=VALUE, with one value for each name.")
    return labels


@cache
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


def tools_in(path: Path) -> list[Callable[..., Any]]:
    """Load the functions marked `@tool` or, if none is, the file's own public functions."""
    module = _import(path)
    public = [v for k, v in vars(module).items() if inspect.isfunction(v) and k[0] != "_"]
    declared = [function for function in public if hasattr(function, "tool_options")]
    tools = declared or [function for function in public if function.__module__ == module.__name__]
    if not tools:
        raise UsageError(f"{path} defines no tools. Write typed functions, and mark them @tool.")
    return list(dict.fromkeys(tools))


def guards_in(path: Path | None) -> dict[str, Callable[..., Any]]:
    """Load the file's own public functions, other than its tools."""
    if path is None:
        return {}
    module = _import(path)
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(value)
        and name[0] != "_"
        and value.__module__ == module.__name__
        and not (hasattr(value, "tool_options") or inspect.iscoroutinefunction(value))
    }


def object_in(reference: str, option: str) -> Any:
    path, _, name = reference.rpartition(":")
    if not name.isidentifier() or not path:
        raise UsageError(f"{option} takes FILE.py:NAME, where NAME is defined in that file.")
    if not hasattr(module := _import(Path(path)), name):
        raise UsageError(f"{path} defines nothing named {name!r}.")
    return getattr(module, name)
