"""Find a way for a machine to go on for ever without waiting."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from turnstate.machine import paths
from turnstate.machine.spec import MachineSpec, Row, Vocabulary


@dataclass(frozen=True)
class _Move:
    """A change of state, and what it does with the limits."""

    source: str
    dest: str
    tests: frozenset[str]
    draws: frozenset[str]
    refills: frozenset[str]


def endless_cycle(machine: MachineSpec, vocabulary: Vocabulary) -> paths.Path | None:
    """The shortest cycle among rows that can be taken again and again."""
    # One row stands for all that are alike here. The first is the one nearest to the user.
    rows = dict(reversed(list(_moves(machine, vocabulary))))
    cycles: list[paths.Path] = []
    moves = {row: move for move, row in rows.items()}
    for endless in _unbounded(frozenset(rows), set()):
        free = [row for move, row in rows.items() if move in endless]
        for first in free:
            cycles += filter(None, [paths.shortest([first], free, [first.source])])

    def nearness(cycle: paths.Path) -> tuple[bool, int, int, list[int]]:
        files = [machine.files.index(row.place.file) for row in cycle]
        is_bounded_alone = bool(_bound_of([moves[row] for row in cycle]))
        return is_bounded_alone, min(files), len(cycle), [row.place.line for row in cycle]

    return min(cycles, key=nearness, default=None)


def _moves(machine: MachineSpec, vocabulary: Vocabulary) -> Iterator[tuple[_Move, Row]]:
    for row in paths.moves(machine):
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
    """The sets of moves that a run could repeat for ever.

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
    reach = {state: paths.reachable([state], edges) for edge in edges for state in edge}
    on_cycles = [move for move in moves if move.source in reach[move.dest]]
    return {
        frozenset(move for move in on_cycles if reach[move.source] == reach[state])
        for state in {move.source for move in on_cycles}
    }
