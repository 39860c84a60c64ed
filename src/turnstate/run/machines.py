"""Load machines with the guards and actions that runs provide."""

from functools import cache
from pathlib import Path
from typing import Literal

from turnstate.errors import MachineError, UsageError
from turnstate.machine.check import check_machine
from turnstate.machine.draw import to_dot, to_mermaid
from turnstate.machine.load import read_machine, shipped_machines
from turnstate.machine.spec import MachineSpec, Vocabulary
from turnstate.machine.step import Machine
from turnstate.run.actions import ACTIONS, CALL_ACTIONS
from turnstate.run.call_guards import CALL_GUARDS
from turnstate.run.guards import GUARDS

MachineSource = str | Path


def load_machine(source: MachineSource) -> Machine:
    """Read and check a shipped machine by name, or a file by path."""
    if isinstance(source, str) and source in shipped_machines():
        return _shipped(source)
    return _checked(read_machine(source))


@cache
def _shipped(name: str) -> Machine:
    return _checked(read_machine(name))


def _checked(spec: MachineSpec) -> Machine:
    is_call = spec.lineage[-1] == "call"
    vocabulary = Vocabulary(CALL_GUARDS, CALL_ACTIONS) if is_call else Vocabulary(GUARDS, ACTIONS)
    check_machine(spec, vocabulary)
    return Machine(spec, vocabulary)


def machine_for(protocol: str, source: MachineSource | None) -> Machine:
    machine = load_machine(protocol if source is None else source)
    spec, own = machine.spec, _shipped(protocol).spec
    if spec.lineage[-2:] != own.lineage or spec.initial != own.initial:
        raise MachineError(
            f"{spec.place}: a machine for a {protocol!r} model must say 'extends: {protocol}' "
            "and leave 'initial' alone."
        )
    stays = {(row.source, row.trigger, row.after) for row in own.rows if row.dest is None}
    for row in spec.rows:
        if row.dest is None and (row.source, row.trigger, row.after) not in stays:
            raise row.place.error(
                f"{row.trigger!r} must lead out of {row.source!r}, or the run would wait there "
                "for ever. Name a state as 'dest'."
            )
    for state in spec.states.values():
        if state.name not in own.states and state.kind != "final":
            raise state.place.error(
                f"{state.name!r} is {state.kind}, but nothing would move a run on from it. "
                "States that you add must be final."
            )
    return machine


def diagram(machine: MachineSource, format: Literal["mermaid", "dot"] = "mermaid") -> str:
    """Draw a shipped machine by name, or a file by path."""
    if format not in ("mermaid", "dot"):
        raise UsageError(f"Unknown diagram format {format!r}. Choose 'mermaid' or 'dot'.")
    return (to_mermaid if format == "mermaid" else to_dot)(load_machine(machine).spec)
