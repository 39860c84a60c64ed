"""Shortest paths through a machine's rows."""

from collections import deque
from collections.abc import Collection, Iterable

from turnstate.machine.spec import MachineSpec, Row

Path = tuple[Row, ...]


def moves(machine: MachineSpec) -> list[Row]:
    return [row for row in machine.rows if row.dest]


def shortest(first: Iterable[Row], rows: Iterable[Row], goals: Collection[str]) -> Path | None:
    """Take one of `first`, and then any of `rows`, until a state in `goals` is entered."""
    leaving: dict[str | None, list[Row]] = {}
    for row in rows:
        leaving.setdefault(row.source, []).append(row)
    came_by: dict[str | None, tuple[str | None, Row]] = {}
    queue: deque[tuple[str | None, Row]] = deque((None, row) for row in first)
    while queue:
        before, row = queue.popleft()
        if row.dest in came_by:
            continue
        came_by[row.dest] = before, row
        if row.dest in goals:
            path = [row]
            while before is not None:
                before, row = came_by[before]
                path.append(row)
            return tuple(reversed(path))
        queue.extend((row.dest, following) for following in leaving.get(row.dest, ()))
    return None


def between(source: str, goals: Collection[str], rows: list[Row]) -> Path | None:
    if source in goals:
        return ()
    return shortest([row for row in rows if row.source == source], rows, goals)


def from_start(machine: MachineSpec, state: str) -> Path:
    return between(machine.initial, [state], moves(machine)) or ()


def reachable(starts: Iterable[str], edges: Iterable[tuple[str, str]]) -> set[str]:
    following: dict[str, set[str]] = {}
    for source, dest in edges:
        following.setdefault(source, set()).add(dest)
    found = set(frontier := list(starts))
    while frontier:
        new = following.get(frontier.pop(), set()) - found
        found |= new
        frontier.extend(new)
    return found
