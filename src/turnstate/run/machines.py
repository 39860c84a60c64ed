"""Load machines with the guards and actions that runs provide."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from turnstate.errors import USER_FAILURES, MachineError, UsageError
from turnstate.machine.check import check_machine
from turnstate.machine.load import read_machine, shipped_machines
from turnstate.machine.spec import Guard, MachineSpec, Vocabulary
from turnstate.machine.step import GuardFailure, Machine
from turnstate.protocols.base import from_path
from turnstate.run import actions, call_actions
from turnstate.run.acceptance import plain_truth
from turnstate.run.call_guards import CALL_GUARDS
from turnstate.run.guards import GUARDS
from turnstate.run.outcome import Outcome
from turnstate.run.records import Receipt
from turnstate.run.task import Task

MachineSource = str | Path
OwnGuard = Callable[[Any], object]
OwnGuards = Iterable[OwnGuard] | Mapping[str, OwnGuard]

_RUN = Vocabulary(GUARDS, actions.ACTIONS, actions.DRAWS_ON, actions.REFILLS)
_CALL = Vocabulary(CALL_GUARDS, call_actions.CALL_ACTIONS, call_actions.CALL_DRAWS_ON)
_RESULT_FIELD = re.compile(r"result(\.[^.]+)*")


def load_machine(source: MachineSource, guards: OwnGuards = ()) -> Machine:
    """Read and check a shipped machine by name, or a file by path. No guard is called."""
    if isinstance(source, str) and source in shipped_machines():
        return _shipped(source)
    if not isinstance(source, str | Path):
        raise UsageError("A machine is named by the path of its YAML file.")
    return _checked(read_machine(source), guards_by_name(guards))


@cache
def _shipped(name: str) -> Machine:
    return _checked(read_machine(name), {})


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


def _ask(name: str, guard: OwnGuard | None, is_task: bool, facts: Any) -> bool:
    assert guard, "a machine whose guards are missing is only drawn or checked"
    try:
        return plain_truth(guard(facts if is_task else Outcome(facts.run)))
    except USER_FAILURES as error:
        raise GuardFailure(f"The guard {name} raised {type(error).__name__}.") from error


def _result_is_true(field: str, receipt: Receipt) -> bool:
    return from_path({"result": receipt.result}, field) is True


def _checked(spec: MachineSpec, own: Mapping[str, OwnGuard]) -> Machine:
    base = Vocabulary({}, ()) if spec.is_task else _CALL if spec.lineage[-1] == "call" else _RUN
    guards = dict(base.guards)
    for name in {*spec.own_guards, *own}:
        if name in guards:
            raise spec.place.error(f"{name!r} is a guard of turnstate's. Give yours another name.")
        guards[name] = Guard(partial(_ask, name, own.get(name), spec.is_task))
    if spec.is_task:
        for name in filter(_RESULT_FIELD.fullmatch, spec.guard_names - guards.keys()):
            guards[name] = Guard(partial(_result_is_true, name))
    vocabulary = replace(base, guards=guards)
    if spec.is_task or spec.shipped_parent in (None, "loop", "call"):
        return Machine(spec, vocabulary, check_machine(spec, vocabulary))
    parent = _shipped(str(spec.shipped_parent))
    _check_own_rows_move(spec, parent.spec)
    proved = check_machine(spec, vocabulary)
    _check_extension(spec, parent.spec)
    return Machine(spec, vocabulary, proved, parent)


def _check_own_rows_move(spec: MachineSpec, parent: MachineSpec) -> None:
    """A row that stays may start calls, which only the shipped rows' own guards make safe."""
    for row in (row for row in spec.rows if row.place.file not in parent.files):
        if row.dest is None and (row.trigger != "call_closed" or row.after):
            raise row.place.error(
                f"{row.trigger!r} must lead out of {row.source!r}, or the run would wait there "
                "for ever. Name a state as 'dest'."
            )


def _check_extension(spec: MachineSpec, parent: MachineSpec) -> None:
    """What the driver relies on, beyond what holds for any machine."""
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


def _runnable(source: MachineSource, guards: OwnGuards) -> Machine:
    own = guards_by_name(guards)
    spec = (machine := load_machine(source, own)).spec
    for name in spec.own_guards:
        if name not in own:
            raise spec.place.error(
                f"the guard {name!r} is declared but not given. Pass it in guards= "
                "(--guards FILE.py on the command line)."
            )
    return machine


def machine_for(protocol: str, source: MachineSource | None, guards: OwnGuards = ()) -> Machine:
    spec = (machine := _runnable(protocol if source is None else source, guards)).spec
    if spec.is_task or (machine is not _shipped(protocol) and spec.shipped_parent != protocol):
        raise MachineError(
            f"{spec.place}: a machine for a {protocol!r} model must say 'extends: {protocol}'."
            + " This is a task machine: pass it as task=." * spec.is_task
        )
    return machine


def task_for(source: MachineSource, guards: OwnGuards) -> Task:
    spec = (machine := _runnable(source, guards)).spec
    if not spec.is_task:
        raise spec.place.error("this is no task machine. Its states list 'tools' and 'accepting'.")
    return Task(machine)
