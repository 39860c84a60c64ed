"""A picture in Graphviz's language. Users' text stays inside labels."""

import html
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from turnstate.machine.drawing.picture import (
    BROKEN,
    FILLS_AND_BORDERS,
    HEADING,
    INK,
    QUIET,
    RULED,
    STROKES,
    Arrow,
    Box,
    Picture,
    Table,
    wrapped,
)

# These two are equally wide, so a picture that was laid out with one also fits in the other.
_FAMILY = "DejaVu Sans,Verdana,sans-serif"
# That is 13 pixels. Graphviz measures text at a whole number of them, and a browser does not.
_FONT = f'fontname="{_FAMILY}", fontsize=9.75'
_LONGEST_LINE, _NOTE_WIDTH = 200, 66
_SWATCH = 'fixedsize="true" width="11" height="11"'
_LEFT = '<br align="left"/>'


def as_dot(picture: Picture) -> str:
    spacing = "nodesep=0.1, ranksep=0.55" if picture.is_sideways else "nodesep=0.18, ranksep=0.36"
    lines = [
        f"graph [rankdir={'LR' if picture.is_sideways else 'TB'}, {spacing}, pad=0.1, {_FONT}]",
        f'node [shape=box, style="rounded,filled", margin="0.11,0.06", height=0.3, {_FONT}]',
        f"edge [arrowsize=0.7, {_FONT}]",
        *_legend(picture),
    ]
    if picture.start:
        lines.append(f'start [shape=point, width=0.12, color="{QUIET}", group=spine]')
    boxes = picture.boxes
    if picture.panels:
        boxes = boxes[::-1]  # Sideways, Graphviz stacks from the bottom up.
        # Curves in a tall fan would cross each other.
        lines += ["graph [splines=line]", "node [width=2.55]", "edge [tailport=e, headport=w]"]
    lines += (_box(box, is_on_spine=box.id in picture.spine) for box in boxes)
    straight = {*pairwise(["start", *picture.spine])}
    arrows = [picture.start, *picture.arrows] if picture.start else picture.arrows
    lines += (_arrow(x, is_straight=(x.source, x.dest) in straight) for x in arrows)
    if picture.keeps_order:
        lines += _orderings(picture)
    if picture.bottom and picture.spine:
        lines.append(f"{{rank=same; {'; '.join([picture.spine[-1], *picture.bottom])}}}")
    lines += _panels(picture)
    lines += _tables(picture)
    return "digraph machine {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _text(line: str) -> str:
    printable = "".join(x if x.isprintable() else " " for x in line[:_LONGEST_LINE])
    # Graphviz refuses an element with no text, and reads \N as the node's name.
    return html.escape(printable, quote=False).replace("\\", "\\\\").replace("]", "&#93;") or " "


def _lines(lines: Iterable[str], colour: str, end: str = "<br/>") -> str:
    text = "".join(_text(line) + end for line in lines)
    return f'<font color="{colour}">{text}</font>' if text else ""


def _bold(text: str, points: int | None = None, colour: str = INK) -> str:
    size = f' point-size="{points}"' if points else ""
    return f'<font color="{colour}"{size}><b>{_text(text)}</b></font>'


def _stack(cells: Iterable[str], padding: int = 1) -> str:
    rows = "".join(f"<tr><td>{cell}</td></tr>" for cell in cells if cell)
    return f'<table border="0" cellspacing="0" cellpadding="{padding}">{rows}</table>'


def _box(box: Box, *, is_on_spine: bool) -> str:
    if box.kind == "note":
        label = _lines([box.title, *box.lines], QUIET)
        return f'{box.id} [id={box.id}, shape=plaintext, style="", label=<{label}>]'
    fill, border = FILLS_AND_BORDERS[box.kind]
    title = [_bold(line, None if box.is_faint else 11) for line in box.title.split("\n")]
    fields = [
        f"id={box.id}",
        f'class="{box.kind}{" group" if box.members else ""}"',
        f"label=<{_stack([*title, _lines(box.lines, QUIET), _lines(box.members, INK)])}>",
        f'fillcolor="{"white" if box.is_faint else fill}"',
        f'color="{STROKES["taken"] if box.is_current else border}"',
    ]
    if box.is_current:
        fields.append("penwidth=3")
    if box.members:
        fields.append('peripheries=2, margin="0.13,0.08"')
    if is_on_spine:
        fields.append("group=spine")
    return f"{box.id} [{', '.join(fields)}]"


def _arrow(arrow: Arrow, *, is_straight: bool) -> str:
    colour, is_bold = STROKES[arrow.style], arrow.style in ("normal", "taken")
    fields = [f"id={arrow.source}_{arrow.dest}", f'color="{colour}"']
    if arrow.lines:
        padded = (f"  {line}  " for line in arrow.lines)
        fields.append(f"label=<{_lines(padded, colour if is_bold else QUIET, _LEFT)}>")
    if is_bold:
        fields.append(f"penwidth={3 if arrow.style == 'normal' else 2}")
    if is_straight:
        fields.append("weight=100")
    if arrow.style == "shared":
        fields.append("style=dashed")
    if arrow.is_upward:
        fields.append("dir=back")
    return f"{' -> '.join(arrow.ends_from_above)} [{', '.join(fields)}]"


def _orderings(picture: Picture) -> Iterator[str]:
    """Keep the arrows in order along the spine. Graphviz can do so on one side of a box only."""
    ends = [arrow.ends_from_above for arrow in picture.arrows]
    below, above = Counter(top for top, _ in ends), Counter(bottom for _, bottom in ends)
    for box in picture.spine:
        yield f"{box} [ordering={'in' if above[box] > below[box] else 'out'}]"


def _panels(picture: Picture) -> Iterator[str]:
    for number, panel in enumerate(picture.panels):
        frame = f'label="", style=rounded, color="{RULED}", margin=7'
        yield f"subgraph cluster{number} {{graph [id=p{number}, {frame}]; {'; '.join(panel)}}}"


def _tables(picture: Picture) -> Iterator[str]:
    if not picture.tables:
        return
    rows = "\n    ".join(row for table in picture.tables for row in _rows(table))
    frame = f'border="0" cellborder="1" cellspacing="0" cellpadding="5" color="{RULED}"'
    yield f'rules [id=rules, shape=plain, style="", label=<<table {frame}>{rows}</table>>]'
    if picture.boxes:
        yield "{rank=sink; rules}"
        yield f"{picture.boxes[-1].id} -> rules [style=invis]"


def _rows(table: Table) -> Iterator[str]:
    title = _bold(table.title, 11)
    yield f'<tr><td colspan="2" align="left" bgcolor="{HEADING}">{title}</td></tr>'
    for entry in table.entries:
        cell = f'<td align="left" bgcolor="{BROKEN}">' if entry.is_broken else '<td align="left">'
        name, text = (_lines(x, INK, _LEFT) for x in (wrapped(entry.name, 22), entry.lines))
        yield f"<tr>{cell}{name}</td>{cell}{text}</td></tr>"


def _legend(picture: Picture) -> Iterator[str]:
    keys = []
    for kind, meaning in picture.kinds.items():
        fill, border = FILLS_AND_BORDERS[kind]
        # Words inside a frame would look like one more state.
        frame = f'border="1" bgcolor="{fill}" color="{border}" {_SWATCH}'
        keys.append(f"<td {frame}></td><td>{_lines([f'{meaning} '], INK)}</td>")
    for style, meaning in picture.strokes.items():
        keys.append(f"<td>{_bold(f'→ {meaning}', colour=STROKES[style])}</td>")
    if not keys:
        return
    notes = _lines((line for note in picture.notes for line in wrapped(note, _NOTE_WIDTH)), QUIET)
    row = f'<table border="0" cellspacing="2" cellpadding="1"><tr>{"".join(keys)}</tr></table>'
    if picture.title:
        yield f"graph [labelloc=t, label=<{_stack([_bold(picture.title, 13), notes, row], 2)}>]"
    else:
        yield f"graph [label=<{_stack([' ', row, notes])}>]"
