"""A run's diagrams, and the steps that light them up."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from turnstate.journal import records as r
from turnstate.journal.task_records import TaskMoved
from turnstate.machine.draw import to_svg
from turnstate.machine.drawing.labels import node_ids
from turnstate.machine.graph import Graph
from turnstate.outcome.graphs import Drawable, graph_of
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.reporting.story import Tone, tone_of


@dataclass(frozen=True)
class TimelineEntry:
    seconds: float
    number: int | None
    """As on the diagram, for a step of the run's own machine."""
    subject: str
    source: str
    trigger: str
    dest: str
    lights: list[str]
    """The ids of the elements that show where the run is after this step."""
    anchor: str | None
    """The id of its call or its attempt on the page."""
    tone: Tone


def timeline_of(outcome: Outcome[Any], graphs: dict[str, Graph]) -> Iterator[TimelineEntry]:
    ids = {name: node_ids(graph) for name, graph in graphs.items()}
    names = {call.id: call.name for call in outcome.calls}
    now = {"run": "ready"}
    pictures = {graph.name: name for name, graph in graphs.items() if name != "run"}
    for move in reversed(outcome.task_path):
        now[f"{pictures.get(move.machine)} {move.key}"] = move.source
    # A copy of a task machine that this run did not move stays where earlier runs left it.
    for name in pictures.values():
        for node in (node for node in graphs[name].states if node.is_current):
            for key in node.keys or [""]:
                now.setdefault(f"{name} {key}", node.name)
    number = attempt = 0
    for step in outcome.journal:
        if isinstance(step, TaskMoved):
            machine, copy = pictures.get(step.machine), f"{pictures.get(step.machine)} {step.key}"
            subject = f"{step.machine} {step.key}".strip()
        elif isinstance(step, r.Transition):
            machine, copy = None if step.call_id else "run", "run"
            subject = names.get(step.call_id or "", "")
        else:
            continue
        lights = [f"call-{step.call_id}"] if step.call_id else []
        if machine and step.dest:
            now[copy] = step.dest
            lights.append(f"{machine}-{ids[machine][step.source]}_{ids[machine][step.dest]}")
        if machine == "run":
            number += 1
            if step.dest == "generating":
                attempt += 1
        where = ((copy.partition(" ")[0], state) for copy, state in now.items())
        lights += [
            f"{name}-{ids[name][state]}" for name, state in where if state in ids.get(name, ())
        ]
        attempt_anchor = f"attempt-{attempt}" if attempt else None
        yield TimelineEntry(
            seconds=step.at - outcome.started_at,
            number=number if machine == "run" else None,
            subject=subject,
            source=step.source,
            trigger=step.trigger,
            dest=step.dest or "unknown",
            lights=[*lights, f"attempt-{attempt}"],
            anchor=f"call-{step.call_id}" if step.call_id else attempt_anchor,
            tone=_tone_of(step),
        )


def _tone_of(step: r.Transition | TaskMoved) -> Tone:
    if isinstance(step, TaskMoved):
        return "plain" if step.dest else "bad"
    # These states are steps on the way, but only something that went wrong leads to them.
    is_setback = step.dest in ("backing_off", "falling_back")
    return "bad" if is_setback or step.trigger == "stream_lost" else tone_of(step.dest, step.kind)


def picture_of(name: str, graph: Graph) -> str:
    """Draw a graph as SVG, with ids that begin with `name`. Graphviz has escaped the text."""
    svg = re.sub(r"<title>.*?</title>", "", to_svg(graph), flags=re.DOTALL)
    return svg.replace('<g id="', f'<g id="{name}-')


@dataclass(frozen=True)
class Replay:
    steps: list[TimelineEntry]
    pictures: list[tuple[str, str]]
    """Each with its title."""
    whole_machine: str


def replay_of(outcome: Outcome[Any], machine: Drawable = None) -> Replay:
    whole = graph_of(machine, run := run_of(outcome))
    graphs = {"run": whole.only_path()}
    for number, name in enumerate(filter(run.graph_of_task, outcome.task_names)):
        if (graph := graph_of(f"task:{name}", run)).states or graph.guarded:
            graphs[f"task{number or ''}"] = graph
    pictures = [
        ("Path" if name == "run" else f"Task: {graph.name}", picture_of(name, graph))
        for name, graph in graphs.items()
    ]
    return Replay(list(timeline_of(outcome, graphs)), pictures, picture_of("whole", whole))
