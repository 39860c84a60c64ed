"""Compile an expression's tree into a function."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from turnstate.task.cel.functions import OVERLOADS, has_row, is_quick_to_find, row_of
from turnstate.task.cel.texts import MATCHING_SECONDS
from turnstate.task.cel.tree import AND, CHOICE, OR, USER_SAID, Node, free_names, parts_of
from turnstate.task.cel.values import (
    BuiltList,
    BuiltMap,
    Failed,
    Failures,
    Rows,
    Type,
    kind_of,
    read,
)

MOST_STEPS = 10_000
TYPES = {
    name: Type(name)
    for name in ("bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type")
} | {"uint": Type("int")}


@dataclass(slots=True)
class Frame:
    """One evaluation of one expression."""

    variable: Callable[[str], Any]
    """Gives a variable's value when it is first needed. Raises `Failed`."""
    once: Callable[[object, Callable[[], Any]], Any]
    """Does some costly work, or gives its earlier result if that still holds."""
    bound: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    seconds_matching: float = 0

    def take_steps(self, count: int) -> None:
        self.steps += count
        if self.steps > MOST_STEPS:
            raise _TooCostly(f"it takes more than {MOST_STEPS:,} loop steps")


Program = Callable[[Frame], Any]


class _TooCostly(Exception):
    """No `||` or `exists` may pass this over, or the work would go on."""


def run(program: Program, frame: Frame) -> Any:
    """Evaluate a program. Raises `Failed`."""
    try:
        return program(frame)
    except _TooCostly as cause:
        raise Failed(str(cause)) from None
    except RecursionError:
        raise Failed("it, or a value in it, is nested too deeply") from None


def compiled(node: Node, bound: frozenset[str] = frozenset()) -> Program:
    program = _program(node, bound, [compiled(*part) for part in parts_of(node, bound)])
    is_costly = node.kind == "loop" or (
        node.kind == "call" and node.name in ("sum", "join", "min", "max")
    )
    if is_costly and bound.isdisjoint(free_names(node)):
        return lambda frame: frame.once(program, lambda: program(frame))
    return program


def _program(node: Node, bound: frozenset[str], parts: list[Program]) -> Program:
    name = node.name
    match node.kind:
        case "constant":
            return lambda _: node.value
        case "name" if name in bound:
            return lambda frame: frame.bound[name]
        case "name" if name in TYPES:
            return lambda _: TYPES[name]
        case "name":
            return lambda frame: frame.variable(name)
        case "field":
            return lambda frame: row_of(_with_fields(parts[0](frame), name), name)
        case "has":
            return lambda frame: has_row(_with_fields(parts[0](frame), name), name)
        case "list":
            return lambda frame: BuiltList(_values(parts, frame))
        case "map":
            return lambda frame: _map_of(_values(parts, frame))
        case "loop":
            return lambda frame: _loop(node, parts, frame)
    if name == CHOICE:
        return lambda frame: parts[1 if truth(parts[0](frame)) else 2](frame)
    if name in (AND, OR):
        return lambda frame: _decided(iter(parts), frame, decisive=name == OR)
    if name == "matches":
        return lambda frame: _matched(_values(parts, frame), frame)
    if name == USER_SAID:
        return lambda frame: frame.variable(name).has(called(name, _values(parts, frame)))
    if name == "@in":
        return lambda frame: _searched(_values(parts, frame), frame)
    return lambda frame: called(name, _values(parts, frame))


def _matched(values: list[Any], frame: Frame) -> Any:
    if frame.seconds_matching > MATCHING_SECONDS:
        raise _TooCostly("its texts are too hard to match against their patterns")
    start = time.thread_time()
    try:
        return called("matches", values)
    finally:
        frame.seconds_matching += time.thread_time() - start


def _searched(values: list[Any], frame: Frame) -> Any:
    value, among = values
    if isinstance(among, list):
        frame.take_steps(len(among) // (10_000 if is_quick_to_find(value) else 100))
    return called("@in", values)


def truth(value: Any) -> bool:
    if not isinstance(value, bool):
        raise Failed("its value is neither true nor false")
    return value


def _with_fields(value: Any, name: str) -> dict[Any, Any] | Rows:
    if not isinstance(value, dict | Rows):
        raise Failed(f"a {kind_of(value)} has no field {name!r}")
    return value


def _map_of(values: list[Any]) -> BuiltMap:
    return BuiltMap(zip(values[::2], values[1::2], strict=True))


def _values(parts: list[Program], frame: Frame) -> list[Any]:
    """Evaluate every part, so that a failure can name all that is missing."""
    values, failures = [], []
    for part in parts:
        try:
            values.append(part(frame))
        except Failed as failure:
            failures.append(failure)
    if failures:
        raise Failures(failures)
    return values


def called(name: str, values: list[Any]) -> Any:
    kinds = tuple(map(kind_of, values))
    if (overload := OVERLOADS[name].get(kinds)) is None:
        raise Failed(mismatch(name, kinds))
    try:
        return overload.function(*values)
    except ZeroDivisionError:
        raise Failed("it divides by zero") from None
    except (ValueError, OverflowError, OSError) as error:
        raise Failed(f"{name.strip('_@')} failed: {error}") from None


def mismatch(name: str, kinds: tuple[str | None, ...]) -> str:
    shown = ", ".join(kind or "dyn" for kind in kinds)
    return f"{name.replace('_', '').removeprefix('@')!r} does not take ({shown})"


def _decided(tests: Iterator[Program], frame: Frame, *, decisive: bool) -> bool:
    """Return `decisive` if any test gives it, even if another fails."""
    failures = []
    for test in tests:
        try:
            if truth(test(frame)) is decisive:
                return decisive
        except Failed as failure:
            failures.append(failure)
    if failures:
        raise Failures(failures)
    return not decisive


def _loop(node: Node, parts: list[Program], frame: Frame) -> Any:
    over, test, last = parts[0](frame), parts[1], parts[-1]
    if not isinstance(over, list | dict | Rows):
        raise Failed(f"{node.name} runs over a list or a map, and got a {kind_of(over)}")
    outer = frame.bound
    frame.bound = bound = dict(outer)

    def elements() -> Iterator[Any]:
        for element in over.all_keys() if isinstance(over, Rows) else over:
            frame.take_steps(1)
            bound[node.value] = read(element)
            yield bound[node.value]

    try:
        match node.name:
            case "all" | "exists":
                return _decided((test for _ in elements()), frame, decisive=node.name == "exists")
            case "exists_one":
                return sum(truth(test(frame)) for _ in elements()) == 1
            case "filter":
                return BuiltList(x for x in elements() if truth(test(frame)))
        return BuiltList(last(frame) for _ in elements() if test is last or truth(test(frame)))
    finally:
        frame.bound = outer
