"""A task file's rules in their own words, and the tools that supply its facts, as tables."""

from turnstate.machine.drawing.picture import Entry, Table, wrapped
from turnstate.machine.graph import Graph, Guarded

_WIDTH = 54


def policy_tables(graph: Graph) -> list[Table]:
    tables = [
        Table(heading_of(guarded), [_rule(graph, guarded, x) for x in guarded.rules])
        for guarded in graph.guarded
    ]
    facts = [
        Entry(name, wrapped(f"from {', '.join(tools)}", _WIDTH))
        for name, tools in graph.facts.items()
    ]
    return [*tables, Table("Facts, and the tools that supply them", facts)] if facts else tables


def heading_of(guarded: Guarded) -> str:
    return f"{'every tool' if guarded.tool == '*' else guarded.tool} must pass"


def _rule(graph: Graph, guarded: Guarded, name: str) -> Entry:
    # The journals of earlier releases have only the rules' names.
    if rule := graph.rules.get(name):
        require = rule.require if graph.is_detailed else ""
        parts = [require, rule.says, rule.otherwise and f"({rule.otherwise})"]
    else:
        parts = ["(else a person must approve)"] if name in guarded.approvals else []
    lines = [line for part in parts for line in wrapped(part, _WIDTH)]
    is_broken = name in guarded.broken
    return Entry(f"✗ {name}" if is_broken else name, lines, is_broken)
