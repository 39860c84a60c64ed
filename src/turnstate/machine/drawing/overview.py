"""The picture of a whole machine: its normal path in a line, and each group folded into a box."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean

from turnstate.machine.drawing.labels import (
    first_few,
    is_used,
    meaning_of_taken,
    meanings_of_kinds,
    node_ids,
    state_lines,
    usage_lines,
)
from turnstate.machine.drawing.picture import Arrow, Box, Picture, Style, wrapped
from turnstate.machine.drawing.policy import policy_tables
from turnstate.machine.graph import Edge, Graph, Node
from turnstate.machine.spec import ANY_WIRE_WORD, StateGroup, is_wire

_DOC_WIDTH, _WIDE, _CAPTION_WIDTH, _LABEL_WIDTH = 21, 44, 16, 36
_MOST_LABELS, _MOST_KEYS = 2, 8
_WIDEST_FAN, _TALLEST_LIST = 8, 6
_MANY = "from many states"

_Pair = tuple[str, str]
"""The ids of two boxes."""


def overview(graph: Graph) -> Picture:
    return _Overview(graph).picture()


class _Overview:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = {node.name: node for node in graph.states}
        self.ids = node_ids(graph)
        """By state, the box that shows it."""
        self.named = dict(self.ids)
        """The boxes, by the names that captions have for them."""
        self.boxes = {self.ids[node.name]: self._state_box(node) for node in graph.states}
        self.entered = Counter[str]()
        for edge in graph.edges:
            self.entered[edge.dest] += edge.count or 0
        for number, group in enumerate([] if graph.is_detailed else graph.groups):
            self._fold(group, f"g{number}")
        self.captions = {
            (self.named[x.source], self.named[x.dest]): x.label
            for x in graph.captions
            if not graph.is_detailed and {x.source, x.dest} <= self.named.keys()
        }

    def picture(self) -> Picture:
        graph, many = self.graph, self.ids[None]
        bundles = self._bundles()
        chosen = self._chosen(bundles)
        arrows = [self._arrow(pair, bundles[pair]) for pair in chosen]
        boxes = list(self.boxes.values())
        picture = Picture(boxes, arrows, tables=policy_tables(graph))
        for number, arrow in enumerate(x for x in arrows if x.source == many):
            if (many, arrow.dest) in self.captions:
                # Its words stand at its tail, where they take no room from the other arrows.
                boxes.append(note := Box(f"m{number}", f"{_MANY}:", "note", arrow.lines))
                arrow.source, arrow.lines = note.id, []
                picture.bottom += [note.id, arrow.dest]
        if any(arrow.source == many for arrow in arrows):
            boxes.append(Box(many, _MANY, "note"))
        if graph.states:
            each = [f"for each {graph.per}"] if graph.per else []
            picture.start = Arrow("start", self.ids[graph.initial], each)
        # Many edges out of one state take less room stacked than side by side.
        fans = Counter(arrow.source for arrow in arrows)
        picture.is_sideways = max(fans.values(), default=0) > _WIDEST_FAN and not self.captions
        picture.spine = [self.ids[x] for x in _without_loops(graph.normal_path) if x in self.nodes]
        if self.captions and picture.spine:
            self._orient(arrows, picture.spine)
            # A loop of the normal path goes round the outside, so that no detour crosses it.
            loops = {self.ids[x] for x in graph.normal_path if x in self.nodes} - {*picture.spine}
            arrows.sort(key=lambda x: not loops.isdisjoint([x.source, x.dest]))
            picture.keeps_order = True
        self._explain(picture, is_partial=len(chosen) < len(bundles))
        return picture

    def _state_box(self, node: Node) -> Box:
        return Box(
            self.ids[node.name],
            node.name,
            node.kind,
            state_lines(node, _WIDE if node.tools else _DOC_WIDTH),
            is_faint=self.graph.has_path and not node.is_visited,
            is_current=node.is_current,
        )

    def _fold(self, group: StateGroup, box_id: str) -> None:
        """Put one box in place of a group's states, but for those on the normal or a run's path."""
        in_sight = {self.graph.initial, *self.graph.normal_path}
        names = [x for x in group.states if x not in in_sight and not self.nodes[x].is_visited]
        if not names:
            return
        for name in names:
            del self.boxes[self.ids[name]]
            self.ids[name] = box_id
        self.named[group.name] = box_id
        ((kind, _),) = Counter(self.nodes[name].kind for name in names).most_common(1)
        members = [f"{x} ({self.entered[x]:,})" if self.entered[x] else x for x in names]
        width = _DOC_WIDTH
        if len(members) > _TALLEST_LIST:
            width = _WIDE
            members = [", ".join(members[n : n + 3]) for n in range(0, len(members), 3)]
        doc, is_faint = wrapped(group.doc, width), self.graph.has_path
        self.boxes[box_id] = Box(box_id, group.name, kind, doc, members, is_faint)

    def _bundles(self) -> dict[_Pair, list[Edge]]:
        """Return the edges between each two boxes."""
        bundles: dict[_Pair, list[Edge]] = {}
        for edge in self.graph.edges:
            source, dest = self.ids[edge.source], self.ids[edge.dest]
            if source == dest and self.boxes[dest].members:
                continue
            is_own_arrow = (source, dest) in self.captions or edge.steps or edge.is_normal
            if (self.ids[None], dest) in self.captions and not is_own_arrow:
                source = self.ids[None]
            bundles.setdefault((source, dest), []).append(edge)
        return bundles

    def _chosen(self, bundles: dict[_Pair, list[Edge]]) -> list[_Pair]:
        """Return the pairs that get an arrow. No box is left without a way in."""
        chosen = [
            pair
            for pair, edges in bundles.items()
            if self.graph.is_detailed
            or pair in self.captions
            or any(edge.is_normal or edge.steps for edge in edges)
            or not any(edge.is_optional for edge in edges)
        ]
        reached = {self.ids.get(self.graph.initial), *(dest for _, dest in chosen)}
        chosen += (pair for pair in bundles if pair[1] not in reached)
        order = {pair: number for number, pair in enumerate(self.captions)}
        return sorted(chosen, key=lambda pair: order.get(pair, len(order)))

    def _arrow(self, pair: _Pair, edges: Sequence[Edge]) -> Arrow:
        style: Style = "shared" if pair[0] == self.ids[None] else "plain"
        if any(edge.steps for edge in edges):
            style = "taken"
        elif any(edge.is_normal for edge in edges) and not self.graph.has_path:
            style = "normal"
        elif is_used(edges):
            style = "taken"
        return Arrow(*pair, [*usage_lines(self.graph, edges), *self._words(pair, edges)], style)

    def _words(self, pair: _Pair, edges: Sequence[Edge]) -> list[str]:
        taken_by = [label for edge in edges for label in edge.taken_by]
        labels = list(dict.fromkeys(taken_by or (x for edge in edges for x in edge.labels)))
        if pair not in self.captions:
            if not self.graph.is_detailed:
                labels = first_few(labels, _MOST_KEYS if self.graph.per else _MOST_LABELS)
            return [line for label in labels for line in wrapped(label, _LABEL_WIDTH)]
        if not taken_by:
            # A server's own word for it is what sets the protocols apart.
            is_between_states = len(edges) == 1 and not self.boxes[pair[1]].members
            labels = [x for x in labels[:1] if is_wire(x) and x != ANY_WIRE_WORD]
            labels = labels if is_between_states else []
        parts = [self.captions[pair], *first_few(labels, _MOST_LABELS)]
        return [line for part in parts for line in wrapped(part, _CAPTION_WIDTH)]

    def _orient(self, arrows: Sequence[Arrow], spine: Sequence[str]) -> None:
        """Set each detour beside the stretch of the normal path that it leaves and rejoins."""
        levels: dict[str, float] = {box: number for number, box in enumerate(spine)}
        levels |= {x.id: len(spine) for x in self.boxes.values() if x.kind == "final"}
        for _ in self.boxes:
            around: dict[str, set[float]] = {}
            for arrow in arrows:
                for box, other in (arrow.source, arrow.dest), (arrow.dest, arrow.source):
                    if box in self.boxes and box not in levels and other in levels:
                        around.setdefault(box, set()).add(levels[other])
            if not around:
                break
            levels |= {box: _level_among(others) for box, others in around.items()}
        for arrow in arrows:
            if {arrow.source, arrow.dest} <= levels.keys():
                arrow.is_upward = levels[arrow.source] > levels[arrow.dest]

    def _explain(self, picture: Picture, *, is_partial: bool) -> None:
        picture.meanings = meanings_of_kinds(self.graph)
        styles = {arrow.style for arrow in picture.arrows}
        if "normal" in styles:
            picture.strokes["normal"] = "the normal path"
        if "taken" in styles:
            picture.strokes["taken"] = meaning_of_taken(self.graph)
        if self.graph.has_path:
            picture.notes.append("A thick border marks where the run is.")
        if any(box.members for box in picture.boxes):
            picture.notes.append("A box with a double border is a group of states.")
        if any(self.entered[x] for x in self.nodes if self.boxes[self.ids[x]].members):
            picture.notes.append("The number beside a state in it says how often runs came there.")
        if is_partial:
            picture.notes.append("Only the usual arrows are drawn; a group's own picture has all.")
        if any(is_wire(line) for arrow in picture.arrows for line in arrow.lines):
            picture.notes.append("wire.WORD is the server's own word for how a response ended.")


def _level_among(levels: set[float]) -> float:
    """Return a level between those of a box's neighbours, or just above that of its only one."""
    return mean(levels) + (0.01 if len(levels) > 1 else -0.25)


def _without_loops(path: Sequence[str]) -> list[str]:
    kept: list[str] = []
    for name in path:
        if name in kept:
            del kept[kept.index(name) :]
        kept.append(name)
    return kept
