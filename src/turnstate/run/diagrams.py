"""Diagrams of machines, and of the paths that runs took through them."""

from typing import Any, Literal, overload

from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.machine.draw import FORMATS
from turnstate.machine.graph import Graph
from turnstate.machine.step import Machine
from turnstate.run.machines import MachineSource, load_machine
from turnstate.run.outcome import Outcome
from turnstate.run.records import Started

Drawable = MachineSource | Machine | None


@overload
def diagram(
    machine: Drawable = None,
    format: Literal["mermaid", "dot", "svg", "json"] = "mermaid",
    *,
    run: Outcome[Any] | None = None,
) -> str: ...


@overload
def diagram(
    machine: Drawable = None, *, format: Literal["png"], run: Outcome[Any] | None = None
) -> bytes: ...


@overload
def diagram(machine: Drawable, format: str, *, run: Outcome[Any] | None = None) -> str | bytes: ...


def diagram(
    machine: Drawable = None, format: str = "mermaid", *, run: Outcome[Any] | None = None
) -> str | bytes:
    """Draw a machine: a shipped one by name, a file by path, or the one that `run` used."""
    if format not in FORMATS:
        raise UsageError(f"Unknown diagram format {format!r}. {suggest(format, FORMATS)}")
    return FORMATS[format](graph_of(machine, run))


def graph_of(machine: Drawable, run: Outcome[Any] | None) -> Graph:
    """With a run, the name "task" stands for its task machine as it was then."""
    if run is None:
        if machine is None:
            raise UsageError("Name a machine to draw, or a run.")
        return Graph.of(_loaded(machine).spec)
    start = run.journal[0]
    assert isinstance(start, Started)
    spec = None if machine == "task" else _loaded(machine or start.protocol).spec
    if spec and not spec.is_task:
        if spec.lineage[-1] != "loop":
            raise UsageError(f"Run {run.run_id!r} took no path through {spec.name!r}.")
        steps = [(step.source, step.trigger, step.dest) for step in run.path]
        return Graph.of(spec).mark_path(steps, run.state.value)
    if start.task is None:
        raise UsageError(f"Run {run.run_id!r} has no task machine.")
    moves = [(step.source, step.trigger, step.dest) for step in run.task_path if step.dest]
    graph = Graph.of(spec) if spec else Graph.from_dict(start.task.graph)
    return graph.mark_path(moves, moves[-1][2] if moves else start.task.state or graph.initial)


def _loaded(machine: MachineSource | Machine) -> Machine:
    return machine if isinstance(machine, Machine) else load_machine(machine)
