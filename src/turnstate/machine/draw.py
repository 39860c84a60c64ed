"""Diagrams of a machine, drawn from the rows that run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from turnstate.machine.spec import ANY_WIRE_WORD, MachineSpec, Row

_COLOURS = {
    "working": ("#dbeafe", "#1d4ed8"),
    "waiting": ("#fef3c7", "#b45309"),
    "final": ("#e5e7eb", "#374151"),
}
_LINES_PER_EDGE = 3
_ANY_STATE = "any state that takes it"


@dataclass(frozen=True)
class _Edge:
    source: str | None  # None stands for every state that has the trigger
    dest: str
    lines: list[str]


def _label(row: Row) -> str:
    trigger = ANY_WIRE_WORD if row.is_veto else row.trigger
    return f"{trigger} [{row.guard_label}]" if row.is_guarded else trigger


def _edges(machine: MachineSpec) -> Iterator[_Edge]:
    merged: dict[tuple[str | None, str], dict[str, None]] = {}
    # A provider's own words say most, so they lead a label that has to be shortened.
    for row in sorted(machine.rows, key=lambda row: (row.is_veto, row.is_guarded)):
        if row.dest:
            source = None if row.trigger in machine.shared_triggers else row.source
            merged.setdefault((source, row.dest), {})[_label(row)] = None
    order = {name: number for number, name in enumerate([*machine.states, None])}
    for source, dest in sorted(merged, key=lambda pair: (order[pair[0]], order[pair[1]])):
        lines = list(merged[source, dest])
        if len(lines) > _LINES_PER_EDGE:
            shown = _LINES_PER_EDGE - 1
            lines = [*lines[:shown], f"and {len(lines) - shown} more"]
        yield _Edge(source, dest, lines)


def _node_ids(machine: MachineSpec) -> dict[str | None, str]:
    # A state's name is the user's text, so it appears in labels only.
    return {name: f"s{number}" for number, name in enumerate([*machine.states, None])}


def _mermaid_text(*lines: str) -> str:
    escaped = (re.sub(r"[^\w .*-]", lambda found: f"#{ord(found[0])};", line) for line in lines)
    return '"' + "<br/>".join(escaped) + '"'


def to_mermaid(machine: MachineSpec) -> str:
    ids, edges = _node_ids(machine), list(_edges(machine))
    lines = ["flowchart LR", f"  start(( )) --> {ids[machine.initial]}"]
    for name, state in machine.states.items():
        lines.append(f"  {ids[name]}({_mermaid_text(name)}):::{state.kind}")
    if any(edge.source is None for edge in edges):
        lines.append(f"  {ids[None]}[{_mermaid_text(_ANY_STATE)}]:::shared")
    for edge in edges:
        arrow = "-->" if edge.source else "-.->"
        lines.append(f"  {ids[edge.source]} {arrow}|{_mermaid_text(*edge.lines)}| {ids[edge.dest]}")
    for kind, (fill, stroke) in _COLOURS.items():
        lines.append(f"  classDef {kind} fill:{fill},stroke:{stroke},color:#111827")
    lines.append("  classDef shared fill:none,stroke:#9ca3af,stroke-dasharray:4")
    return "\n".join(lines) + "\n"


def _dot_text(*lines: str) -> str:
    special = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
    escaped = (
        "".join(special.get(letter, letter if letter.isprintable() else " ") for letter in line)
        for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def to_dot(machine: MachineSpec) -> str:
    ids, edges = _node_ids(machine), list(_edges(machine))
    lines = [
        f"digraph {_dot_text(machine.name)} {{",
        "  rankdir=LR",
        '  node [shape=box, style="rounded,filled", fontname=Helvetica]',
        '  edge [fontname=Helvetica, fontsize=10, color="#6b7280"]',
        "  start [shape=point, width=0.15]",
        f"  start -> {ids[machine.initial]}",
    ]
    for name, state in machine.states.items():
        fill, stroke = _COLOURS[state.kind]
        lines.append(
            f'  {ids[name]} [label={_dot_text(name)}, fillcolor="{fill}", color="{stroke}"]'
        )
    if any(edge.source is None for edge in edges):
        lines.append(f"  {ids[None]} [label={_dot_text(_ANY_STATE)}, style=dashed]")
    for edge in edges:
        style = "" if edge.source else ", style=dashed"
        label = _dot_text(*edge.lines)
        lines.append(f"  {ids[edge.source]} -> {ids[edge.dest]} [label={label}{style}]")
    return "\n".join([*lines, "}"]) + "\n"
