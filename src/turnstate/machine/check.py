"""Walk a machine's whole graph, and refuse it at the first property that does not hold."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from turnstate.errors import MachineError
from turnstate.machine import paths
from turnstate.machine.document import suggest
from turnstate.machine.paths import endless_cycle
from turnstate.machine.spec import (
    ANY_WIRE_WORD,
    MachineSpec,
    Place,
    Promise,
    Row,
    Vocabulary,
    patterns_for,
)

Faults = Iterator[MachineError]


def check_machine(machine: MachineSpec, vocabulary: Vocabulary) -> list[str]:
    """Return what was proved. Later checks rely on the earlier ones."""
    if not machine.states:
        return []
    endings = (
        "an accepting or a final state, if rules and guards allow"
        if machine.is_task
        else "an ending"
    )
    checks: list[tuple[str, Faults]] = [
        ("Every state, guard and action that it names exists.", _names(machine, vocabulary)),
        ("Final states have no way out.", _finals(machine)),
        ("No row is shadowed.", _shadows(machine)),
        ("Every trigger has a row, and its last row is unguarded.", _groups(machine)),
        *((promise.says, _promise(machine, promise)) for promise in machine.promises),
        (f"Every state is reachable and can reach {endings}.", _reach(machine)),
    ]
    if not machine.is_task:
        checks.insert(-1, ("States are entered only as they declare.", _entries(machine)))
        checks.append(("Every cycle spends a limit or waits.", _cycles(machine, vocabulary)))
    for _, faults in checks:
        for fault in faults:
            raise fault
    return list(dict.fromkeys(proved for proved, _ in checks))


def _fault(place: Place, message: str, path: paths.Path) -> MachineError:
    steps = [
        f"  {row.place}: {row.source} --{row.label}--> {row.dest or row.source}" for row in path
    ]
    return place.error("\n".join([message, *steps]))


def _row_fault(machine: MachineSpec, row: Row, message: str) -> MachineError:
    return _fault(row.place, message, (*paths.from_start(machine, row.source), row))


def _path_fault(machine: MachineSpec, message: str, path: paths.Path) -> MachineError:
    """Return an error that blames the path's row from the file nearest to the user."""
    blamed = min(reversed(path), key=lambda row: machine.files.index(row.place.file))
    return _fault(blamed.place, message, path)


def _unknown(what: str, names: Iterable[str], known: Collection[str], place: Place) -> Faults:
    for name in names:
        if name not in known:
            hint = " A guard of your own goes under 'guards'." if what == "guard" else ""
            yield place.error(f"unknown {what} {name!r}. {suggest(name, known)}{hint}")


def _names(machine: MachineSpec, vocabulary: Vocabulary) -> Faults:
    words = {*machine.states, *vocabulary.guards, *vocabulary.actions}
    words |= {f"not {guard}" for guard in vocabulary.guards}
    for state in machine.states.values():
        yield from _unknown("action", state.on_enter, vocabulary.actions, state.place)
        words |= {*state.triggers}
    for row in machine.rows:
        states = [row.source] if row.dest is None else [row.source, row.dest]
        yield from _unknown("state", states, machine.states, row.place)
        yield from _unknown("guard", row.conditions + row.unless, vocabulary.guards, row.place)
        yield from _unknown("action", row.after, vocabulary.actions, row.place)
        words.add(row.trigger)
    for promise in machine.promises:
        yield from _unknown("state", promise.sources + promise.dests, machine.states, promise.place)
        yield from _unknown("action", promise.actions, vocabulary.actions, promise.place)
        yield from _unknown("word", promise.needs + promise.triggers, words, promise.place)
    yield from _unknown("state", machine.normal_path, machine.states, machine.place)


def _finals(machine: MachineSpec) -> Faults:
    for row in machine.rows:
        if machine.states[row.source].kind == "final" and (row.dest or not machine.is_task):
            message = f"{row.source!r} is final, so no row may leave it. Remove this row."
            yield _row_fault(machine, row, message)


def _shadows(machine: MachineSpec) -> Faults:
    for row, winner in machine.shadowed:
        remedy = "Remove one, or put the row with more guards first."
        if winner.place.file != row.place.file:
            remedy = "That row is sealed, so remove this one."
        message = (
            f"this row can never be taken: the row at {winner.place} takes {row.trigger!r} in "
            f"{row.source!r} first. {remedy}"
        )
        yield _row_fault(machine, row, message)


def _matches(trigger: str, patterns: Collection[str]) -> bool:
    return any(pattern in patterns for pattern in patterns_for(trigger))


def _groups(machine: MachineSpec) -> Faults:
    for (source, trigger), rows in machine.groups.items():
        possible = machine.states[source].triggers
        if not _matches(trigger, possible):
            hint = suggest(trigger, possible)
            if machine.is_task:
                hint = f"A trigger is the name of a tool in that state's 'tools'. {hint}"
            elif _matches(f"wire.{trigger}", possible):
                hint += f" For a provider's own word, write 'wire.{trigger}'."
            message = f"the trigger {trigger!r} cannot occur in {source!r}. {hint}"
            yield _row_fault(machine, rows[0], message)
        if rows[-1].is_guarded:
            message = (
                f"nothing says what {trigger!r} does in {source!r} when no guard holds. "
                "Add a row without guards after this one."
            )
            yield _row_fault(machine, rows[-1], message)
    for state in machine.states.values():
        for trigger in {*state.ignores} & {*state.triggers}:
            yield state.place.error(f"{trigger!r} is in both 'triggers' and 'ignores'. Choose one.")
        for trigger in state.triggers:
            if (state.name, trigger) not in machine.groups:
                message = f"{trigger!r} can occur in {state.name!r} but has no row. Add one."
                yield _fault(state.place, message, paths.from_start(machine, state.name))


def _entries(machine: MachineSpec) -> Faults:
    for row in paths.moves(machine):
        allowed = machine.states[str(row.dest)].entered_by
        if allowed and not _matches(row.trigger, allowed):
            message = (
                f"{row.dest!r} may be entered only by {', '.join(allowed)}, not by "
                f"{row.trigger!r}. Choose another 'dest'."
            )
            yield _row_fault(machine, row, message)


def _meets(machine: MachineSpec, row: Row, needs: set[str]) -> bool:
    if not needs.isdisjoint([row.dest, row.trigger, *row.conditions, *machine.actions_of(row)]):
        return True
    # To get past an earlier row that has only `unless` guards, one of those must hold.
    group = machine.groups[row.source, row.trigger]
    earlier = list(takewhile(lambda other: other is not row, group))
    if any(x.unless and not x.conditions and needs.issuperset(x.unless) for x in earlier):
        return True
    # And past one that has a single condition, that does not hold.
    passed = (x.conditions[0] for x in earlier if len(x.conditions) == 1 and not x.unless)
    return not needs.isdisjoint(f"not {guard}" for guard in [*row.unless, *passed])


def _promise(machine: MachineSpec, promise: Promise) -> Faults:
    def is_meant(trigger: str) -> bool:
        # `wire.*` is the row for unknown words; `wire.failed` also covers `wire.failed.code`.
        return not promise.triggers or any(
            trigger == word or (word != ANY_WIRE_WORD and trigger.startswith(f"{word}."))
            for word in promise.triggers
        )

    needs = set(promise.needs)
    unmet = [row for row in paths.moves(machine) if not _meets(machine, row, needs)]
    sources = promise.sources or (machine.initial,)
    first = [row for row in unmet if row.source in sources and is_meant(row.trigger)]
    if promise.actions:
        # A row that stays in its state begins a path too.
        first = [
            replace(row, dest=row.dest or row.source)
            for row in machine.rows
            if row.source in sources
            and is_meant(row.trigger)
            and not {*promise.actions}.isdisjoint(row.after)
            and not _meets(machine, row, needs)
        ]
    if path := paths.shortest(first, unmet, promise.dests):
        message = (
            f"this breaks the promise at {promise.place}: {promise.says} The path below passes "
            f"none of: {', '.join(promise.needs)}. Add one, or choose another 'dest'."
        )
        yield _path_fault(machine, message, path)


def _reach(machine: MachineSpec) -> Faults:
    edges = {(row.source, str(row.dest)) for row in paths.moves(machine)}
    states = machine.states.values()
    if machine.is_task and not any(state.is_accepting for state in states):
        yield machine.place.error("no state is accepting. Mark one with 'accepting: true'.")
    endings = [
        state.name
        for state in states
        if state.kind == "final" or state.is_accepting or state.ends_run
    ]
    can_end = paths.reachable(endings, (edge[::-1] for edge in edges))
    reached = paths.reachable([machine.initial], edges)
    for state in states:
        if state.name not in can_end:
            message = f"no ending is reachable from {state.name!r}. Add a row out of it."
            yield _fault(state.place, message, paths.from_start(machine, state.name))
    entered = {dest for _, dest in edges}
    for state in states:
        if (state.tells_model or state.tells_user) and state.name in reached - entered:
            yield state.place.error(
                f"no row enters {state.name!r}, so it would tell nothing. For the first state, "
                "use the agent's instructions."
            )
        if state.name not in reached and not machine.is_abstract:
            lost = [row for row, _ in machine.overridden if row.dest == state.name]
            winners = [winner for row, winner in machine.overridden if row in lost]
            yield (winners[0].place if winners else state.place).error(
                f"{state.name!r} can never be reached. "
                + ("This row takes its place; add a guard." if winners else "Add a row into it.")
            )


def _cycles(machine: MachineSpec, vocabulary: Vocabulary) -> Faults:
    if cycle := endless_cycle(machine, vocabulary):
        message = (
            "this cycle could go on for ever: it spends no limit and passes no waiting state. "
            "Guard it with a limit that it draws on, such as retries_left into backing_off."
        )
        yield _path_fault(machine, message, cycle)
