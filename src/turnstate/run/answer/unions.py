"""Unions whose members a model's JSON would not tell apart.

Pydantic takes the first member that fits. So a bad `Flight` would pass as `NoFlightFound`, and
`Reject(reason)` as `Approve(reason)`.
"""

import operator
from collections import Counter
from functools import reduce
from itertools import combinations
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic

from turnstate.errors import UsageError
from turnstate.protocols.schemas import simplify, subschemas
from turnstate.protocols.values import Object

_CONTAINERS = (list, tuple, dict)


def with_named_members(annotation: Any) -> Any:
    """The same type, in which such a member is written `{"kind": NAME, "data": ...}`."""
    annotation = _unaliased(annotation)
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        if any(getattr(note, "discriminator", None) for note in parts[1:]):
            return annotation
        return Annotated[(with_named_members(parts[0]), *parts[1:])]
    if origin in (Union, UnionType):
        return _named_union(_members(annotation))
    if origin in _CONTAINERS or getattr(origin, "__module__", None) == "collections.abc":
        return origin[tuple(map(with_named_members, parts))]
    return annotation


def _unaliased(annotation: Any) -> Any:
    """The value of a `type` statement, unless it refers to itself."""
    value = getattr(annotation, "__value__", None) if not get_origin(annotation) else None
    if value is None or "$defs" in simplify(pydantic.TypeAdapter(annotation).json_schema()):
        return annotation
    return _unaliased(value)


def _members(union: Any) -> list[Any]:
    if get_origin(union := _unaliased(union)) not in (Union, UnionType):
        return [union]
    return [member for part in get_args(union) for member in _members(part)]


def _union(members: list[Any]) -> Any:
    return reduce(operator.or_, members)


def _named_union(members: list[Any]) -> Any:
    real = [member for member in members if member is not NoneType]
    schemas = [simplify(pydantic.TypeAdapter(member).json_schema()) for member in real]
    if not any(_overlap(*pair) for pair in combinations(schemas, 2)):
        return _union(list(map(with_named_members, members)))
    names, wrappers = Counter[str](), []
    for member in real:
        names[name := _name_of(member)] += 1
        name += f" {names[name]}" * (names[name] > 1)
        fields: Any = {"kind": (Literal[name], ...), "data": (with_named_members(member), ...)}
        wrappers.append(pydantic.create_model("Member", **fields))
    named = Annotated[  # type: ignore[valid-type]
        _union(wrappers),
        pydantic.Field(discriminator="kind"),
        pydantic.AfterValidator(operator.attrgetter("data")),
    ]
    return named if len(real) == len(members) else named | None


def _name_of(member: Any) -> str:
    if get_origin(member) is Annotated:
        return _name_of(get_args(member)[0])
    name = getattr(get_origin(member) or member, "__name__", None) or str(member)
    return f"{name}[{', '.join(map(_name_of, parts))}]" if (parts := get_args(member)) else name


def _overlap(one: Object, other: Object) -> bool:
    """Whether one JSON value could be meant for either."""
    if {*one, *other} & {"enum", "const"}:
        return False
    types = {str(one.get("type")), str(other.get("type"))}
    return (len(types) == 1 or "None" in types) and not _differ_in_a_tag(one, other)


def _differ_in_a_tag(one: Object, other: Object) -> bool:
    """Whether both are objects, and a required field with fixed values says which is which."""

    def values(schema: Object, name: str) -> list[Any]:
        field = schema["properties"].get(name, {})
        return [field["const"]] if "const" in field else list(field.get("enum", ()))

    if not ("properties" in one and "properties" in other):
        return False
    return any(
        (ours := values(one, name))
        and (theirs := values(other, name))
        and not any(value in theirs for value in ours)
        for name in {*one.get("required", ())} & {*other.get("required", ())}
    )


def has_lookalikes(schema: Object, what: str) -> bool:
    """Whether a union has a class among its members that a value meant for another could pass as.

    Raises if not even their fields tell two members apart.
    """
    pairs = [
        (one, other)
        for part in subschemas(schema)
        for one, other in combinations(part.get("anyOf", ()), 2)
        if "null" not in (one.get("type"), other.get("type"))
        and (_holds_class(one) or _holds_class(other))
        and not _differ_in_a_tag(one, other)
    ]
    for one, other in pairs:
        if _are_alike(one, other):
            fields = next(part["properties"] for part in subschemas(one) if "properties" in part)
            raise UsageError(
                f"{what} has a union of two classes with the same fields "
                f"({', '.join(fields) or 'none'}), so a model cannot say which it "
                'means. Give each a field of its own, as in kind: Literal["approve"].'
            )
    return bool(pairs)


def _holds_class(schema: Object) -> bool:
    return any("properties" in part for part in subschemas(schema))


def _are_alike(one: Object, other: Object) -> bool:
    """Whether they differ in no more than descriptions, defaults and limits."""
    if any(one.get(key) != other.get(key) for key in ("type", "enum", "const", "$ref")):
        return False
    ours, theirs = _parts(one), _parts(other)
    return ours.keys() == theirs.keys() and all(_are_alike(ours[at], theirs[at]) for at in ours)


def _parts(schema: Object) -> dict[object, Object]:
    inner = {(key,): schema.get(key) for key in ("items", "additionalProperties")}
    listed = dict(enumerate([*schema.get("anyOf", ()), *schema.get("prefixItems", ())]))
    parts = {**schema.get("properties", {}), **inner, **listed}
    return {at: part for at, part in parts.items() if isinstance(part, dict)}
