"""A graph as Mermaid, DOT, JSON or an image."""

import json
from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec

from turnstate.errors import needs_extra
from turnstate.machine.drawing.dot import as_dot
from turnstate.machine.drawing.group import group_in_full
from turnstate.machine.drawing.mermaid import as_mermaid
from turnstate.machine.drawing.overview import overview
from turnstate.machine.drawing.picture import Picture
from turnstate.machine.graph import Graph


def _picture_of(graph: Graph) -> Picture:
    return group_in_full(graph, graph.focus) if graph.focus else overview(graph)


def to_mermaid(graph: Graph) -> str:
    return as_mermaid(_picture_of(graph))


def to_dot(graph: Graph) -> str:
    return as_dot(_picture_of(graph))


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
