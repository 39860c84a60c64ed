"""Paths through a machine's rows: the shortest ones, and cycles that could go on for ever."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from turnstate.machine.spec import MachineSpec, Row, Vocabulary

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


@dataclass(frozen=True)
class _Move:
    """A change of state, and what it does with the limits."""

    source: str
    dest: str
    tests: frozenset[str]
    draws: frozenset[str]
    refills: frozenset[str]


def endless_cycle(machine: MachineSpec, vocabulary: Vocabulary) -> Path | None:
    """Return the shortest cycle among rows that can be taken again and again."""
    # One row stands for all that are alike here. The first is the one nearest to the user.
    rows = dict(reversed(list(_moves(machine, vocabulary))))
    cycles: list[Path] = []
    moves = {row: move for move, row in rows.items()}
    for endless in _unbounded(frozenset(rows), set()):
        free = [row for move, row in rows.items() if move in endless]
        for first in free:
            cycles += filter(None, [shortest([first], free, [first.source])])

    def nearness(cycle: Path) -> tuple[bool, int, int, list[int]]:
        files = [machine.files.index(row.place.file) for row in cycle]
        is_bounded_alone = bool(_bound_of([moves[row] for row in cycle]))
        return is_bounded_alone, min(files), len(cycle), [row.place.line for row in cycle]

    return min(cycles, key=nearness, default=None)


def _moves(machine: MachineSpec, vocabulary: Vocabulary) -> Iterator[tuple[_Move, Row]]:
    for row in moves(machine):
        source, dest = machine.states[row.source], machine.states[str(row.dest)]
        if dest.kind != "working":
            continue
        # A state's `next` trigger comes first. Any other follows a row of `next` that stayed.
        stays: list[Sequence[Row]] = [
            (stay,)
            for stay in machine.groups.get((row.source, str(source.next)), ())
            if stay.dest is None and row.trigger != source.next
        ]
        for before in stays or [()]:
            taken = (*before, row)
            guards = [vocabulary.guards[name] for part in taken for name in part.conditions]
            actions = [*(name for part in taken for name in part.after), *dest.on_enter]
            move = _Move(
                source.name,
                dest.name,
                frozenset(filter(None, (guard.spends for guard in guards))),
                frozenset(filter(None, map(vocabulary.draws_on.get, actions))),
                frozenset(limit for name in actions for limit in vocabulary.refills.get(name, ())),
            )
            yield move, row


def _unbounded(moves: frozenset[_Move], seen: set[frozenset[_Move]]) -> Iterator[frozenset[_Move]]:
    """Yield the sets of moves that a run could repeat for ever.

    Such a set is strongly connected, and cannot both test and draw on a limit that it never
    refills. So where a set does, the endless part of it lacks either the tests or the draws.
    """
    for part in _strongly_connected(moves) - seen:
        seen.add(part)
        if limit := _bound_of(part):
            yield from _unbounded(frozenset(x for x in part if limit not in x.tests), seen)
            yield from _unbounded(frozenset(x for x in part if limit not in x.draws), seen)
        else:
            yield part


def _bound_of(moves: Collection[_Move]) -> str | None:
    tested = {limit for move in moves for limit in move.tests}
    drawn = {limit for move in moves for limit in move.draws}
    refilled = {limit for move in moves for limit in move.refills}
    return min(tested & drawn - refilled, default=None)


def _strongly_connected(moves: frozenset[_Move]) -> set[frozenset[_Move]]:
    edges = {(move.source, move.dest) for move in moves}
    reach = {state: reachable([state], edges) for edge in edges for state in edge}
    on_cycles = [move for move in moves if move.source in reach[move.dest]]
    return {
        frozenset(move for move in on_cycles if reach[move.source] == reach[state])
        for state in {move.source for move in on_cycles}
    }
