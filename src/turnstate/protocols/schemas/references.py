"""Bring a schema into one plain form: the 2020 draft, with its references inlined."""

from collections import deque
from typing import Any

from turnstate.protocols.schemas.walking import map_children
from turnstate.protocols.values import JSON, Object

_MAX_INLINED_REFERENCES = 2000
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ONLY_FOR_REFERENCES = (
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor"),
    *("$defs", "definitions"),
)


def simplify(schema: Object) -> Object:
    """Inline references, which Ollama cannot follow, and drop titles, which only cost tokens.

    A reference to a schema from within itself has to stay.
    """
    definitions = schema.get("$defs", {})
    kept: list[str] = []
    budget = _MAX_INLINED_REFERENCES

    def visit(node: Object, inside: tuple[str, ...]) -> Object:
        nonlocal budget
        node = {k: v for k, v in node.items() if k not in ("title", "$defs", "discriminator")}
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
    """In the 2020 draft, and with each local reference, in whichever form, as one into `$defs`.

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
        plain = _in_todays_draft({k: v for k, v in node.items() if k not in _ONLY_FOR_REFERENCES})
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
