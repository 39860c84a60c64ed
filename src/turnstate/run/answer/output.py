"""The type that an answer must have."""

import json
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import from_json

from turnstate.errors import UsageError
from turnstate.protocols.schemas import simplify
from turnstate.protocols.values import JSON, Object, Unreadable, parse_exactly
from turnstate.run.answer.markup import after_reasoning
from turnstate.run.answer.places import unwrapped
from turnstate.run.answer.typed_dicts import with_usable_typed_dicts
from turnstate.run.answer.unions import has_lookalikes, with_named_members
from turnstate.run.answer.validation import Invalid, validate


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
        """For an answer that was accepted before a model had to name a union's member."""
        return validate(self._plain, self._unwrapped(text))

    def parse_result(self, result: JSON) -> Any:
        """For a tool's result, which names no member of a union and may be JSON text."""
        with suppress(Invalid):
            if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
                return validate(self._plain, result)
        return validate(self._plain, json.dumps(result))

    def so_far(self, text: str) -> JSON:
        """What an answer that is still being written holds. It is not validated."""
        try:
            start = after_reasoning(text).lstrip().removeprefix("```").removeprefix("json")
            value = from_json(start.rstrip("` \n"), allow_partial="trailing-strings")
        except ValueError:
            return None
        return value.get("value") if self._is_wrapped and isinstance(value, dict) else value

    def member_names_in(self, text: str) -> tuple[str | None, JSON]:
        """The member that the whole answer is or, if members lie deeper, the answer as written."""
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
    """None where the answer is plain text."""
    return None if annotation in (None, str) else OutputType(annotation)
