"""A picture as a Mermaid flowchart. Users' text stays inside labels."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from turnstate.machine.drawing.picture import (
    BROKEN,
    FILLS_AND_BORDERS,
    HEADING,
    INK,
    QUIET,
    RULED,
    STROKES,
    Box,
    Picture,
    Style,
    Table,
    wrapped,
)

# The lines are broken already, and Mermaid's own spacing would make the picture too wide to read.
_SETTINGS = (
    '%%{init: {"flowchart": {"wrappingWidth": 900, "nodeSpacing": 24, "rankSpacing": 36, '
    '"padding": 6}}}%%'
)
# Underscores at a word's edge would read as Markdown.
_UNSAFE = re.compile(r"[^\w .,-]|\b_|_\b")
_NOTE_WIDTH = 32
_COLOUR_NAMES = {"normal": "Green", "taken": "Purple"}


@dataclass
class _Link:
    """One link, from the upper box to the lower one. It has a head at either end, or at both."""

    upper: str
    lower: str
    style: Style
    down: list[str] | None = None
    """The label of the arrow that points down, if there is one."""
    up: list[str] | None = None


def as_mermaid(picture: Picture) -> str:
    links = _links(picture)
    lines = [_SETTINGS, *(["start(( ))"] if picture.start else [])]
    lines += map(_box, picture.boxes)
    lines += (line for link in links for line in _link(link))
    lines += _below(picture)
    lines += _styles(picture, links)
    heading = f"flowchart {'LR' if picture.is_sideways else 'TB'}\n"
    return heading + "".join(f"  {line}\n" for line in lines)


def _links(picture: Picture) -> list[_Link]:
    """Join opposite arrows, whose labels Mermaid would set on top of each other."""
    links: dict[tuple[str, str, Style], _Link] = {}
    for arrow in [picture.start, *picture.arrows] if picture.start else picture.arrows:
        key = (*arrow.ends_from_above, arrow.style)
        link = links.setdefault(key, _Link(*key))
        if arrow.is_upward:
            link.up = arrow.lines
        else:
            link.down = arrow.lines
    return list(links.values())


def _text(line: str) -> str:
    return _UNSAFE.sub(lambda x: f"#{ord(x[0])};" if x[0].isprintable() else " ", line)


def _label(lines: Iterable[str], title: str = "") -> str:
    bold = [f"<b>{_text(line)}</b>" for line in title.split("\n") if line]
    return '"' + ("<br/>".join([*bold, *map(_text, lines)]) or " ") + '"'


def _box(box: Box) -> str:
    if box.kind == "note":
        return f"{box.id}[{_label([box.title, *box.lines])}]:::note"
    if box.members:
        return f"{box.id}[[{_label(box.members, box.title)}]]:::{box.kind}"
    return f"{box.id}({_label(box.lines, box.title)}):::{box.kind}"


def _link(link: _Link) -> Iterator[str]:
    if link.up is None:
        line, words = "-.->" if link.style == "shared" else "-->", link.down
    elif link.down is None:
        # Mermaid sets a link's first box above its second, and has no link with a head only there.
        yield f"%% From {link.lower} to {link.upper} only: linkStyle hides the other head."
        line, words = "<-->", link.up
    else:
        line, words = "<-->", [f"↑ {' '.join(link.up)}", f"↓ {' '.join(link.down)}"]
    label = f"|{_label(words)}|" if words else ""
    yield f"{link.upper} {line}{label} {link.lower}"


def _below(picture: Picture) -> Iterator[str]:
    """Yield the tables and the legend, chained by unseen links so that they stand in a column."""
    column = [f"t{number}" for number in range(len(picture.tables))]
    for table_id, table in zip(column, picture.tables, strict=True):
        yield f"{table_id}[{_table(table)}]:::table"
        if any(entry.is_broken for entry in table.entries):
            yield f"style {table_id} fill:{BROKEN}"
    if picture.kinds:
        yield from _legend(picture)
        column.append("legend")
    if picture.bottom and picture.spine:
        yield f"{picture.spine[-2:][0]} ~~~ {picture.bottom[0]}"
    if column and picture.boxes and not picture.is_sideways:
        last = picture.spine[-1] if picture.spine else picture.boxes[-1].id
        yield f"{last} {'~~~~' if picture.bottom else '~~~'} {column[0]}"
    yield from (f"{above} ~~~ {below}" for above, below in pairwise(column))


def _table(table: Table) -> str:
    lines = [f"<b>{_text(table.title)}</b>"]
    for entry in table.entries:
        lines.append(f"<u>{_text(entry.name)}</u>: {'<br/>'.join(map(_text, entry.lines))}")
    return '"' + "<br/>".join(lines) + '"'


def _legend(picture: Picture) -> Iterator[str]:
    yield f"subgraph legend[{_label([picture.title or 'Legend'])}]"
    yield f"  direction {'TB' if picture.is_sideways else 'LR'}"
    keys = [f"k{kind}({_label([meaning])}):::{kind}" for kind, meaning in picture.kinds.items()]
    notes = [f"{_COLOUR_NAMES[style]} arrows: {x}." for style, x in picture.strokes.items()]
    if lines := [line for note in [*notes, *picture.notes] for line in wrapped(note, _NOTE_WIDTH)]:
        yield f"  notes[{_label(lines)}]:::note"
    yield from (f"  {key} ~~~ notes" if lines else f"  {key}" for key in keys)
    yield "end"
    yield f"style legend fill:none,stroke:{RULED}"


def _styles(picture: Picture, links: list[_Link]) -> Iterator[str]:
    numbers: dict[str, list[str]] = {}
    for number, link in enumerate(links):
        width = 3 if link.style in ("normal", "taken") else 1
        heads = "marker-end:none," if link.down is None else ""
        style = f"{heads}stroke:{STROKES[link.style]},stroke-width:{width}px"
        numbers.setdefault(style, []).append(str(number))
    yield from (f"linkStyle {','.join(x)} {style}" for style, x in numbers.items())
    for kind, (fill, border) in FILLS_AND_BORDERS.items():
        yield f"classDef {kind} fill:{fill},stroke:{border},color:{INK}"
    yield "classDef note fill:none,stroke:none"
    yield f"classDef table fill:{HEADING},stroke:{QUIET},color:{INK},text-align:left"
    for box in picture.boxes:
        if box.is_current:
            yield f"style {box.id} stroke:{STROKES['taken']},stroke-width:4px"
        elif box.is_faint:
            yield f"style {box.id} fill:white"
