"""The graph of a machine, with the path that a run took through it."""

from turnstate.errors import UsageError
from turnstate.machine.firing import Machine
from turnstate.machine.graph import Graph
from turnstate.run.machines import MachineSource, load_machine
from turnstate.run.state import Run

Drawable = MachineSource | Machine | None


def graph_of(machine: Drawable, run: Run | None, *, detail: bool = False) -> Graph:
    """With a run, the name "task" stands for its task machine as it was then."""
    if run is None:
        if machine is None:
            raise UsageError("Name a machine to draw, or a run.")
        return Graph.of(_loaded(machine).spec, detail=detail)
    start = run.start
    spec = None if machine == "task" else _loaded(machine or start.protocol).spec
    if spec and not spec.is_task:
        if spec.lineage[-1] != "loop":
            raise UsageError(f"Run {run.id!r} took no path through {spec.name!r}.")
        steps = [(step.source, step.trigger, step.dest) for step in run.path]
        return Graph.of(spec, detail=detail).mark_path(steps, run.state)
    if start.task is None:
        raise UsageError(f"Run {run.id!r} has no task machine.")
    moves = [(step.source, step.trigger, step.dest) for step in run.task_path if step.dest]
    graph = Graph.of(spec) if spec else Graph.from_dict(start.task.graph)
    return graph.mark_path(moves, moves[-1][2] if moves else start.task.state or graph.initial)


def _loaded(machine: MachineSource | Machine) -> Machine:
    return machine if isinstance(machine, Machine) else load_machine(machine)
