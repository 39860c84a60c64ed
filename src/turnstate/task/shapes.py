"""Follow the tools' types through an expression, to find what cannot be right."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from turnstate.machine.document import suggest
from turnstate.protocols.values import JSON, Object
from turnstate.task.cel.tree import CHOICE, INDEX, Node, walk
from turnstate.task.definitions import Bound, Fact, Let
from turnstate.task.operands import Schemas, kinds_of, mistake_in, unknown_choice

_WHOLE_EXPRESSION = "this value"
_RETURNS = {"timestamp": "time", "double": "number", "int": "integer", "size": "integer"}


@dataclass(frozen=True)
class Typed:
    """A value that a JSON Schema describes."""

    schema: Object
    root: Object
    origin: str
    """For messages, such as "the result of find_order"."""


@dataclass(frozen=True)
class Table:
    rows: "Shape"


Shape = list[Typed | Table] | None
"""What a value may be. None if that is not known."""


def shape_of(schema: JSON, root: Object, origin: str) -> Shape:
    found = list(_alternatives(schema, root, 0))
    return None if None in found else [Typed(x, root, origin) for x in found if x]


def _alternatives(schema: JSON, root: Object, depth: int) -> Iterator[Object | None]:
    if not isinstance(schema, dict) or depth > 20 or schema.keys() & {"allOf", "if"}:
        yield None
    elif isinstance(reference := schema.get("$ref"), str):
        target: JSON = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        yield from _alternatives(target, root, depth + 1)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        yield from [schema] * ("properties" in schema)
        for member in members:
            yield from _alternatives(member, root, depth + 1)
    else:
        yield schema if schema.keys() & {"type", "properties"} else None


def _plain(kind: str) -> Shape:
    return [Typed({"type": kind}, {}, _WHOLE_EXPRESSION)] if kind else None


def _schemas(shape: Shape) -> Schemas:
    return [x.schema if isinstance(x, Typed) else {"type": "object"} for x in shape or ()]


def either(*shapes: Shape) -> Shape:
    return None if None in shapes else [each for shape in shapes for each in shape or ()]


def _field(shape: Shape, name: str | None) -> Shape:
    """A name of None is any key, or any element. The result is empty if there is no such field."""
    found: list[Shape] = []
    for each in shape or ():
        if isinstance(each, Table):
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
            found += [shape_of(more, each.root, each.origin)] * (more is not False)
    return None if shape is None else either(*found)


class Inference:
    """For the expressions of one call."""

    def __init__(
        self, built_in: Mapping[str, Shape], facts: Mapping[Fact, Shape], *, trusts_has: bool
    ) -> None:
        self._built_in, self._facts, self._trusts_has = built_in, facts, trusts_has
        self._lets: dict[Let, Shape] = {}

    def of(self, bound: Bound, *, is_condition: bool = False) -> Shape:
        """Raises `MachineError` for a field that cannot be there, or a value of the wrong type."""
        shape = self._of(bound.expression.tree, bound, {})
        if is_condition and (kinds := kinds_of(_schemas(shape))) and "true or false" not in kinds:
            raise bound.expression.place.error(f"this must be true or false, and is {min(kinds)}.")
        return shape

    def _of(self, node: Node, bound: Bound, local: Mapping[object, Shape]) -> Shape:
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
        if (
            node.name == INDEX
            and node.parts[1].kind == "constant"
            and isinstance(key := node.parts[1].value, str)
        ):
            return self._checked_field(node, key, parts[0], bound)
        if node.name == INDEX:
            return _field(parts[0], None) or None
        mistakes = [mistake_in(node, list(map(_schemas, parts)))]
        if node.name == "@in" and node.parts[1].kind == "list":
            mistakes += (unknown_choice(each, _schemas(parts[0])) for each in node.parts[1].parts)
        if mistake := next(filter(None, mistakes), None):
            raise bound.expression.place.error(mistake)
        return either(*parts[1:]) if node.name == CHOICE else _plain(_RETURNS.get(node.name, ""))

    def _named(self, name: str, bound: Bound) -> Shape:
        if isinstance(named := bound.names.get(name), Let):
            if named not in self._lets:
                self._lets[named] = self.of(named.value)
            return self._lets[named]
        if named:
            return self._facts.get(named)
        return _plain("time") if name == "now" else self._built_in.get(name)

    def _checked_field(self, node: Node, name: str, shape: Shape, bound: Bound) -> Shape:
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
