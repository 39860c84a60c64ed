"""The type that an answer must have, and where in a reply the output stands."""

import json
import operator
from collections import Counter
from contextlib import suppress
from functools import reduce
from itertools import combinations
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic
from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import from_json

from turnstate.errors import UsageError
from turnstate.protocols.reply import Reply
from turnstate.protocols.schemas import choices_of, simplify, subschemas
from turnstate.protocols.values import JSON, Object, Unreadable, from_path, parse_exactly
from turnstate.run.answer.markup import after_reasoning, unwrapped
from turnstate.run.answer.validation import Invalid, validate, with_usable_typed_dicts

TEXT = "text"
"""The whole answer, as it is."""
RESULT = "result"
"""The result of the call that ended the run."""
_IN_JSON = ("json", "json.value", "json.value.data", "json.data")

_CONTAINERS = (list, tuple, dict)


class OutputType:
    def __init__(self, annotation: Any) -> None:
        annotation = with_usable_typed_dicts(annotation)
        try:
            self._plain: TypeAdapter[Any] = TypeAdapter(annotation)
            self._named: TypeAdapter[Any] = TypeAdapter(with_named_members(annotation))
            plain, schema = (simplify(x.json_schema()) for x in (self._plain, self._named))
        except PydanticUserError as error:
            raise UsageError(
                f"output={annotation!r} is not a type that pydantic can describe and validate."
            ) from error
        self._names_members = plain != schema
        self._forbids_extra = has_lookalikes(schema, "output=")
        # Providers enforce only schemas whose root is an object.
        self._is_wrapped = schema.get("type") != "object"
        self.schema: Object = _wrapped(schema) if self._is_wrapped else schema
        self.hint = (
            f"Give your final answer as JSON only, with this schema: {json.dumps(self.schema)}"
        )

    def parse(self, text: str) -> Any:
        return validate(self._named, self._unwrapped(text), forbids_extra=self._forbids_extra)

    def parse_as_first_released(self, text: str) -> Any:
        """Parse an answer that was accepted before a model had to name a union's member."""
        return validate(self._plain, self._unwrapped(text))

    def parse_result(self, result: JSON) -> Any:
        """Parse a tool's result, which names no member of a union and may be JSON text."""
        with suppress(Invalid):
            if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
                return validate(self._plain, result)
        return validate(self._plain, json.dumps(result))

    def so_far(self, text: str) -> JSON:
        """Return what an answer that is still being written holds. It is not validated."""
        try:
            start = after_reasoning(text).lstrip().removeprefix("```").removeprefix("json")
            value = from_json(start.rstrip("` \n"), allow_partial="trailing-strings")
        except ValueError:
            return None
        return value.get("value") if self._is_wrapped and isinstance(value, dict) else value

    def member_names_in(self, text: str) -> tuple[str | None, JSON]:
        """Name the member that the answer is or, if members lie deeper, return it as written."""
        value = json.loads(self._unwrapped(text)) if self._names_members else None
        if self._is_wrapped and isinstance(value, dict) and value.keys() >= {"kind", "data"}:
            return value["kind"], None
        return None, value

    def to_json_data(self, value: Any) -> JSON:
        return json.loads(self._plain.dump_json(value, fallback=str), parse_constant=str)

    def _unwrapped(self, text: str) -> str:
        text, _ = unwrapped(text)
        try:
            value = parse_exactly(text)
        except (ValueError, Unreadable) as error:
            raise Invalid(f"it is not valid JSON ({error})") from None
        if self._is_wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            return json.dumps(value["value"])
        return text


def _wrapped(schema: Object) -> Object:
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {"value": inner}, "required": ["value"], **definitions}


def output_type(annotation: Any) -> OutputType | None:
    """Return the annotation's `OutputType`, or None where the answer is plain text."""
    return None if annotation in (None, str) else OutputType(annotation)


def read_at(reply: Reply, place: str) -> JSON:
    """Read the output at `place`: `text`, or a dotted path into the answer that begins `json`."""
    if place == TEXT:
        return reply.answer
    return from_path({"json": parse_exactly(unwrapped(reply.last_text)[0])}, place)


def place_of(data: JSON, reply: Reply) -> str | None:
    """Name the place in a JSON answer that holds the data, so that the journal has it once.

    Values are compared as text, since Python takes 1, 1.0 and true for equal.
    """
    whole, wanted = {"json": read_at(reply, "json")}, json.dumps(data)
    return next((x for x in _IN_JSON if json.dumps(from_path(whole, x)) == wanted), None)


def with_named_members(annotation: Any) -> Any:
    """Return the type with each ambiguous member of a union as `{"kind": NAME, "data": ...}`.

    Pydantic takes the first member that fits. So a bad `Flight` would pass as `NoFlightFound`, and
    `Reject(reason)` as `Approve(reason)`.
    """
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
    """Return the value of a `type` statement, unless it refers to itself."""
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
        if names[name] > 1:
            name += f" {names[name]}"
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
    if not ("properties" in one and "properties" in other):
        return False
    return any(
        (ours := choices_of(one["properties"].get(name, {})))
        and (theirs := choices_of(other["properties"].get(name, {})))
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
