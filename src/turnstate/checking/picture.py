"""Draw a refutation."""

import json
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from textwrap import shorten

from turnstate.checking.verdicts import Verdict
from turnstate.machine.graph import EVERY_WRITE, Graph, Guarded, Node, RuleText
from turnstate.machine.spec import FileTest, StepSpec
from turnstate.task.policy import Governor

_LONGEST_VALUES = 200


def graph_of(governor: Governor, refutation: Verdict) -> Graph:
    """Return the path of a refutation: through its machine, or as a chain if that hides a call."""
    assert refutation.test
    moves = [move for move in refutation.moves if move.dest and not move.why]
    is_one_machine = len({move.machine for move in moves}) == 1
    is_all_moves = is_one_machine and len(moves) == len(refutation.test.steps)
    if not (is_all_moves or (moves and refutation.about == "dead_end")):
        return _chain(governor, refutation, refutation.test)
    task = next(task for task in governor.policy.tasks if task.name == moves[0].machine)
    graph = Graph.of(task.spec)
    for key in dict.fromkeys(move.key for move in moves if move.machine == task.name):
        own = [
            (x.source, x.trigger, str(x.dest))
            for x in moves
            if (x.machine, x.key) == (task.name, key)
        ]
        graph.mark_path(own, own[-1][2], key)
    return graph


def _chain(governor: Governor, refutation: Verdict, test: FileTest) -> Graph:
    """Return a box for each step, the reason, and the rules that the calls have got past."""
    start = Node("start", "working", f"given: {_shown(test.given)}" if test.given else "")
    nodes = [start]
    for number, step in enumerate(test.steps, 1):
        nodes.append(Node(f"step {number}", "working", "; ".join(_details(step))))
    parts = [nodes[-1].doc, f"Refuted: {refutation.says} {refutation.why}"]
    nodes[-1] = Node(nodes[-1].name, "final", "; ".join(filter(None, parts)))
    graph = Graph(refutation.says, start.name, nodes, [])
    called = [step.call.partition("#")[0] for step in test.steps if step.call]
    for file in governor.policy.files:
        whole = Graph.of(file.spec)
        prefix = f"{file.spec.name}: " if len(governor.policy.files) > 1 else ""
        for spec in (rule.spec for rule in file.rules):
            graph.rules[prefix + spec.name] = replace(RuleText.of(spec), says=spec.require.text)
        for each in (x for x in whole.guarded if _covers(x.tool, called)):
            graph.guarded.append(Guarded(each.tool, [prefix + name for name in each.rules]))
    labels = [step.call or "a new message" for step in test.steps]
    names = [node.name for node in nodes]
    return graph.mark_path(zip(names, labels, names[1:], strict=False), names[-1])


def _covers(pattern: str, tools: list[str]) -> bool:
    return pattern == EVERY_WRITE or any(fnmatchcase(tool, pattern) for tool in tools)


def _details(step: StepSpec) -> Iterator[str]:
    parts = {"args": step.args, "result": step.result, "user": step.user}
    yield from (f"{name}: {_shown(x)}" for name, x in parts.items() if x not in (None, {}))
    if step.ends != "succeeded":
        yield f"ends: {step.ends}"
    if step.now:
        yield f"now: {step.now.isoformat()}"


def _shown(value: object) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), _LONGEST_VALUES, placeholder=" …")
