"""Load machines with the guards and actions that runs provide."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from turnstate.errors import USER_FAILURES, MachineError, UsageError
from turnstate.machine.check import check_machine
from turnstate.machine.firing import GuardFailure, Machine
from turnstate.machine.load import read_machine, shipped_machines
from turnstate.machine.spec import Guard, MachineSpec, Vocabulary
from turnstate.protocols.values import from_path
from turnstate.run.answer.acceptance import plain_truth
from turnstate.run.call_actions import CALL_VOCABULARY
from turnstate.run.line import LINE_VOCABULARY
from turnstate.run.loop_actions import RUN_VOCABULARY
from turnstate.run.state import Run
from turnstate.task.policy import Policy
from turnstate.task.task import Move

MachineSource = str | Path
TaskSources = MachineSource | Iterable[MachineSource]
OwnGuard = Callable[[Any], object]
OwnGuards = Iterable[OwnGuard] | Mapping[str, OwnGuard]
Shown = Callable[[Run], object]
"""Makes of a run what a user's guards are given."""

_VOCABULARIES = {"call": CALL_VOCABULARY, "line": LINE_VOCABULARY}
_RESULT_FIELD = re.compile(r"result(\.[^.]+)*")


def load_machine(source: MachineSource, guards: OwnGuards = ()) -> Machine:
    """Read and check a shipped machine by name, or a file by path. No guard is called.

    A mistake in the file raises `MachineError`. The result's `proved` lists what holds of it.
    """
    machine = load_alone(source, guards)
    if machine.spec.is_task:
        Policy([machine])
    return machine


def load_alone(
    source: MachineSource, guards: OwnGuards = (), shown: Shown | None = None
) -> Machine:
    """Load one file. A task file may use the names of others that are not at hand."""
    if isinstance(source, str) and source in shipped_machines():
        return _shipped(source)
    if not isinstance(source, str | Path):
        raise UsageError("A machine is named by the path of its YAML file.")
    return _checked(read_machine(source), guards_by_name(guards), shown)


@cache
def _shipped(name: str) -> Machine:
    return _checked(read_machine(name), {}, None)


def guards_by_name(guards: OwnGuards) -> dict[str, OwnGuard]:
    if callable(guards):
        raise UsageError("guards must be a list of functions, or a mapping of names to functions.")
    named = (
        dict(guards)
        if isinstance(guards, Mapping)
        else {getattr(guard, "__name__", ""): guard for guard in guards}
    )
    for name, guard in named.items():
        if not callable(guard) or inspect.iscoroutinefunction(guard):
            raise UsageError(f"The guard {name!r} must be a plain function, not an async one.")
    return named


def _ask(name: str, guard: OwnGuard | None, shown: Shown | None, facts: Any) -> bool:
    assert guard, "a machine whose guards are missing is only drawn or checked"
    try:
        return plain_truth(guard(shown(facts.run) if shown else facts.receipt))
    except USER_FAILURES as error:
        raise GuardFailure(f"The guard {name} raised {type(error).__name__}.") from error


def _result_is_true(field: str, move: Move) -> bool:
    return from_path({"result": move.receipt.result}, field) is True


def _checked(spec: MachineSpec, own: Mapping[str, OwnGuard], shown: Shown | None) -> Machine:
    base = (
        Vocabulary({}, {}) if spec.is_task else _VOCABULARIES.get(spec.lineage[-1], RUN_VOCABULARY)
    )
    guards = dict(base.guards)
    for name in {*spec.own_guards, *own}:
        if name in guards:
            raise spec.place.error(f"{name!r} is a guard of turnstate's. Give yours another name.")
        guards[name] = Guard(partial(_ask, name, own.get(name), shown))
    if spec.is_task:
        for name in filter(_RESULT_FIELD.fullmatch, spec.guard_names - guards.keys()):
            guards[name] = Guard(partial(_result_is_true, name))
        for name in (row.conditions[-1] for row in spec.rows if row.when):
            guards[name] = Guard(methodcaller("holds", name))
    vocabulary = replace(base, guards=guards)
    if spec.is_task or spec.shipped_parent in (None, "loop", *_VOCABULARIES):
        return Machine(spec, vocabulary, check_machine(spec, vocabulary))
    parent = _shipped(str(spec.shipped_parent))
    _check_own_rows_move(spec, parent.spec)
    proved = check_machine(spec, vocabulary)
    _check_extension(spec, parent.spec)
    return Machine(spec, vocabulary, proved, parent)


def _check_own_rows_move(spec: MachineSpec, parent: MachineSpec) -> None:
    """Refuse a user's row that stays. It may start calls, which only shipped guards make safe."""
    for row in (row for row in spec.rows if row.place.file not in parent.files):
        if row.dest is None and (row.trigger != "call_closed" or row.after):
            raise row.place.error(
                f"{row.trigger!r} must lead out of {row.source!r}, or the run would wait there "
                "for ever. Name a state as 'dest'."
            )


def _check_extension(spec: MachineSpec, parent: MachineSpec) -> None:
    """Check what the driver relies on, beyond what holds for any machine."""
    if spec.initial != parent.initial:
        raise spec.place.error(f"a run starts in {parent.initial!r}. Remove 'initial'.")
    for state in spec.states.values():
        if state.name not in parent.states and (state.kind != "final" or state.on_enter):
            raise state.place.error(
                "nothing would move a run on from this state. States that you add must be final."
            )
    known = {(row.source, row.after) for row in parent.rows if row.dest and not row.is_sealed}
    for row in (row for row in spec.rows if row.place.file not in parent.files):
        if row.after and (row.source, row.after) not in known:
            raise row.place.error(
                f"{', '.join(row.after)} cannot follow {row.source!r}. Remove 'after'."
            )


def _runnable(source: MachineSource, guards: OwnGuards, shown: Shown | None) -> Machine:
    own = guards_by_name(guards)
    spec = (machine := load_alone(source, own, shown)).spec
    for name in spec.own_guards:
        if name not in own:
            raise spec.place.error(
                f"the guard {name!r} is declared but not given. Pass it in guards= "
                "(--guards FILE.py on the command line)."
            )
    return machine


def machine_for(
    protocol: str, sources: TaskSources | None, guards: OwnGuards, shown: Shown
) -> Machine:
    """Return, of several files, the one that extends this protocol's machine."""
    if not isinstance(sources, Iterable) or isinstance(sources, str):
        sources = [protocol if sources is None else sources]
    loaded = [_runnable(source, guards, shown) for source in sources] or [_shipped(protocol)]
    fitting = (x for x in loaded if x is _shipped(protocol) or x.spec.shipped_parent == protocol)
    spec = (machine := next(fitting, loaded[0])).spec
    if spec.is_task or (machine is not _shipped(protocol) and spec.shipped_parent != protocol):
        raise MachineError(
            f"{spec.place}: a machine for a {protocol!r} model must say 'extends: {protocol}'."
            + " This is a task machine: pass it as task=." * spec.is_task
        )
    return machine


def policy_for(sources: TaskSources, guards: OwnGuards) -> Policy:
    if not isinstance(sources, Iterable) or isinstance(sources, str):
        sources = [sources]
    own, machines = guards_by_name(guards), list[Machine]()
    for source in sources:
        spec = (machine := _runnable(source, own, None)).spec
        if not spec.is_task:
            raise spec.place.error(
                "this is no task machine. Its states list 'tools' and 'accepting'."
            )
        machines.append(machine)
    # A pattern that matched no file must not switch the rules off.
    if not machines:
        raise UsageError("task= names no file. For an agent without rules, pass None.")
    return Policy(list(dict.fromkeys(machines)))
