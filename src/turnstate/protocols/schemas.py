"""Walk a JSON Schema, follow its references, and bring it into one plain form."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from turnstate.protocols.values import JSON, Object, from_keys, json_text, without

_ONE_SCHEMA = (
    "items", "additionalProperties", "propertyNames", "not", "contains", "if", "then", "else",
    "unevaluatedItems", "unevaluatedProperties",
)  # fmt: skip
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs")
STRUCTURE = {*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, "$ref"}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_MOST_REFERENCES_IN_A_ROW = 20


_MAX_INLINED_REFERENCES = 2000
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ONLY_FOR_REFERENCES = (
    "$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor",
    "$defs", "definitions",
)  # fmt: skip


def map_children(schema: Object, change: Callable[[Object], Object]) -> Object:
    def visit(child: JSON) -> JSON:
        return change(child) if isinstance(child, dict) else child

    changed = dict(schema)
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            changed[key] = visit(value)
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            changed[key] = [visit(child) for child in value]
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            changed[key] = {name: visit(child) for name, child in value.items()}
    return changed


def subschemas(schema: Object) -> Iterator[Object]:
    found = [schema]
    for current in found:
        map_children(current, lambda child: found.append(child) or child)  # type: ignore[func-returns-value]
    return iter(found)


def in_words(node: Object, keywords: Object) -> Object:
    """Return the node with `keywords` in its description, where a model still reads them."""
    if not keywords:
        return node
    return node | {"description": f"{node.get('description', '')} {json_text(keywords)}".strip()}


def union_paths(node: JSON, root: Object, depth: int = 0) -> Iterator[list[Object]]:
    """Yield, for each member of a union, the schemas that lead to it through any references.

    A path ends with the member, which is `{}` if a reference leads nowhere or round in a circle.
    """
    if not isinstance(node, dict) or depth > _MOST_REFERENCES_IN_A_ROW:
        yield [{}]
        return
    members = node.get("anyOf") or node.get("oneOf") or []
    if isinstance(reference := node.get("$ref"), str):
        members = [from_keys(root, reference.split("/")[1:])]
    if not members:
        yield [node]
    for member in members:
        yield from ([node, *path] for path in union_paths(member, root, depth + 1))


def alternatives(node: JSON, root: Object) -> list[Object]:
    """Return a union's members, each with the keywords around it. Any other schema is its own."""
    found = []
    for *around, member in union_paths(node, root):
        for outer in reversed(around):
            member = merged(without(outer, "$ref", "anyOf", "oneOf"), member)
        found.append(member)
    return found


def merged(one: Object, other: Object) -> Object:
    """Return one schema with the properties of both, for a value that must fit both."""
    both = one | other
    if "properties" in one and "properties" in other:
        shared = {
            name: merged(part, other["properties"][name])
            for name, part in one["properties"].items()
            if isinstance(part, dict) and isinstance(other["properties"].get(name), dict)
        }
        both["properties"] = one["properties"] | other["properties"] | shared
    if "required" in one and "required" in other:
        both["required"] = list(dict.fromkeys([*one["required"], *other["required"]]))
    return both


def type_of(value: JSON) -> str:
    return "null" if value is None else _JSON_TYPES.get(type(value), "object")


def admits(node: Object, kind: str) -> bool:
    """Return whether a value of the JSON type `kind` may fit a schema that is no union."""
    named = node.get("type") or list(map(type_of, choices_of(node)))
    kinds = [named] if isinstance(named, str) else named
    return not kinds or kind in kinds or (kind == "integer" and "number" in kinds)


def choices_of(node: Object) -> list[JSON]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def simplify(schema: Object) -> Object:
    """Inline references, which Ollama cannot follow, and drop titles, which only cost tokens.

    A reference to a schema from within itself has to stay.
    """
    definitions = schema.get("$defs", {})
    kept: list[str] = []
    budget = _MAX_INLINED_REFERENCES

    def visit(node: Object, inside: tuple[str, ...]) -> Object:
        nonlocal budget
        node = without(node, "title", "$defs", "discriminator")
        name = str(node.get("$ref", "")).removeprefix("#/$defs/")
        if name in definitions:
            if name not in inside and (budget := budget - 1) >= 0:
                del node["$ref"]
                return visit(definitions[name] | node, (*inside, name))
            if name not in kept:
                kept.append(name)
        return map_children(node, lambda child: visit(child, inside))

    simple = visit(schema, ())
    for name in kept:
        simple.setdefault("$defs", {})[name] = visit(definitions[name], (name,))
    return simple


def bundled(schema: Object) -> Object:
    """Return the schema in the 2020 draft, with every local reference pointing into `$defs`.

    Raises `LookupError` for one that leads out of the schema, or nowhere.
    """
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012, specification_with

    specification = specification_with(str(schema.get("$schema")), default=DRAFT202012)
    names: dict[int, str] = {}
    targets = deque[tuple[str, Any]]()

    def visit(node: JSON, resolver: Any) -> Object:
        if not isinstance(node, dict):
            return {} if node else {"not": {}}
        inside = resolver.in_subresource(specification.create_resource(node))
        plain = _in_todays_draft(without(node, *_ONLY_FOR_REFERENCES))
        for reference in [plain.pop(key) for key in _REFERENCES if key in plain]:
            try:
                target = inside.lookup(reference)
            except Unresolvable:
                raise LookupError(reference) from None
            if id(target.contents) not in names:
                name = reference.rpartition("/")[2]
                is_usable = name.isidentifier() and name not in names.values()
                names[id(target.contents)] = name if is_usable else f"part-{len(names) + 1}"
                targets.append((names[id(target.contents)], target))
            plain["$ref"] = f"#/$defs/{names[id(target.contents)]}"
        return map_children(plain, lambda child: visit(child, inside))

    whole = visit(schema, Registry().resolver_with_root(specification.create_resource(schema)))
    while targets:
        name, target = targets.popleft()
        whole.setdefault("$defs", {})[name] = visit(target.contents, target.resolver)
    return whole


def _in_todays_draft(node: Object) -> Object:
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", {})
    for name, need in node.pop("dependencies", {}).items():
        keyword = "dependentRequired" if isinstance(need, list) else "dependentSchemas"
        node[keyword] = node.get(keyword, {}) | {name: need}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    return node
