"""Check task files against the tools that they name.

The tools' types are followed through each expression, to find what cannot be right. CEL takes
values of different types for unequal, so a mistaken `!=` would let every call through.
"""

import fnmatch
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from turnstate.journal.ledger import Effect
from turnstate.machine.document import suggest
from turnstate.machine.spec import Place, RuleSpec, is_pattern
from turnstate.protocols.schemas import union_paths
from turnstate.protocols.values import JSON, Object
from turnstate.task.cel.tree import CHOICE, INDEX, Node, walk
from turnstate.task.definitions import BoundExpression, Definitions, Fact, Let, Source
from turnstate.task.policy import Policy

_WHOLE_EXPRESSION = "this value"
_RETURNS = {
    "timestamp": "time",
    "date": "time",
    "double": "number",
    "int": "integer",
    "size": "integer",
}


Schemas = Sequence[Object]
"""What a value may be. Empty if that is not known."""

_EQUALITY = ("_==_", "_!=_")
_ORDER = ("_<_", "_<=_", "_>_", "_>=_")
_ARITHMETIC = ("_-_", "_*_", "_/_", "_%_")
_WORDS = {"string": "a text", "integer": "a number", "number": "a number", "time": "a time"}
_WORDS |= {"boolean": "true or false", "array": "a list", "object": "a map"}
_AS_TEXT = {
    "decimal": "a Decimal in a result is text. Write double(...) around it.",
    "date-time": "a time in JSON is text. Write timestamp(...) around it.",
    "date": "a date in JSON is text. Write date(...) around it.",
}


@dataclass(frozen=True)
class Typed:
    """A value that a JSON Schema describes."""

    schema: Object
    root: Object
    origin: str
    """For messages, such as "the result of find_order"."""


@dataclass(frozen=True)
class TableShape:
    rows: "Shape"


Shape = list[Typed | TableShape] | None
"""What a value may be. None if that is not known."""


def shape_of(schema: JSON, root: Object, origin: str) -> Shape:
    found: dict[int, Object] = {}
    for *around, member in union_paths(schema, root):
        is_conditional = any(each.keys() & {"allOf", "if"} for each in [*around, member])
        if is_conditional or not member.keys() & {"type", "properties"}:
            return None
        # A union can have properties beside those of its members.
        unions = [each for each in around if "properties" in each and "$ref" not in each]
        found |= {id(each): each for each in [*unions, member]}
    return [Typed(each, root, origin) for each in found.values()]


def _plain(kind: str) -> Shape:
    return [Typed({"type": kind}, {}, _WHOLE_EXPRESSION)] if kind else None


def _schemas(shape: Shape) -> Schemas:
    return [x.schema if isinstance(x, Typed) else {"type": "object"} for x in shape or ()]


def either(*shapes: Shape) -> Shape:
    return None if None in shapes else [each for shape in shapes for each in shape or ()]


def _field(shape: Shape, name: str | None) -> Shape:
    """Return a field's shape, empty if there is none. A name of None is any key or element."""
    found: list[Shape] = []
    for each in shape or ():
        if isinstance(each, TableShape):
            found.append(each.rows)
            continue
        schema, properties = each.schema, each.schema.get("properties")
        kinds = [kind] if isinstance(kind := schema.get("type", "object"), str) else kind
        if properties is not None and name in properties:
            found.append(shape_of(properties[name], each.root, each.origin))
        elif "array" in kinds and name is None:
            found.append(shape_of(schema.get("items"), each.root, each.origin))
        elif "object" in kinds:
            more = schema.get("additionalProperties", properties is None)
            if (name is None and properties) or "patternProperties" in schema:
                return None
            if more is not False:
                found.append(shape_of(more, each.root, each.origin))
    return None if shape is None else either(*found)


class Inference:
    """For the expressions of one call."""

    def __init__(
        self, built_in: Mapping[str, Shape], facts: Mapping[Fact, Shape], *, trusts_has: bool
    ) -> None:
        self._built_in, self._facts, self._trusts_has = built_in, facts, trusts_has
        self._lets: dict[Let, Shape] = {}

    def of(self, bound: BoundExpression, *, is_condition: bool = False) -> Shape:
        """Return an expression's shape. Raises `MachineError` for a wrong field or type."""
        shape = self._of(bound.expression.tree, bound, {})
        if is_condition and (kinds := kinds_of(_schemas(shape))) and "true or false" not in kinds:
            raise bound.expression.place.error(f"this must be true or false, and is {min(kinds)}.")
        return shape

    def _of(self, node: Node, bound: BoundExpression, local: Mapping[object, Shape]) -> Shape:
        if node.kind == "constant":
            return None if node.name == "bytes" else _plain(node.name)
        if node.kind == "name":
            return local[node.name] if node.name in local else self._named(node.name, bound)
        if node.kind == "field" and node.parts == (Node("name", "facts"),) and "facts" not in local:
            return self._named(node.name, bound)
        if node.kind == "loop":
            over = self._of(node.parts[0], bound, local)
            is_list = all(
                isinstance(x, Typed) and x.schema.get("type") != "object" for x in over or ()
            )
            inside = {**local, node.value: (_field(over, None) or None) if is_list else None}
            for part in node.parts[1:]:
                self._of(part, bound, inside)
            return None
        parts = [self._of(part, bound, local) for part in node.parts]
        if node.kind in ("field", "has"):
            found = self._checked_field(node, node.name, parts[0], bound)
            return found if node.kind == "field" else None
        if node.name == INDEX:
            if (key := node.parts[1]).kind == "constant" and isinstance(key.value, str):
                return self._checked_field(node, key.value, parts[0], bound)
            return _field(parts[0], None) or None
        mistakes = [mistake_in(node, list(map(_schemas, parts)))]
        if node.name == "@in" and node.parts[1].kind == "list":
            mistakes += (unknown_choice(each, _schemas(parts[0])) for each in node.parts[1].parts)
        if mistake := next(filter(None, mistakes), None):
            raise bound.expression.place.error(mistake)
        return either(*parts[1:]) if node.name == CHOICE else _plain(_RETURNS.get(node.name, ""))

    def _named(self, name: str, bound: BoundExpression) -> Shape:
        if isinstance(named := bound.names.get(name), Let):
            if named not in self._lets:
                self._lets[named] = self.of(named.value)
            return self._lets[named]
        if named:
            return self._facts.get(named)
        return _plain("time") if name == "now" else self._built_in.get(name)

    def _checked_field(self, node: Node, name: str, shape: Shape, bound: BoundExpression) -> Shape:
        if (found := _field(shape, name)) is None or found or not shape:
            return found or None
        tested = Node("has", name, node.parts[:1])
        if self._trusts_has and any(x == tested for x, _ in walk(bound.expression.tree)):
            return None
        typed = [each for each in shape if isinstance(each, Typed)]
        fields = {field for each in typed for field in each.schema.get("properties", ())}
        origins = " or ".join(dict.fromkeys(each.origin for each in typed))
        raise bound.expression.place.error(
            f"there is no field {name!r} in {origins}. {suggest(name, fields)}"
        )


def kinds_of(schemas: Schemas) -> set[str]:
    """Return the schemas' types in words, without null. Empty if they are not known."""
    named = [schema.get("type", "object") for schema in schemas]
    kinds = {kind for each in named for kind in ([each] if isinstance(each, str) else each)}
    return {_WORDS[kind] for kind in kinds & _WORDS.keys()}


def mistake_in(node: Node, operands: Sequence[Schemas]) -> str | None:
    formats = {schema.get("format") for schemas in operands for schema in schemas}
    if node.name not in (*_EQUALITY, *_ORDER, *_ARITHMETIC, "_+_") or len(operands) != 2:
        return None
    if any(part.name == "null" for part in node.parts if part.kind == "constant"):
        return None
    left, right = map(kinds_of, operands)
    are_apart = bool(left and right and not left & right)
    if "decimal" in formats:
        return _AS_TEXT["decimal"]
    for name in formats & {"date", "date-time"}:
        is_ordering_times = name == "date-time" and node.name in _ORDER
        if are_apart or is_ordering_times or node.name in _ARITHMETIC:
            return _AS_TEXT[str(name)]
    if are_apart:
        sides = " with ".join(" or ".join(sorted(kinds)) for kinds in (left, right))
        return f"{node.name.strip('_')!r} joins {sides}."
    for constant, other in zip(node.parts, reversed(operands), strict=True):
        if node.name in _EQUALITY and (mistake := unknown_choice(constant, other)):
            return mistake
    return None


def unknown_choice(constant: Node, schemas: Schemas) -> str | None:
    real = [schema for schema in schemas if schema.get("type") != "null"]
    if constant.kind != "constant" or not isinstance(constant.value, str) or not real:
        return None
    if not all(schema.keys() & {"enum", "const"} for schema in real):
        return None
    choices = [str(x) for schema in real for x in schema.get("enum", [schema.get("const")])]
    if constant.value in choices:
        return None
    return f"the value can never be {constant.value!r}. {suggest(constant.value, choices)}"


@dataclass(frozen=True)
class InnerAgent:
    name: str
    """As a tool of the agent around it."""
    policy: Policy | None


@dataclass(frozen=True)
class ToolTypes:
    name: str
    effect: Effect
    arguments: Object
    result: Callable[[], Object | None]
    is_inner: bool
    aliases: tuple[str, ...] = ()
    tool: Any = None
    """The tool itself."""
    inside: tuple[InnerAgent, ...] = ()
    """The inner agents by way of which it is called, the outermost first."""


def check_fit(policy: Policy, tools: Sequence[ToolTypes], *, are_all_known: bool) -> None:
    """Raise `MachineError` where the task files do not fit the tools.

    `are_all_known` is false while an inner agent has MCP servers that have not been asked.
    """
    by_name: dict[str, list[ToolTypes]] = {}
    for tool in tools:
        for name in (tool.name, *tool.aliases):
            by_name.setdefault(name, []).append(tool)
    for name, place in named_tools(policy):
        if name not in by_name and are_all_known:
            raise place.error(f"the agent has no tool {name!r}. {suggest(name, by_name)}")
    promises = [promise for file in policy.files for promise in file.promises]
    for rule in [*(rule for _, rule in policy.rules), *promises] if are_all_known else ():
        for pattern in (x for x in rule.spec.tools if not fnmatch.filter(by_name, x)):
            hint = suggest(pattern, by_name)
            raise rule.spec.place.error(f"{pattern!r} matches none of the agent's tools. {hint}")
    for task in (task for task in policy.tasks if task.per):
        for tool in (tool for tool in tools if {tool.name, *tool.aliases} & {*task.tools}):
            arguments = tool.arguments.get("properties")
            if arguments is not None and task.per not in arguments:
                raise (task.spec.business.per_place or task.spec.place).error(
                    f"{tool.name} has no argument {task.per!r}. "
                    f"{suggest(str(task.per), arguments)} "
                    "A tool that is about no single one needs no place in this machine."
                )
    _Fields(policy, by_name).check()


def named_tools(policy: Policy) -> Iterator[tuple[str, Place]]:
    for file in policy.files:
        for state in file.spec.states.values():
            yield from ((name, state.place) for name in sorted(state.triggers))
        for spec in (rule.spec for rule in file.rules):
            yield from ((name, spec.place) for name in spec.tools if not is_pattern(name))
    for source in (source for fact in policy.facts for source in fact.sources):
        yield from ((name, source.place) for name in source.tools)


def ungoverned_writes(policy: Policy | None, tools: Sequence[ToolTypes]) -> list[str]:
    """Return the writes that no rule or state restricts, and no file lists as `ungoverned`."""
    writes = [tool for tool in tools if tool.effect != "read"]
    if policy:
        said = {name for task in policy.tasks for name, _ in task.spec.business.ungoverned}
        allows = partial(policy.always_allows, is_write=True)
        writes = [x for x in writes if allows(x.name, *x.aliases, is_inner=x.is_inner)]
        writes = [x for x in writes if x.name not in said]
    return list(dict.fromkeys(tool.name for tool in writes))


class _Fields:
    def __init__(self, policy: Policy, tools: Mapping[str, list[ToolTypes]]) -> None:
        self._policy, self._tools = policy, tools
        self._facts: dict[Fact, Shape] = {}
        self._given: Shape = None
        machines: Object = {}
        for task in policy.tasks:
            state = {"type": "string", "enum": list(task.spec.states)}
            machines[task.name] = (
                {"type": "object", "additionalProperties": state} if task.per else state
            )
        self._states = shape_of({"properties": machines}, {}, "the machines")

    def check(self) -> None:
        # Twice, since a fact may be made of one that stands further down.
        for fact in self._policy.facts * 2:
            supplied = either(*map(self._supplied_by, fact.sources))
            shape = None if fact.initial else supplied
            self._facts[fact] = [TableShape(shape)] if fact.is_table else shape
        for file in self._policy.files:
            self._given = _declared_given(file)
            for rule in file.rules + file.promises:
                is_quote, tools = rule.spec.about == "quote", self._covered(rule.spec)
                shape = self._shape(rule.require, tools, is_condition=not is_quote)
                if is_quote and rule.require.expression.tree.value is not True:
                    _require_words(rule.require, shape)
            for state, notice in file.notices.items():
                entering = {row.trigger for row in file.spec.rows if row.dest == state}
                _require_words(notice, self._shape(notice, sorted(entering)))
            for row in (row for row in file.spec.rows if row.when):
                self._shape(file.conditions[row.conditions[-1]], [row.trigger], is_condition=True)

    def _covered(self, rule: RuleSpec) -> list[str]:
        """Name the tools that a rule covers, and those that it names and that are not known."""
        known = (
            name
            for name, tools in self._tools.items()
            if rule.name_for([name], is_write=any(tool.effect != "read" for tool in tools))
        )
        return list(dict.fromkeys([*(x for x in rule.tools if not is_pattern(x)), *known]))

    def _supplied_by(self, source: Source) -> Shape:
        item = _elements(self._shape(source.each, source.tools)) if source.each else None
        for bound in filter(None, [source.when, source.key]):
            self._shape(bound, source.tools, item)
        return self._shape(source.value, source.tools, item)

    def _shape(
        self,
        bound: BoundExpression,
        names: Sequence[str],
        item: Shape = None,
        *,
        is_condition: bool = False,
    ) -> Shape:
        """Infer a shape. Each tool must have a field, unless `tool` or `has` is asked first."""
        if not all(name in self._tools for name in names):
            return None
        tools = [tool for name in names for tool in self._tools[name]]
        used = {name for each in bound.with_lets for name in each.expression.variables}

        def infer(among: Sequence[ToolTypes], *, trusts_has: bool) -> Shape:
            built_in = {
                "args": either(*map(_arguments, among)),
                "result": either(*map(_result, among)) if "result" in used else None,
                "item": item,
                "states": self._states,
                "given": self._given,
                "text": _plain("string"),
            }
            return Inference(built_in, self._facts, trusts_has=trusts_has).of(
                bound, is_condition=is_condition
            )

        shape = infer(tools, trusts_has=False)
        for tool in tools if len(tools) > 1 and "tool" not in used else ():
            infer([tool], trusts_has=True)
        return shape


def _declared_given(file: Definitions) -> Shape:
    """Return the shape of `given`, unless a let of another file may read more of it."""
    is_alone = all(named in file.own for named in file.names.values() if isinstance(named, Let))
    declared = dict(file.spec.business.given or {})
    return shape_of(declared, declared, "'given'") if declared and is_alone else None


def _require_words(bound: BoundExpression, shape: Shape) -> None:
    if (kinds := kinds_of(_schemas(shape))) and "a text" not in kinds:
        raise bound.expression.place.error(
            f"this must be a text for the user, and is {min(kinds)}. Write string(...) around it."
        )


def _arguments(tool: ToolTypes) -> Shape:
    return shape_of(tool.arguments, tool.arguments, f"the arguments of {tool.name}")


def _result(tool: ToolTypes) -> Shape:
    schema = tool.result()
    shape = schema and shape_of(schema, schema, f"the result of {tool.name}")
    # A text may be JSON, of any shape.
    is_text = any(isinstance(x, Typed) and x.schema.get("type") == "string" for x in shape or ())
    return None if is_text else shape or None


def _elements(shape: Shape) -> Shape:
    """Return the shape of a list's elements, through any lists inside it."""
    for _ in range(8):
        lists = [x for x in shape or () if isinstance(x, Typed) and x.schema.get("type") == "array"]
        if not lists:
            return shape
        shape = either(*(shape_of(x.schema.get("items"), x.root, x.origin) for x in lists))
    return None
