"""An agent's hooks, sorted by the point at which each is asked."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from turnstate.errors import UsageError
from turnstate.journal.verdicts import Point
from turnstate.machine.document import suggest

_PARAMETERS: Mapping[Point, tuple[str, ...]] = {
    "on_prompt": ("text",),
    "before_call": ("call",),
    "after_call": ("call", "result"),
    "on_answer": ("text",),
}


@dataclass(frozen=True)
class Hook:
    name: str
    point: Point
    function: Callable[..., Any]
    takes_context: bool


@dataclass(frozen=True)
class Hooks:
    all: tuple[Hook, ...] = ()

    def at(self, *points: Point) -> list[Hook]:
        return [hook for hook in self.all if hook.point in points]

    @property
    def names(self) -> list[str]:
        return sorted({f"{hook.name}.{hook.point}" for hook in self.all})

    def then(self, later: Iterable[Hook]) -> "Hooks":
        """One that is in both is asked once, in its later place."""
        later = tuple(later)
        return Hooks((*(hook for hook in self.all if hook not in later), *later))


def hooks_of(given: object) -> Hooks:
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping):
        raise UsageError("hooks must be a list of objects.")
    return Hooks(tuple(hook for owner in given for hook in _methods_of(owner)))


def _methods_of(owner: object) -> list[Hook]:
    name, points = getattr(owner, "__name__", type(owner).__name__), get_args(Point)
    if isinstance(owner, type):
        raise UsageError(f"hooks takes objects, and {name} is a class. Pass {name}().")
    # A misspelt method would be a guard that never runs.
    for method in dir(owner):
        if method.startswith(("on_", "before_", "after_")) and method not in points:
            raise UsageError(f"{name}.{method} is never asked. {suggest(method, points)}")
    if not (found := [point for point in points if getattr(owner, point, None) is not None]):
        raise UsageError(f"The hook {name} has none of the methods {', '.join(points)}.")
    return [_hook(name, point, getattr(owner, point)) for point in found]


def _hook(name: str, point: Point, function: Any) -> Hook:
    wanted = _PARAMETERS[point]
    for takes_context in (True, False):
        try:
            inspect.signature(function).bind(*wanted, *["ctx"] * takes_context)
        except (TypeError, ValueError):
            continue
        return Hook(name, point, function, takes_context)
    raise UsageError(f"{name}.{point} must take ({', '.join(wanted)}), and may take ctx too.")
