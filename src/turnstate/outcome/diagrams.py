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
    group: str | None = None,
    detail: bool = False,
    counts: StepCounts | None = None,
) -> str: ...


@overload
def diagram(
    machine: Drawable = None,
    *,
    format: Literal["png"],
    run: Outcome[Any] | None = None,
    group: str | None = None,
    detail: bool = False,
    counts: StepCounts | None = None,
) -> bytes: ...


@overload
def diagram(
    machine: Drawable,
    format: str,
    *,
    run: Outcome[Any] | None = None,
    group: str | None = None,
    detail: bool = False,
    counts: StepCounts | None = None,
) -> str | bytes: ...


def diagram(
    machine: Drawable = None,
    format: str = "mermaid",
    *,
    run: Outcome[Any] | None = None,
    group: str | None = None,
    detail: bool = False,
    counts: StepCounts | None = None,
) -> str | bytes:
    """Draw a machine: a shipped one by name, a file by path, or the one that `run` used.

    With `run`, the name `task` stands for its first task file, and `task:NAME` for any of them.

    `format` is `mermaid`, `dot`, `svg`, `png` (which gives bytes) or `json`.
    The picture is an overview, in which each group of states is one box. `group` draws one group
    in full, and `main` stands for the states in no group. With `detail`, and in JSON, nothing is
    folded into a group and every row is named with its guards.

    `counts`, from `Runs.count_steps`, shows how often each edge was taken.
    """
    if format not in FORMATS:
        raise UsageError(f"Unknown diagram format {format!r}. {suggest(format, FORMATS)}")
    detail = detail or format == "json"
    if counts is not None and run is not None:
        raise UsageError("A diagram shows one run's path or a store's counts, not both.")
    graph = graph_of(machine, run_of(run) if run is not None else None, detail=detail, group=group)
    return FORMATS[format](graph if counts is None else graph.mark_counts(counts))
