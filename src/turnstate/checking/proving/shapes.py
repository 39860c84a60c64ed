"""What arguments, results and `given` may be: as a schema says, or else as the files use them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jsonschema import Draft202012Validator

from turnstate.checking.tools import KnownTool, Tools
from turnstate.checking.uses import (
    DEEPEST,
    JSON_KINDS,
    NUMBERS,
    Use,
    Uses,
    choices_in,
    conditions_on,
    kinds_in,
)
from turnstate.protocols.schemas import alternatives
from turnstate.protocols.values import JSON, Object
from turnstate.task.policy import Policy


@dataclass(eq=False)
class Shape:
    kinds: set[str] = field(default_factory=set)
    fields: "dict[str, Shape]" = field(default_factory=dict)
    required: set[str] = field(default_factory=set)
    element: "Shape | None" = None
    """That of a list's elements, and of a map's other fields. None stands for anything."""
    is_closed: bool = False
    """Whether a map has no other fields."""
    choices: list[JSON] | None = None
    schema: Object = field(default_factory=dict)
    """For its bounds and its format."""
    is_checked: bool = True
    """Whether a proof may rely on the bounds and choices. A search keeps to them anyway."""

    def distrust(self) -> None:
        """Allow for values that get past the schema, as a default or by way of a validator."""
        if self is not ANYTHING:
            self.is_checked = False
            for part in filter(None, [*self.fields.values(), self.element]):
                part.distrust()

    def allow_default(self, default: JSON) -> None:
        """Allow for a default, which nothing validates."""
        if default is None:
            self.kinds.add("null_type")
            self.choices = self.choices and [*self.choices, None]
        elif isinstance(default, list | dict):
            if default or "minItems" in self.schema:
                self.distrust()
                if self.element and "double" in self.element.kinds:
                    self.element.kinds = self.element.kinds - {"double"} | {"number"}
        elif not Draft202012Validator(self.schema).is_valid(default):
            self.distrust()

    def absorb(self, other: "Shape", depth: int = 0) -> None:
        """Grow to allow all that the other allows, apart from bounds and choices."""
        if depth > DEEPEST:
            other = ANYTHING
        if "map" in other.kinds:
            is_first = "map" not in self.kinds
            self.required = {*other.required} if is_first else self.required & other.required
            self.is_closed = other.is_closed and (is_first or self.is_closed)
            for name in [*other.fields, *self.fields]:
                if name not in self.fields:
                    self.fields[name] = Shape()
                    if not (is_first or self.is_closed):
                        self.fields[name].absorb(self.element or ANYTHING, depth + 1)
                if part := other.field(name):
                    self.fields[name].absorb(part, depth + 1)
        if "list" in other.kinds or ("map" in other.kinds and not other.is_closed):
            is_first = self.element is None and self.kinds.isdisjoint(["list", "map"])
            if other.element is None:
                self.element = None
            elif is_first or self.element:
                self.element = self.element or Shape()
                self.element.absorb(other.element, depth + 1)
        self.kinds |= other.kinds
        if len(self.kinds.intersection(NUMBERS)) > 1:
            self.kinds = self.kinds.difference(NUMBERS) | {"number"}

    def field(self, name: str) -> "Shape | None":
        return self.fields.get(name) or (None if self.is_closed else self.element or ANYTHING)

    @property
    def outline(self) -> object:
        """The same for two shapes that allow the same."""
        fields = sorted((name, part.outline) for name, part in self.fields.items())
        element = self.element and self.element.outline
        return sorted(self.kinds), fields, sorted(self.required), self.is_closed, element


ANYTHING = Shape({*JSON_KINDS, "timestamp", "duration"})


def shape_of(schema: JSON, root: Object, use: Use | None, number: str, depth: int = 0) -> Shape:
    """Return what a schema allows. Where it says nothing, the use does.

    `number` is the kind of a schema's `number`: a tool gets a fraction, but may return any.
    """
    use = (use or Use()).root
    members = alternatives(schema, root) if isinstance(schema, dict) else []
    if depth > DEEPEST or not members or not all(map(kinds_in, members)):
        return _as_used(use, depth)
    shapes = [_of_member(member, root, use, number, depth) for member in members]
    if len(shapes) == 1:
        return shapes[0]
    joint = Shape()
    for shape in shapes:
        joint.absorb(shape)
    if all(shape.choices or shape.kinds == {"null_type"} for shape in shapes):
        joint.choices = [choice for shape in shapes for choice in shape.choices or [None]]
    real = [shape for shape in shapes if shape.kinds != {"null_type"}]
    joint.schema = real[0].schema if len(real) == 1 else {}
    return joint


def _of_member(member: Object, root: Object, use: Use, number: str, depth: int) -> Shape:
    kinds = {number if kind == "number" else kind for kind in kinds_in(member)}
    shape = Shape(kinds, choices=choices_in(member), schema=member)
    properties: Object = member.get("properties", {})
    others = member.get("items" if "list" in kinds else "additionalProperties")
    if "patternProperties" in member or "prefixItems" in member:
        others = None
    if not kinds.isdisjoint(["list", "map"]):
        shape.element = shape_of(others, root, use.inner.get("element"), number, depth + 1)
    if "map" in kinds:
        # A tool gets its arguments with their defaults, and pydantic writes a result's out.
        with_defaults = (x for x, y in properties.items() if isinstance(y, dict) and "default" in y)
        shape.required = {*member.get("required", ()), *with_defaults} & {*properties}
        shape.is_closed = others is False
        for name in [*properties, *(() if shape.is_closed else use.fields)]:
            part = properties.get(name, others)
            shape.fields[name] = shape_of(part, root, use.fields.get(name), number, depth + 1)
            if isinstance(part, dict) and "default" in part and depth < DEEPEST:
                shape.fields[name].allow_default(part["default"])
    return shape


def _as_used(use: Use, depth: int) -> Shape:
    if depth > DEEPEST:
        return ANYTHING
    use = use.root
    kinds = use.likely_kinds | (use.kinds & {"null_type"})
    fields = {name: _as_used(part, depth + 1) for name, part in use.fields.items()}
    is_container = not kinds.isdisjoint(["list", "map"])
    element = _as_used(use.part("element"), depth + 1) if is_container else None
    return Shape(kinds | ({"null_type"} if use.takes_null else set()), fields, element=element)


class Inputs:
    """The shapes of all that comes from outside the files."""

    def __init__(self, policies: Sequence[Policy], tools: Tools) -> None:
        uses = Uses(policies, tools)
        calls = uses.calls
        self.arguments = {
            tool: shape_of(tool.arguments, tool.arguments or {}, names["args"], "double")
            for tool, names in calls.items()
        }
        for tool in (tool for tool in calls if tool.has_validators):
            self.arguments[tool].distrust()
        self.results = {tool: _of_result(tool, names["result"]) for tool, names in calls.items()}
        self.with_results_read = {x for x in calls if any(_reads_result(y, x) for y in policies)}
        declared = [x.spec.business.given for policy in policies[:1] for x in policy.files]
        given: Object = {"type": "object", "properties": {}, "required": []}
        for each in filter(None, declared):
            given["properties"] |= each["properties"]
            given["required"] += each["required"]
        self.given = shape_of(given, given, uses.given, "number")
        undeclared = uses.given.fields.keys() - given["properties"].keys()
        self.given.required |= undeclared - uses.given.optional

    @property
    def has_untyped_numbers(self) -> bool:
        shapes = [self.given, *self.arguments.values(), *self.results.values()]
        for shape in shapes:
            shapes += [*shape.fields.values(), *filter(None, [shape.element])]
        return any("number" in shape.kinds for shape in shapes)


def _reads_result(policy: Policy, tool: KnownTool) -> bool:
    rows = (row for task in policy.tasks for row in task.spec.rows if row.trigger in tool.names)
    bounds = [bound for bound, _ in conditions_on(policy, tool)]
    for _, _, source in policy.sources_for(tool.names):
        bounds += filter(None, [source.value, source.when, source.key, source.each])
    return any("result" in x.variables for x in bounds) or any(row.is_guarded for row in rows)


def _of_result(tool: KnownTool, use: Use) -> Shape:
    """A text that holds JSON is parsed, so it may be whatever container the files take it for."""
    shape = shape_of(tool.result, tool.result or {}, use, "number")
    if "string" in shape.kinds and tool.result and not shape.choices:
        joint, parsed = Shape(), _as_used(use, 0)
        if parsed.kinds.isdisjoint(["map", "list"]):
            parsed = Shape({"map", "list"})
        for each in (parsed, shape):
            joint.absorb(each)
        return joint
    return shape
