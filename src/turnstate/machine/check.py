"""Refuse a machine that could hang, fall through or name something that does not exist."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from turnstate.errors import MachineError
from turnstate.machine.document import suggest
from turnstate.machine.spec import MachineSpec, Place, Vocabulary, patterns_for


def check_machine(machine: MachineSpec, vocabulary: Vocabulary) -> None:
    """Raise the first fault found. Later checks rely on the names being right."""
    for faults in (_names(machine, vocabulary), _rows(machine), _groups(machine), _graph(machine)):
        for fault in faults:
            raise fault


def _unknown(
    what: str, names: Iterable[str], known: Collection[str], place: Place
) -> Iterator[MachineError]:
    for name in names:
        if name not in known:
            yield place.error(f"unknown {what} {name!r}. {suggest(name, known)}")


def _names(machine: MachineSpec, vocabulary: Vocabulary) -> Iterator[MachineError]:
    for state in machine.states.values():
        yield from _unknown("action", state.on_enter, vocabulary.actions, state.place)
    for row in machine.rows:
        states = [row.source] if row.dest is None else [row.source, row.dest]
        yield from _unknown("state", states, machine.states, row.place)
        yield from _unknown("guard", row.conditions + row.unless, vocabulary.guards, row.place)
        yield from _unknown("action", row.after, vocabulary.actions, row.place)


def _matches(trigger: str, patterns: Collection[str]) -> bool:
    return any(pattern in patterns for pattern in patterns_for(trigger))


def _rows(machine: MachineSpec) -> Iterator[MachineError]:
    for row, winner in machine.shadowed:
        yield row.place.error(
            f"this row can never be taken: the row at {winner.place} takes {row.trigger!r} in "
            f"{row.source!r} first. Remove one, or put the row with more guards first."
        )
    for row in machine.rows:
        source = machine.states[row.source]
        if source.kind == "final":
            yield row.place.error(
                f"{source.name!r} is final, so no row may leave it. Remove this row."
            )
        if not _matches(row.trigger, source.triggers):
            as_wire = f"wire.{row.trigger}"
            hint = (
                f"For a provider's own word, write {as_wire!r}."
                if _matches(as_wire, source.triggers)
                else ""
            )
            yield row.place.error(
                f"the trigger {row.trigger!r} cannot occur in {source.name!r}. "
                f"{suggest(row.trigger, source.triggers)} {hint}".rstrip()
            )
        allowed = machine.states[row.dest].entered_by if row.dest else ()
        if allowed and not _matches(row.trigger, allowed):
            yield row.place.error(
                f"{row.dest!r} may be entered only by {', '.join(allowed)}, not by "
                f"{row.trigger!r}. Choose another 'dest'."
            )


def _groups(machine: MachineSpec) -> Iterator[MachineError]:
    for (source, trigger), rows in machine.groups.items():
        if rows[-1].is_guarded:
            yield rows[-1].place.error(
                f"nothing says what {trigger!r} does in {source!r} when no guard holds. "
                "Add a row without guards after this one."
            )
    for state in machine.states.values():
        for trigger in state.triggers:
            if (state.name, trigger) not in machine.groups:
                yield state.place.error(
                    f"{trigger!r} can occur in {state.name!r} but has no row. Add one."
                )


def _reachable(starts: Iterable[str], edges: Mapping[str, set[str]]) -> set[str]:
    found, frontier = set(starts), list(starts)
    while frontier:
        new = edges[frontier.pop()] - found
        found |= new
        frontier.extend(new)
    return found


def _graph(machine: MachineSpec) -> Iterator[MachineError]:
    forward: dict[str, set[str]] = {name: set() for name in machine.states}
    backward: dict[str, set[str]] = {name: set() for name in machine.states}
    for row in machine.rows:
        if row.dest:
            forward[row.source].add(row.dest)
            backward[row.dest].add(row.source)
    finals = [state.name for state in machine.states.values() if state.kind == "final"]
    can_end, reached = _reachable(finals, backward), _reachable([machine.initial], forward)
    for state in machine.states.values():
        if state.name not in can_end:
            yield state.place.error(
                f"no ending is reachable from {state.name!r}. Add a row out of it."
            )
        if state.name not in reached and not machine.is_abstract:
            yield state.place.error(
                f"{state.name!r} can never be reached. Add a row into it, or remove it."
            )
