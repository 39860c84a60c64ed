"""A graph as Mermaid, DOT, JSON or a picture. Names are users' text, and stay in labels."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.util import find_spec

from turnstate.errors import needs_extra
from turnstate.machine.graph import Edge, Graph, Guarded, Node

_COLOURS = {
    "working": ("#dbeafe", "#1d4ed8"),
    "waiting": ("#fef3c7", "#b45309"),
    "final": ("#e5e7eb", "#374151"),
    "success": ("#dcfce7", "#15803d"),
}
_NORMAL, _TAKEN, _OTHER = "#15803d", "#c026d3", "#9ca3af"
_LABELS_PER_EDGE = 2
_NUMBERS_PER_EDGE = 6
_LABEL_WIDTH = 36
_WIDEST_FAN = 8
_KEYS_SHOWN = 8
_RULES, _BROKEN = ("#fff7ed", "#c2410c"), ("#fee2e2", "#b91c1c")
_ANY_STATE = "from many states"


def node_ids(graph: Graph) -> dict[str | None, str]:
    names = [*(node.name for node in graph.states), None]
    return {name: f"s{number}" for number, name in enumerate(names)}


def _edge_lines(graph: Graph, edge: Edge) -> list[str]:
    labels = edge.taken_by or edge.labels
    # "and 1 more" would take as much room as the label itself.
    fits = (
        graph.is_detailed
        or bool(graph.per and len(labels) <= _KEYS_SHOWN)
        or len(labels) <= _LABELS_PER_EDGE + 1
    )
    shown = labels if fits else labels[:_LABELS_PER_EDGE]
    lines = [
        line
        for label in shown
        for line in textwrap.wrap(label, _LABEL_WIDTH, break_long_words=False, max_lines=4)
    ]
    if more := len(labels) - len(shown):
        lines.append(f"and {more} more")
    if edge.count:
        times = f"{edge.count:,} times" if edge.count > 1 else "1 time"
        return [f"{times}, by any of:" if len(labels) > 1 else times, *lines]
    if graph.per or not edge.steps:
        return lines
    numbers = ", ".join(map(str, edge.steps[:_NUMBERS_PER_EDGE]))
    if len(edge.steps) > _NUMBERS_PER_EDGE:
        numbers += ", …"
    return [f"#{numbers}", *lines]


def _node_lines(node: Node) -> list[str]:
    tools = textwrap.wrap(f"tools: {', '.join(node.tools)}", _LABEL_WIDTH, break_long_words=False)
    like = [f"(ends like {node.ends_like})"] if node.ends_like else []
    more = len(node.keys) - _KEYS_SHOWN
    keys = ", ".join(node.keys[:_KEYS_SHOWN])
    if more > 0:
        keys += f" and {more} more"
    here = textwrap.wrap(f"now here: {keys}", _LABEL_WIDTH, max_lines=4) if keys else []
    return [node.name, *like, *(tools if node.tools else []), *here]


def _rule_lines(guarded: Guarded) -> list[str]:
    lines = [f"{guarded.tool} must pass"]
    for rule in guarded.rules:
        line = f"✗ {rule}" if rule in guarded.broken else f"• {rule}"
        lines.append(f"{line}, or be approved" if rule in guarded.approvals else line)
    return lines


def _states_with(graph: Graph, guarded: Guarded) -> list[Node]:
    """Return the states where the tool is legal, or none if it is legal everywhere."""
    found = [node for node in graph.states if guarded.tool in node.tools]
    return found if len(found) < len(graph.states) else []


def _direction(graph: Graph) -> str:
    """Choose the layout. Many edges out of one state take less room stacked than side by side."""
    fan = max(Counter(edge.source for edge in graph.edges).values(), default=0)
    return "LR" if fan > _WIDEST_FAN else "TB"


def _stroke(graph: Graph, edge: Edge) -> tuple[str, int]:
    if edge.steps:
        return _TAKEN, 3
    if edge.count is not None:
        return (_TAKEN, 1 + len(str(edge.count))) if edge.count else (_OTHER, 1)
    return (_NORMAL, 3) if edge.is_normal and not graph.has_path else (_OTHER, 1)


def _mermaid_text(*lines: str) -> str:
    def entity(found: re.Match[str]) -> str:
        return f"#{ord(found[0])};" if found[0].isprintable() else " "

    # Underscores at a word's edge would read as Markdown.
    unsafe = r"[^\w .,-]|\b_|_\b"
    return '"' + ("<br/>".join(re.sub(unsafe, entity, line) for line in lines) or " ") + '"'


def to_mermaid(graph: Graph) -> str:
    ids = node_ids(graph)
    lines = [f"flowchart {_direction(graph)}"]
    if graph.states:
        each = f"|{_mermaid_text(f'for each {graph.per}')}|" if graph.per else ""
        lines.append(f"  start(( )) -->{each} {ids[graph.initial]}")
    for node in graph.states:
        lines.append(f"  {ids[node.name]}({_mermaid_text(*_node_lines(node))}):::{node.kind}")
    if any(edge.source is None for edge in graph.edges):
        lines.append(f"  {ids[None]}[{_mermaid_text(_ANY_STATE)}]:::shared")
    strokes: dict[tuple[str, int], list[str]] = {}
    for number, edge in enumerate(graph.edges, 1):
        arrow, label = "-->" if edge.source else "-.->", _mermaid_text(*_edge_lines(graph, edge))
        lines.append(f"  {ids[edge.source]} {arrow}|{label}| {ids[edge.dest]}")
        strokes.setdefault(_stroke(graph, edge), []).append(str(number))
    for number, guarded in enumerate(graph.guarded):
        fill, stroke = _BROKEN if guarded.broken else _RULES
        lines.append(f"  r{number}[{_mermaid_text(*_rule_lines(guarded))}]")
        lines.append(f"  style r{number} fill:{fill},stroke:{stroke},color:#111827")
        lines += (f"  {ids[node.name]} -.- r{number}" for node in _states_with(graph, guarded))
    for (colour, width), numbers in strokes.items():
        lines.append(f"  linkStyle {','.join(numbers)} stroke:{colour},stroke-width:{width}px")
    for kind, (fill, stroke) in _COLOURS.items():
        lines.append(f"  classDef {kind} fill:{fill},stroke:{stroke},color:#111827")
    lines.append(f"  classDef shared fill:none,stroke:{_OTHER},stroke-dasharray:4")
    for node in graph.states:
        if node.is_current:
            lines.append(f"  style {ids[node.name]} stroke:{_TAKEN},stroke-width:4px")
    return "\n".join(lines) + "\n"


def _dot_text(*lines: str, end: str = "\\n") -> str:
    special = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
    escaped = (
        "".join(special.get(x, x if x.isprintable() else " ") for x in line[:200]) for line in lines
    )
    return '"' + end.join(escaped) + '"'


def _dot_node(graph: Graph, node: Node, node_id: str) -> str:
    fill, stroke = _COLOURS[node.kind]
    is_faint = graph.has_path and not node.is_visited
    classes = f"{node.kind} faint" if is_faint else node.kind
    return (
        f'  {node_id} [id={node_id}, class="{classes}", '
        f'label={_dot_text(*_node_lines(node))}, fillcolor="{"white" if is_faint else fill}", '
        f'color="{_TAKEN if node.is_current else stroke}", penwidth={3 if node.is_current else 1}]'
    )


def _dot_edge(graph: Graph, edge: Edge, ids: dict[str | None, str]) -> str:
    (colour, width), source, dest = _stroke(graph, edge), ids[edge.source], ids[edge.dest]
    is_bold = width > 1
    fields = [
        f"id={source}_{dest}",
        f"label={_dot_text(*(f' {line} ' for line in _edge_lines(graph, edge)))}",
        f'color="{colour}"',
        *([f'fontcolor="{colour}"', f"penwidth={width}", "class=bold"] if is_bold else []),
        *(["weight=20"] if edge.is_normal else []),
        *([] if edge.source else ["style=dashed"]),
    ]
    return f"  {source} -> {dest} [{', '.join(fields)}]"


def _dot_start(graph: Graph, ids: dict[str | None, str]) -> Iterator[str]:
    if graph.states:
        each = f", label={_dot_text(f' for each {graph.per}')}" if graph.per else ""
        yield "  start [shape=point, width=0.12]"
        yield f'  start -> {ids[graph.initial]} [color="{_OTHER}", weight=20{each}]'


def _dot_rules(graph: Graph, ids: dict[str | None, str]) -> Iterator[str]:
    loose = []
    for number, guarded in enumerate(graph.guarded):
        fill, stroke = _BROKEN if guarded.broken else _RULES
        label = _dot_text(*_rule_lines(guarded), "", end="\\l")
        yield (
            f'  r{number} [id=r{number}, class="rules", shape=note, style=filled, fontsize=11, '
            f'label={label}, fillcolor="{fill}", color="{stroke}"]'
        )
        states = [ids[node.name] for node in _states_with(graph, guarded)]
        yield from (
            f'  {x} -> r{number} [style=dotted, dir=none, color="{stroke}"]' for x in states
        )
        yield from (f"  {{rank=same; {x}; r{number}}}" for x in states if len(states) == 1)
        if not states:
            loose.append(number)
    # In rows of three, and not in one wide line.
    yield from (f"  r{a} -> r{b} [style=invis]" for a, b in zip(loose, loose[3:], strict=False))


def to_dot(graph: Graph) -> str:
    ids = node_ids(graph)
    lines = [
        "digraph machine {",
        f"  graph [rankdir={_direction(graph)}, nodesep=0.25, ranksep=0.35, pad=0.15]",
        '  node [shape=box, style="rounded,filled", fontname=Helvetica, margin="0.16,0.08"]',
        '  edge [fontname=Helvetica, fontsize=10, fontcolor="#4b5563", arrowsize=0.7]',
        *_dot_start(graph, ids),
        *(_dot_node(graph, node, ids[node.name]) for node in graph.states),
    ]
    if any(edge.source is None for edge in graph.edges):
        lines.append(f'  {ids[None]} [label="{_ANY_STATE}", style=dashed, color="{_OTHER}"]')
    # Graphviz orders a rank by its edges, so this keeps the normal path's states together.
    edges = sorted(graph.edges, key=lambda edge: not edge.is_normal)
    lines += (_dot_edge(graph, edge, ids) for edge in edges)
    return "\n".join([*lines, *_dot_rules(graph, ids), "}"]) + "\n"


def to_json(graph: Graph) -> str:
    return json.dumps(graph.to_dict(), indent=1) + "\n"


@lru_cache(maxsize=64)
def _picture(dot: str, format: str) -> bytes:
    with needs_extra("pygraphviz", "A picture"):
        import pygraphviz
    picture: bytes = pygraphviz.AGraph(string=dot).draw(format=format, prog="dot")
    return picture


def to_svg(graph: Graph) -> str:
    svg = _picture(to_dot(graph), "svg").decode()
    return svg[svg.index("<svg") :]


def to_png(graph: Graph) -> bytes:
    return _picture(to_dot(graph), "png")


FORMATS: dict[str, Callable[[Graph], str | bytes]] = {
    "mermaid": to_mermaid,
    "dot": to_dot,
    "svg": to_svg,
    "png": to_png,
    "json": to_json,
}


def for_notebook(graph: Graph) -> dict[str, str]:
    """Return a picture if Graphviz is there, or else Mermaid, which JupyterLab draws itself."""
    picture = {"image/svg+xml": to_svg(graph)} if find_spec("pygraphviz") else {}
    return picture or {"text/vnd.mermaid": to_mermaid(graph)}
