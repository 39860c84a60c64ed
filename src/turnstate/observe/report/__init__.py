"""A run as one HTML page that needs no network."""

import base64
import hashlib
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files
from typing import Any, BinaryIO

import jinja2

from turnstate.journal import records as r
from turnstate.journal.rulings import TaskMoved
from turnstate.machine.draw import node_ids, to_svg
from turnstate.machine.graph import Graph
from turnstate.outcome import wording
from turnstate.outcome.graphs import Drawable, graph_of
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.support.escaping import harmless

_LONGEST_VALUE = 20_000
_OWNER_ONLY = 0o600


@dataclass(frozen=True)
class Step:
    seconds: float
    number: int | None
    """As on the diagram, for a step of the run's own machine."""
    subject: str
    source: str
    trigger: str
    dest: str
    lights: list[str]
    """The ids of the elements that show where the run is after this step."""


def _timeline(outcome: Outcome[Any], graphs: dict[str, Graph]) -> Iterator[Step]:
    ids = {name: node_ids(graph) for name, graph in graphs.items()}
    names = {call.id: call.name for call in outcome.calls}
    now = {"run": "ready"}
    pictures = {graph.name: name for name, graph in graphs.items() if name != "run"}
    for move in reversed(outcome.task_path):
        now[f"{pictures.get(move.machine)} {move.key}"] = move.source
    for name, graph in graphs.items():
        if name != "run" and not (graph.per or f"{name} " in now):
            now |= {f"{name} ": node.name for node in graph.states if node.is_current}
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
        number += machine == "run"
        attempt += machine == "run" and step.dest == "generating"
        where = ((copy.partition(" ")[0], state) for copy, state in now.items())
        lights += [
            f"{name}-{ids[name][state]}" for name, state in where if state in ids.get(name, ())
        ]
        yield Step(
            step.at - outcome.started_at,
            number if machine == "run" else None,
            subject,
            step.source,
            step.trigger,
            step.dest or "unknown",
            [*lights, f"attempt-{attempt}"],
        )


def _picture(name: str, graph: Graph) -> str:
    """Graphviz has escaped the text. Two pictures on one page need ids of their own."""
    svg = re.sub(r"<title>.*?</title>", "", to_svg(graph), flags=re.DOTALL)
    return svg.replace('<g id="', f'<g id="{name}-')


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[:_LONGEST_VALUE]}\n[Cut at {_LONGEST_VALUE:,} of {len(text):,} characters.]"


def write_report(
    outcome: Outcome[Any], path: str | os.PathLike[str], machine: Drawable = None
) -> None:
    """Write the page for a run to a file that only its owner can read, even if it was there."""
    page = report(outcome, machine).encode()
    with open(path, "wb", opener=partial(os.open, mode=_OWNER_ONLY)) as file:
        write_privately(file, page)


def write_privately(file: BinaryIO, page: bytes) -> None:
    with suppress(io.UnsupportedOperation):  # It is no file of the system's.
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and hasattr(os, "fchmod"):
            os.fchmod(file.fileno(), _OWNER_ONLY)
    file.write(page)
    file.flush()


def report(outcome: Outcome[Any], machine: Drawable = None) -> str:
    """The page for a run. It holds the conversation, so save it with `write_report`."""
    whole = graph_of(machine, run := run_of(outcome))
    graphs = {"run": whole.only_path()}
    for number, name in enumerate(filter(run.graph_of_task, outcome.task_names)):
        if (graph := graph_of(f"task:{name}", run)).states or graph.guarded:
            graphs[f"task{number or ''}"] = graph
    page, style, script = (
        files(__name__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "style.css", "script.js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["text"] = lambda value: harmless(_shortened(str(value)))
    return environment.from_string(page).render(
        run=outcome,
        output=outcome.to_dict()["output"],
        started=f"{datetime.fromtimestamp(outcome.started_at, UTC):%Y-%m-%d %H:%M:%S} UTC",
        wording=wording,
        timeline=list(_timeline(outcome, graphs)),
        pictures={name: _picture(name, graph) for name, graph in graphs.items()},
        titles={name: f"Task: {graph.name}" for name, graph in graphs.items()} | {"run": "Path"},
        whole_machine=_picture("whole", whole),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
