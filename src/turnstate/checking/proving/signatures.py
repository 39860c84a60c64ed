"""What can be read off the files' trees: which facts mean the same, and how tables are used."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from turnstate.task.cel.times import duration
from turnstate.task.cel.tree import INDEX, Node, walk
from turnstate.task.cel.values import Failed
from turnstate.task.definitions import BoundExpression, Fact, Let
from turnstate.task.policy import Policy
from turnstate.task.task import Task

_PLAIN_TEXTS = ("", "A", "B", "0", "1", "100", "1000000")
_MOMENTS = ("2000-01-01T00:00:00Z", "2030-01-01T00:00:00Z", "2099-01-01T00:00:00Z")
_AGES = tuple(timedelta(days=days) for days in (0, 2, 40))
_MOST_TEXTS = 200


def signature_of(subject: Fact | Task | BoundExpression, policy: Policy) -> object:
    """Return a key that is the same in two policies only if the subject always is."""
    on_results = [rule for _, rule in policy.rules if rule.spec.about == "result"]
    parts: set[object] = {
        (x.spec.tools, x.spec.covers_writes, x.require.expression.tree) for x in on_results
    }
    seen: set[object] = set()
    queue: list[object] = [subject, *(rule.require for rule in on_results)]
    for each in (each for each in queue if each not in seen):
        seen.add(each)
        if isinstance(each, BoundExpression):
            queue += each.uses
            queue += policy.tasks if "states" in each.expression.variables else ()
        elif isinstance(each, Let):
            parts.add((each.name, each.value.expression.tree))
            queue.append(each.value)
        elif isinstance(each, Fact):
            parts.add(_fact_outline(each))
            queue += each.bounds
        elif isinstance(each, Task):
            parts.add(_machine_outline(each))
            queue += policy.files[policy.tasks.index(each)].conditions.values()
    # Two files may each have a fact or a let of one name, and then trees do not say which is meant.
    names = [each.name for each in seen if isinstance(each, Fact | Let)]
    is_ambiguous = len({*names}) < len(names)
    name = _tree(subject) if isinstance(subject, BoundExpression) else subject.name
    return subject if is_ambiguous else (type(subject), name, frozenset(parts))


def _tree(bound: BoundExpression | None) -> Node | None:
    return bound.expression.tree if bound else None


def _fact_outline(fact: Fact) -> object:
    sources = ((x.tools, *map(_tree, (x.value, x.when, x.key, x.each))) for x in fact.sources)
    return fact.name, _tree(fact.initial), *sources


def _machine_outline(task: Task) -> object:
    spec = task.spec
    states = ((x.name, x.triggers, x.is_accepting) for x in spec.states.values())
    rows = ((x.source, x.trigger, x.dest, x.conditions, x.unless) for x in spec.rows)
    return task.name, task.per, task.lasts, task.is_read, spec.initial, *states, *rows


def tables_read_whole(bounds: Iterable[BoundExpression]) -> Iterator[Fact]:
    """Yield the tables of which more is read than one row at a time."""
    for bound in bounds:
        nodes = [node for node, _ in walk(bound.expression.tree)]
        for fact in (x for x in bound.uses if isinstance(x, Fact) and x.is_table):
            uses = Node("name", fact.name), Node("field", fact.name, (Node("name", "facts"),))
            if sum(node in uses for node in nodes) > sum(_row_owner(x) in uses for x in nodes):
                yield fact


def table_summed_by(node: Node, names: Mapping[str, Fact | Let]) -> Fact | None:
    """Return the table, if the node adds up its rows, as `sum(paid.map(k, paid[k]))` does."""
    if (node.kind, node.name) != ("call", "sum") or (loop := node.parts[0]).kind != "loop":
        return None
    table, key = loop.parts[0], Node("name", loop.value)
    is_plain = loop.name == "map" and loop.parts[1:] == (Node("call", INDEX, (table, key)),)
    fact = names.get(table.name) if table.kind == "name" and table != key else None
    return fact if is_plain and isinstance(fact, Fact) and fact.is_table else None


def tables_summed(bounds: Iterable[BoundExpression]) -> Iterator[Fact]:
    for bound in bounds:
        nodes = (node for node, _ in walk(bound.expression.tree))
        yield from filter(None, (table_summed_by(node, bound.names) for node in nodes))


def _row_owner(node: Node) -> Node | None:
    if node.kind in ("field", "has") or node.name == INDEX:
        return node.parts[0]
    return node.parts[1] if (node.kind, node.name) == ("call", "@in") else None


def texts_to_try(bounds: Sequence[BoundExpression]) -> list[str]:
    """Return texts on which a search tries the functions that have no translation."""
    nodes = (node for bound in bounds for node, _ in walk(bound.expression.tree))
    written = [x.value for x in nodes if x.kind == "constant" and isinstance(x.value, str)]
    # A time limit is told from a wrong one only by a moment at its edge.
    ages = [*_AGES, *_durations_among(dict.fromkeys(written))]
    times = (form for text in [*written, *_MOMENTS] for form in _forms_of_time(text, ages))
    return list(dict.fromkeys([*_PLAIN_TEXTS, *times, *written]))[:_MOST_TEXTS]


def _durations_among(texts: Iterable[str]) -> Iterator[timedelta]:
    for text in texts:
        with suppress(Failed):
            yield duration(text)


def _forms_of_time(text: str, ages: Sequence[timedelta]) -> Iterator[str]:
    try:
        moment = datetime.fromisoformat(text)
        around = [moment - age for age in ages]
    except (ValueError, OverflowError):
        return
    for each in around[: 1 if text in _MOMENTS[::2] else None]:
        yield from (each.isoformat(), each.replace(tzinfo=None).isoformat(), str(each.date()))
