"""The graph of a machine, with the path that a run took through it."""

from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.machine.firing import Machine
from turnstate.machine.graph import Graph
from turnstate.run.machines import MachineSource, load_alone
from turnstate.run.state import Run

Drawable = MachineSource | Machine | None


def graph_of(
    machine: Drawable, run: Run | None, *, detail: bool = False, group: str | None = None
) -> Graph:
    """Return a machine's graph, with the run's path if there is a run.

    With a run, "task" stands for its first task file as it was then, and "task:NAME" for any.
    """
    if run is None:
        if machine is None:
            raise UsageError("Name a machine to draw, or a run.")
        return Graph.of(_loaded(machine).spec, detail=detail, group=group)
    if isinstance(machine, str) and machine.partition(":")[0] == "task":
        graph = replace(_as_it_was(run, machine.partition(":")[2]), is_detailed=detail)
        return _with_task_path(graph.focus_on(group), run)
    if (spec := _loaded(machine or run.origin.protocol).spec).is_task:
        if not run.task.files:
            raise UsageError(f"Run {run.id!r} has no task machine.")
        return _with_task_path(Graph.of(spec, detail=detail, group=group), run)
    if spec.lineage[-1] != "loop":
        raise UsageError(f"Run {run.id!r} took no path through {spec.name!r}.")
    steps = [(step.source, step.trigger, step.dest) for step in run.path]
    return Graph.of(spec, detail=detail, group=group).mark_path(steps, run.state)


def _as_it_was(run: Run, name: str) -> Graph:
    if not (names := [task.name for task in run.task.files]):
        raise UsageError(f"Run {run.id!r} has no task machine.")
    if name and name not in names:
        raise UsageError(f"Run {run.id!r} has no task file {name!r}. {suggest(name, names)}")
    if (graph := run.graph_of_task(name or names[0])) is None:
        raise UsageError(f"Run {run.id!r} never began. Name the task's file to draw that.")
    return Graph.from_dict(graph)


def _with_task_path(graph: Graph, run: Run) -> Graph:
    for key, state in sorted(run.task.states.get(graph.name, {}).items()):
        own = (x for x in run.task.path if (x.machine, x.key) == (graph.name, key) and not x.why)
        graph.mark_path([(x.source, x.trigger, x.dest) for x in own if x.dest], state, key)
    for guarded in graph.guarded:
        calls = (x for x in run.calls.values() if (x.name, x.state) == (guarded.tool, "forbidden"))
        broken = (x for call in calls for x in call.broken_rules if not x.asks_approval)
        guarded.broken = [x.rule for x in broken if x.rule and x.task == graph.name]
    return graph


def _loaded(machine: MachineSource | Machine) -> Machine:
    return machine if isinstance(machine, Machine) else load_alone(machine)
