"""Diagrams of machines, and of the paths that runs took through them."""

from typing import Any, Literal, overload

from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.machine.draw import FORMATS
from turnstate.machine.graph import StepCounts
from turnstate.outcome.graphs import Drawable, graph_of
from turnstate.outcome.outcome import Outcome, run_of


@overload
def diagram(
    machine: Drawable = None,
    format: Literal["mermaid", "dot", "svg", "json"] = "mermaid",
    *,
    run: Outcome[Any] | None = None,
    detail: bool = False,
    counts: StepCounts | None = None,
) -> str: ...


@overload
def diagram(
    machine: Drawable = None,
    *,
    format: Literal["png"],
    run: Outcome[Any] | None = None,
    detail: bool = False,
    counts: StepCounts | None = None,
) -> bytes: ...


@overload
def diagram(
    machine: Drawable,
    format: str,
    *,
    run: Outcome[Any] | None = None,
    detail: bool = False,
    counts: StepCounts | None = None,
) -> str | bytes: ...


def diagram(
    machine: Drawable = None,
    format: str = "mermaid",
    *,
    run: Outcome[Any] | None = None,
    detail: bool = False,
    counts: StepCounts | None = None,
) -> str | bytes:
    """Draw a machine: a shipped one by name, a file by path, or the one that `run` used.

    With `run`, the name `task` stands for its first task file, and `task:NAME` for any of them.

    `format` is `mermaid`, `dot`, `svg`, `png` (which gives bytes) or `json`.
    Edges are labelled with their triggers. With `detail`, and in JSON, all their rows are named
    with their guards. `counts`, from `Runs.count_steps`, shows how often each edge was taken.
    """
    if format not in FORMATS:
        raise UsageError(f"Unknown diagram format {format!r}. {suggest(format, FORMATS)}")
    detail = detail or format == "json"
    if counts is not None and run is not None:
        raise UsageError("A diagram shows one run's path or a store's counts, not both.")
    graph = graph_of(machine, run_of(run) if run is not None else None, detail=detail)
    return FORMATS[format](graph if counts is None else graph.mark_counts(counts))
