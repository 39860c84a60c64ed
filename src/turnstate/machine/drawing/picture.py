"""A picture, in no format yet: boxes, arrows, tables and a legend."""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Style = Literal["normal", "taken", "plain", "shared"]

# The report's style sheet finds these values in a picture, to give them their dark variants.
INK, QUIET, RULED, HEADING, BROKEN = "#111827", "#4b5563", "#d1d5db", "#f3f4f6", "#fee2e2"
FILLS_AND_BORDERS = {
    "working": ("#dbeafe", "#1d4ed8"),
    "waiting": ("#fef3c7", "#b45309"),
    "success": ("#dcfce7", "#15803d"),
    "final": ("#e5e7eb", "#374151"),
}
STROKES: dict[Style, str] = {
    "normal": "#15803d",
    "taken": "#a21caf",
    "plain": "#6b7280",
    "shared": "#6b7280",
}
_LONGEST_TEXT = 1000


@dataclass
class Box:
    id: str
    title: str
    kind: str
    """A state's kind, or `note` for words with no frame."""
    lines: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    """If it is a folded group, its states."""
    is_faint: bool = False
    """Whether it only gives context: a run did not come here, or it is another group's."""
    is_current: bool = False


@dataclass
class Arrow:
    source: str
    dest: str
    lines: list[str] = field(default_factory=list)
    style: Style = "plain"
    is_upward: bool = False
    """Whether its source is to be drawn below its destination."""

    @property
    def ends_from_above(self) -> tuple[str, str]:
        return (self.dest, self.source) if self.is_upward else (self.source, self.dest)


@dataclass
class Entry:
    name: str
    lines: list[str]
    is_broken: bool = False


@dataclass
class Table:
    title: str
    entries: list[Entry]


@dataclass
class Picture:
    boxes: list[Box]
    arrows: list[Arrow]
    title: str = ""
    start: Arrow | None = None
    """The arrow from the dot with the id `start`."""
    spine: list[str] = field(default_factory=list)
    """The boxes that stand in one straight line."""
    bottom: list[str] = field(default_factory=list)
    """The boxes that stand beside the end of that line."""
    keeps_order: bool = False
    """Whether the arrows of a box stand from left to right as they do in the list."""
    is_sideways: bool = False
    panels: list[list[str]] = field(default_factory=list)
    """Boxes that stand together in a frame, one frame below the other."""
    tables: list[Table] = field(default_factory=list)
    meanings: Mapping[str, str] = field(default_factory=dict)
    """What the colour of each kind of state means."""
    strokes: dict[Style, str] = field(default_factory=dict)
    """For the legend, what the styles of arrows mean."""
    notes: list[str] = field(default_factory=list)
    """The legend's sentences."""

    @property
    def kinds(self) -> dict[str, str]:
        """For the legend, what the colours of its boxes mean."""
        used = {box.kind for box in self.boxes}
        return {kind: meaning for kind, meaning in self.meanings.items() if kind in used}


def wrapped(text: str, width: int) -> list[str]:
    """Break a text into lines. A long name breaks after a dot or an underscore if it has one."""
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]}…"
    lines: list[str] = []
    for line in textwrap.wrap(text, width, break_long_words=False):
        lines += [line] if len(line) <= width + 4 else re.findall(_part(width), line)
    return lines


def _part(width: int) -> str:
    return rf".{{1,{width}}}$|.{{1,{width - 1}}}[._]|.{{{width}}}"


def times(count: int) -> str:
    return "1 time" if count == 1 else f"{count:,} times"
