"""The tools that task files are tried against: an agent's own, or those that the files name."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import combinations, islice, product
from string import ascii_letters, digits

from turnstate.checking.verdicts import Verdict
from turnstate.journal.ledger import Content
from turnstate.machine.spec import Place, RuleSpec, is_pattern
from turnstate.protocols.reply import function_call
from turnstate.protocols.values import Object
from turnstate.task.cel.tree import Node, walk
from turnstate.task.definitions import BoundExpression
from turnstate.task.policy import Policy
from turnstate.task.typecheck import InnerAgent, ToolTypes, named_tools
from turnstate.tools.base import Tool

_ANY_WRITE, _ANY_READ = "any_write", "any_read"
_PART_OF_PATTERN = re.compile(r"\[!?]?[^]]*]|.")
_MOST_NAMES_TRIED = 5000
_NEARLY_THE_SAME = 0.9
_VALIDATOR = re.compile("'function-(after|wrap|plain)'|'post_init': |'default_factory': <(?!class)")


class InvalidArguments(Exception):
    """The agent's tool would not take them."""


@dataclass(frozen=True, eq=False)
class KnownTool:
    names: tuple[str, ...]
    is_write: bool
    arguments: Object | None = None
    result: Object | None = None
    """Both are JSON Schemas, or None where only the files' use says what they are."""
    is_inner: bool = False
    declared: Tool | None = None
    namesakes: int = 0
    """How many tools of the same name come before it, as inner agents may have."""
    is_stand_in: bool = False
    """Whether it stands for the tools that no file names."""
    inside: tuple[InnerAgent, ...] = ()
    """The agents by way of which it is called. Only a refutation heeds what stands in their way."""

    @property
    def inner_policies(self) -> list[Policy]:
        return [agent.policy for agent in self.inside if agent.policy]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def name_in_tests(self) -> str:
        return f"{self.name}#{self.namesakes + 1}" if self.namesakes else self.name

    @property
    def has_validators(self) -> bool:
        """Whether the tool's own code can change an argument after its schema was checked."""
        return self.declared is not None and bool(_VALIDATOR.search(str(self.declared.validation)))

    @property
    def approval(self) -> bool | None:
        """Whether its declaration has every call approved. None if a function decides."""
        approval = self.declared.options.approval if self.declared else False
        return None if callable(approval) else approval

    @property
    def is_once(self) -> bool:
        return bool(self.declared and self.declared.business_key)

    @property
    def confirms(self) -> bool:
        return bool(self.declared and self.declared.confirm)

    def name_in(self, rule: RuleSpec) -> str | None:
        return rule.name_for(self.names, is_write=self.is_write)

    def vetted(self, arguments: Object, given: Object) -> tuple[Content, bool]:
        """Return the call as the tool would get it, and whether the tool wants it approved."""
        written = json.dumps(arguments)
        if self.declared is None:
            return Content(written, arguments, given=given), False
        spec = self.declared.vet(function_call("", self.name, arguments))
        if spec.problem:
            raise InvalidArguments(spec.problem)
        values = spec.defaults | arguments | (spec.validated or {})
        return Content(written, values, spec.exact, given, spec.key), spec.needs_approval


Tools = Mapping[str, KnownTool]


def tools_of_agent(found: Sequence[ToolTypes]) -> Tools:
    tools: list[KnownTool] = []
    for x in sorted(found, key=lambda x: x.is_inner):
        namesakes = sum(other.name == x.name for other in tools)
        names, is_write = (x.name, *x.aliases), x.tool.effect != "read"
        tool = KnownTool(names, is_write, x.arguments, x.result(), x.is_inner, x.tool, namesakes)
        tools.append(replace(tool, inside=x.inside))
    return {tool.name_in_tests: tool for tool in tools}


def tools_in_files(*policies: Policy) -> Tools:
    """Return the tools that the files name, with stand-ins for those that they do not."""
    names = dict.fromkeys(name for policy in policies for name, _ in named_tools(policy))
    files = [file for policy in policies for file in policy.files]
    rules = [rule.spec for file in files for rule in file.rules + file.promises]
    names |= dict.fromkeys(x for rule in rules for x in rule.tools if not is_pattern(x))
    names |= dict.fromkeys(
        step.call
        for file in files
        for test in file.spec.business.tests
        for step in test.steps
        if step.call and _is_covered(step.call, rules, [*names])
    )
    patterns = list(dict.fromkeys(x for rule in rules for x in rule.tools if is_pattern(x)))
    stand_ins = _stand_ins(patterns, names)
    # A machine forbids the tools that it does not name, and its successor may not.
    if len(policies) > 1 or any(rule.covers_writes for rule in rules):
        stand_ins += _ANY_WRITE, _ANY_READ
    open_ended = [x for x in rules if x.covers_writes or any(map(is_pattern, x.tools))]
    stand_ins += (
        text
        for file in files
        for rule in file.rules + file.promises
        if rule.spec in open_ended and "tool" in rule.require.variables
        for text in _texts_beside_tool(rule.require)
        if rule.spec.name_for([text], is_write=True)
    )
    every = [*names, *stand_ins]
    writes = {_ANY_WRITE, *(name for policy in policies for name in _likely_writes(policy, every))}
    writes.discard(_ANY_READ)
    return {x: KnownTool((x,), x in writes, is_stand_in=x not in names) for x in every}


def _is_covered(name: str, rules: Sequence[RuleSpec], others: list[str]) -> bool:
    """Return whether a name that only a test has is a tool, and no slip for another."""
    is_slip = get_close_matches(name, others, cutoff=_NEARLY_THE_SAME)
    return _is_matched(name, rules) or (any(x.covers_writes for x in rules) and not is_slip)


def _is_matched(name: str, rules: Sequence[RuleSpec]) -> bool:
    return any(rule.name_for([name], is_write=False) for rule in rules)


def _stand_ins(patterns: Sequence[str], taken: Collection[str]) -> list[str]:
    """Return a name for each set of patterns that a name was found to match."""
    by_matches: dict[tuple[bool, ...], str] = {}
    for pattern in patterns:
        ways = product(*map(_ways_to_write, _PART_OF_PATTERN.findall(pattern)))
        for name in map("".join, islice(ways, _MOST_NAMES_TRIED)):
            if name and name not in taken:
                by_matches.setdefault(tuple(fnmatchcase(name, x) for x in patterns), name)
    return list(by_matches.values())


def _ways_to_write(part: str) -> list[str]:
    if part == "*":
        return ["any", "other", "x", ""]
    return [x for x in f"x{ascii_letters}{digits}_-." if fnmatchcase(x, part)] or [part]


def _texts_beside_tool(bound: BoundExpression) -> Iterator[str]:
    """Yield the texts that `tool` is compared with, since each may be a tool's name."""
    for node, _ in (pair for each in bound.with_lets for pair in walk(each.expression.tree)):
        if Node("name", "tool") in node.parts:
            parts = (
                x for part in node.parts for x in (part.parts if part.kind == "list" else [part])
            )
            yield from (
                x.value for x in parts if x.kind == "constant" and x.name == "string" and x.value
            )


def _likely_writes(policy: Policy, names: Sequence[str]) -> Iterator[str]:
    """Yield the tools that the files restrict, and those whose results they have no use for."""
    rules = [x.spec for file in policy.files for x in file.rules + file.promises]
    restricting = [rule for rule in rules if rule.about != "result" and rule.tools != ("*",)]
    ungoverned = {x for task in policy.tasks for x, _ in task.spec.business.ungoverned}
    for name in names:
        sources = [source for _, source in policy.sources.get(name, ())]
        rows = [x for task in policy.tasks for x in task.spec.rows if x.trigger == name]
        is_result_used = (
            any("result" in x.variables for s in sources for x in (s.value, s.each) if x)
            or any("result" in row.guard_label for row in rows)
            or _is_matched(name, [rule for rule in rules if rule.about == "result"])
        )
        is_always_legal = rows and not sources and policy.always_allows(name, is_write=False)
        is_restricted = name in ungoverned or _is_matched(name, restricting)
        if is_restricted or not (is_result_used or is_always_legal):
            yield name


def lookalike_tools(policy: Policy) -> Iterator[Verdict]:
    """Warn of two tools whose names are one slip of the pen apart, at the rarer of them."""
    promises = [promise.spec for file in policy.files for promise in file.promises]
    promised = [(x, spec.place) for spec in promises for x in spec.tools if not is_pattern(x)]
    places: dict[str, list[Place]] = {}
    for name, place in [*named_tools(policy), *promised]:
        places.setdefault(name, []).append(place)
    for rare, usual in combinations(sorted(places, key=lambda name: len(places[name])), 2):
        if _is_one_slip(_letters_of(rare), _letters_of(usual)):
            says = f"{rare} and {usual} are taken for two tools."
            why = "If one is misspelt, what is said of it governs nothing. --agent would tell."
            yield Verdict("tool", says, places[rare][0], "warning", why)


def _letters_of(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")


def _shared_start(one: str, other: str) -> int:
    differing = (place for place, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(differing, min(len(one), len(other)))


def _is_one_slip(one: str, other: str) -> bool:
    """Return whether at most one letter is added or changed, or two have changed places."""
    start = _shared_start(one, other)
    end = _shared_start(one[start:][::-1], other[start:][::-1])
    own, others = one[start : len(one) - end], other[start : len(other) - end]
    # As with `step1` beside `step2`, and `get_plan` beside `set_plan`, such pairs are meant.
    is_meant = (own + others).isdigit() or (start == 0 and len(own) == len(others) == 1)
    is_swap = len(own) == 2 and own == others[::-1]
    return not is_meant and (is_swap or max(len(own), len(others)) <= 1)
