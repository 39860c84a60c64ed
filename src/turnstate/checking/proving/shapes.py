"""What arguments, results and `given` may be: as a schema says, or else as the files use them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jsonschema import Draft202012Validator

from turnstate.checking.tools import KnownTool, Tools
from turnstate.protocols.schemas import alternatives
from turnstate.protocols.values import JSON, Object
from turnstate.task.cel.functions import OVERLOADS
from turnstate.task.cel.tree import AND, CHOICE, INDEX, OR, Node
from turnstate.task.cel.values import kind_of
from turnstate.task.definitions import BoundExpression, Fact, Let
from turnstate.task.policy import Policy

NUMBERS = ("int", "double", "number")
"""A `number` is one of which it is not known whether it is whole."""
JSON_KINDS = frozenset({"null_type", "bool", "number", "string", "list", "map"})
DEEPEST = 6
_FROM_SCHEMA = {"null": "null_type", "boolean": "bool", "integer": "int", "array": "list"}
_FROM_SCHEMA |= {"object": "map", "string": "string", "number": "number"}
_BETWEEN_ALIKE = ("_<_", "_<=_", "_>_", "_>=_", "_+_", "_-_", "min", "max")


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


@dataclass(eq=False)
class Use:
    """How expressions use a value. Values that flow into one another share one."""

    kinds: set[str] = field(default_factory=set)
    hint: str | None = None
    """Its kind, if nothing else says."""
    fields: "dict[str, Use]" = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    is_compared: bool = False
    """Whether `==` or `in` is given it. They take a null, where all else would fail."""
    inner: "dict[str, Use]" = field(default_factory=dict)
    """Its `element` and its `key`, once they are used."""
    is_table: bool = False
    same_as: "Use | None" = None

    @property
    def root(self) -> "Use":
        use = self
        while use.same_as:
            use = use.same_as
        return use

    def part(self, name: str) -> "Use":
        return self.root.inner.setdefault(name, Use())

    def field(self, name: str) -> "Use":
        self.root.kinds.add("map")
        return self.root.fields.setdefault(name, Use())

    def join(self, other: "Use") -> "Use":
        if (own := self.root) is not (other := other.root):
            other.same_as, own.hint = own, own.hint or other.hint
            own.kinds |= other.kinds
            own.is_table |= other.is_table
            own.is_compared |= other.is_compared
            own.optional |= other.optional
            for name, use in list(other.fields.items()):
                own.root.fields.setdefault(name, use).join(use)
            for name, use in list(other.inner.items()):
                own.root.inner.setdefault(name, use).join(use)
        return self


def shape_of(schema: JSON, root: Object, use: Use | None, number: str, depth: int = 0) -> Shape:
    """Return what a schema allows. Where it says nothing, the use does.

    `number` is the kind of a schema's `number`: a tool gets a fraction, but may return any.
    """
    use = (use or Use()).root
    members = alternatives(schema, root) if isinstance(schema, dict) else []
    if depth > DEEPEST or not members or not all(map(_kinds_in, members)):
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


def _choices_in(member: Object) -> list[JSON] | None:
    choices: list[JSON] | None = [member["const"]] if "const" in member else member.get("enum")
    return None if any(isinstance(x, dict | list) for x in choices or ()) else choices


def _kinds_in(member: Object) -> set[str]:
    named = member.get("type", "object" if "properties" in member else [])
    kinds = {_FROM_SCHEMA[x] for x in ([named] if isinstance(named, str) else named)}
    return kinds or {
        kind_of(x) if type(x) is not float else "number" for x in _choices_in(member) or ()
    }


def _of_member(member: Object, root: Object, use: Use, number: str, depth: int) -> Shape:
    kinds = {number if kind == "number" else kind for kind in _kinds_in(member)}
    shape = Shape(kinds, choices=_choices_in(member), schema=member)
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
    kinds = use.kinds & JSON_KINDS
    if kinds <= {"null_type"}:
        kinds.add(use.hint or "string")
    fields = {name: _as_used(part, depth + 1) for name, part in use.fields.items()}
    is_container = not kinds.isdisjoint(["list", "map"])
    element = _as_used(use.part("element"), depth + 1) if is_container else None
    return Shape(kinds | ({"null_type"} if use.is_compared else set()), fields, element=element)


class Inputs:
    """The shapes of all that comes from outside the files."""

    def __init__(self, policies: Sequence[Policy], tools: Tools) -> None:
        self._given = Use({"map"})
        self._facts: dict[Fact, Use] = {}
        self._alike: list[tuple[Use, Use]] = []
        self._look_ups: list[tuple[Use, Use]] = []
        self._keys: list[Use] = []
        calls = {tool: {"args": Use({"map"}), "result": Use()} for tool in tools.values()}
        for policy in policies:
            for tool, names in calls.items():
                self._read_for(policy, tool, names)
            for promise in (x for file in policy.files for x in file.promises):
                if not promise.is_about_calls:
                    self._of(promise.require, {}).root.kinds.add("bool")
        # Only now is it known whether an `in` asks for a key or for an element.
        for container, key in self._look_ups:
            is_map = "map" in container.root.kinds
            self._alike.append((container.part("key" if is_map else "element"), key))
        self._spread_kinds()
        for kinds in (key.root.kinds for key in self._keys):
            kinds.update(["string"] if kinds & {"map", "list"} else [])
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
        self.given = shape_of(given, given, self._given, "number")
        undeclared = self._given.fields.keys() - given["properties"].keys()
        self.given.required |= undeclared - self._given.optional

    @property
    def has_untyped_numbers(self) -> bool:
        shapes = [self.given, *self.arguments.values(), *self.results.values()]
        for shape in shapes:
            shapes += [*shape.fields.values(), *filter(None, [shape.element])]
        return any("number" in shape.kinds for shape in shapes)

    def _read_for(self, policy: Policy, tool: KnownTool, names: dict[str, Use]) -> None:
        for bound, is_condition in _conditions(policy, tool):
            use = self._of(bound, dict(names))
            use.root.kinds.update(["bool"] if is_condition else [])
        for task in (task for task in policy.tasks if task.name_for(tool.names) in task.tools):
            if task.per:
                names["args"].field(task.per)
            rows = (row for row in task.spec.rows if row.trigger in tool.names)
            for guard in (x for row in rows for x in row.conditions + row.unless):
                if guard.partition(".")[0] == "result":
                    use = names["result"]
                    for name in guard.split(".")[1:]:
                        use = use.field(name)
                    use.root.kinds.add("bool")
        for _, fact, source in policy.sources_for(tool.names):
            known = dict(names)
            if source.each:
                listed = self._of(source.each, known)
                listed.root.kinds.add("list")
                known["item"] = listed.part("element")
            if source.when:
                self._of(source.when, known).root.kinds.add("bool")
            row = self._fact(fact).part("element") if fact.is_table else self._fact(fact)
            row.join(self._of(source.value, known))
            if source.key:
                self._keys.append(key := self._of(source.key, known))
                self._alike.append((self._fact(fact).part("key"), key))

    def _fact(self, fact: Fact) -> Use:
        if fact not in self._facts:
            self._facts[fact] = Use({"map"}, is_table=True) if fact.is_table else Use()
            if fact.initial:
                self._alike.append((self._facts[fact], self._of(fact.initial, {})))
        return self._facts[fact]

    def _spread_kinds(self) -> None:
        """Give a value the kind, or else the hint, of one that it is compared with.

        Where two uses disagree it may be either, or a slip in one would rule out all real calls.
        """
        pairs = [(x.root, y.root) for pair in self._alike for x, y in (pair, pair[::-1])]
        for _ in pairs:
            before = [(len(use.kinds), use.hint) for use, _ in pairs]
            for use, other in pairs:
                if use.kinds.isdisjoint(other.kinds - {"null_type"}):
                    use.kinds |= other.kinds - {"null_type"}
                    use.hint = use.hint or other.hint
            if before == [(len(use.kinds), use.hint) for use, _ in pairs]:
                return

    def _of(self, bound: BoundExpression, known: dict[Any, Use]) -> Use:
        return self._walk(bound.expression.tree, bound.names, known, {})

    def _walk(
        self,
        node: Node,
        names: Mapping[str, Fact | Let],
        known: dict[Any, Use],
        local: dict[str, Use],
    ) -> Use:
        if node.kind == "constant":
            return Use({_json_kind(kind_of(node.value))})
        if node.kind == "name":
            return local.get(node.name) or self._named(node.name, names, known)
        if node.kind in ("field", "has") and node.parts == (Node("name", "facts"),):
            return self._named(node.name, names, known) if node.kind == "field" else Use({"bool"})
        if node.kind == "loop":
            over = self._walk(node.parts[0], names, known, local)
            over.root.hint = over.root.hint or "list"
            inside = {
                **local,
                node.value: over.part("key" if "map" in over.root.kinds else "element"),
            }
            return _of_loop(
                node, inside, [self._walk(x, names, known, inside) for x in node.parts[1:]]
            )
        parts = [self._walk(part, names, known, local) for part in node.parts]
        if node.kind in ("field", "has"):
            parts[0].root.optional.update([node.name] if node.kind == "has" else [])
            return (
                _field_of(parts[0], node.name) if node.kind == "field" else _tested(parts[0], node)
            )
        if node.kind == "call":
            return self._call(node, parts)
        built = Use({node.kind})
        if node.kind == "list":
            self._alike += ((built.part("element"), part) for part in parts)
        else:
            self._alike += ((built.part("key"), key) for key in parts[::2])
            for key, value in zip(node.parts[::2], parts[1::2], strict=True):
                built.field(str(key.value)).join(value)
                self._alike.append((built.part("element"), value))
        return built

    def _named(self, name: str, names: Mapping[str, Fact | Let], known: dict[Any, Use]) -> Use:
        if isinstance(named := names.get(name), Let):
            if named not in known:
                known[named] = self._of(named.value, known)
            return known[named]
        if named:
            return self._fact(named)
        return self._given if name == "given" else known.get(name) or Use()

    def _call(self, node: Node, parts: list[Use]) -> Use:
        name, first = node.name, parts[0].root
        if name in (AND, OR, "!_", CHOICE):
            for part in parts[:1] if name == CHOICE else parts:
                part.root.kinds.add("bool")
            return parts[1].join(parts[2]) if name == CHOICE else Use({"bool"})
        if name in (INDEX, "@in"):
            return self._look_up(node, *(parts if name == INDEX else parts[::-1]))
        if name in ("_==_", "_!=_"):
            self._alike.append((parts[0], parts[1]))
            for part in parts:
                part.root.is_compared = True
            return Use({"bool"})
        if name == "type":
            first.kinds |= JSON_KINDS
        return self._overloaded(name, parts)

    def _look_up(self, node: Node, container: Use, key: Use) -> Use:
        is_index, written = node.name == INDEX, node.parts[node.name == INDEX].value
        key.root.is_compared |= not is_index
        container.root.optional.update(
            [written] if isinstance(written, str) and not is_index else []
        )
        if isinstance(written, str) and (is_index or "map" in container.root.kinds):
            found = _field_of(container, written)
            return found if is_index else Use({"bool"})
        if is_index and "list" not in container.root.kinds:
            is_place = "number" in key.root.kinds and "map" not in container.root.kinds
            container.root.kinds.add("list" if is_place else "map")
        container.root.hint = container.root.hint or "list"
        if "map" in container.root.kinds or not is_index:
            self._look_ups.append((container, key))
        else:
            key.root.kinds.add("number")
        return container.part("element") if is_index else Use({"bool"})

    def _overloaded(self, name: str, parts: list[Use]) -> Use:
        fitting = {x: y for x, y in OVERLOADS[name].items() if len(x) == len(parts)}
        returned = {_json_kind(overload.returns or "") for overload in fitting.values()}
        result = Use(returned - {""} if len(returned) == 1 else set())
        for place, part in enumerate(parts):
            kinds = {_json_kind(signature[place]) for signature in fitting} & JSON_KINDS
            part.root.kinds.update(kinds if len(kinds) == 1 else [])
            liked = ["string"] if name == "timestamp" else ["list"] if name == "size" else []
            hints = (x for x in [*liked, "number", "string"] if x in kinds)
            part.root.hint = part.root.hint or (None if name == "string" else next(hints, None))
        if name in _BETWEEN_ALIKE and len(parts) == 2:
            self._alike.append((parts[0], parts[1]))
            self._alike += [] if result.kinds else [(result, parts[0])]
        elif name in ("sum", "min", "max"):
            parts[0].part("element").root.kinds.add("number")
            result.kinds.add("number")
        return result


def _json_kind(kind: str) -> str:
    return "number" if kind in NUMBERS else kind


def _field_of(owner: Use, name: str) -> Use:
    return owner.part("element") if owner.root.is_table else owner.field(name)


def _tested(owner: Use, node: Node) -> Use:
    owner.field(node.name)
    return Use({"bool"})


def _of_loop(node: Node, inside: Mapping[str, Use], parts: list[Use]) -> Use:
    for test in parts[:-1] if node.name == "map" else parts:
        test.root.kinds.add("bool")
    if node.name not in ("map", "filter"):
        return Use({"bool"})
    return Use({"list"}, inner={"element": parts[-1] if node.name == "map" else inside[node.value]})


def _conditions(policy: Policy, tool: KnownTool) -> Iterator[tuple[BoundExpression, bool]]:
    for file in policy.files:
        for rule in file.rules + file.promises:
            if tool.name_in(rule.spec):
                yield rule.require, rule.spec.about != "quote"
        for row in (row for row in file.spec.rows if row.when and row.trigger in tool.names):
            yield file.conditions[row.conditions[-1]], True


def _reads_result(policy: Policy, tool: KnownTool) -> bool:
    rows = (row for task in policy.tasks for row in task.spec.rows if row.trigger in tool.names)
    bounds = [bound for bound, _ in _conditions(policy, tool)]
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
