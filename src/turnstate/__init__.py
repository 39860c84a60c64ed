"""turnstate runs an agent loop as an explicit state machine."""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

# Names load on first use, so that the command line and the pytest plugin start quickly.
# They are listed once, in the stub that type checkers read.
_MODULES = {
    alias.name: str(node.module)
    for node in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
