"""The type that an answer must have."""

import json
import re
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from turnstate.errors import UsageError
from turnstate.protocols.schemas import simplify
from turnstate.protocols.values import JSON, Object, Unreadable, parse_exactly
from turnstate.run.validation import Invalid, validate

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)


class OutputType:
    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            schema = simplify(self._adapter.json_schema())
        except PydanticUserError as error:
            raise UsageError(
                f"output={annotation!r} is not a type that pydantic can describe and validate."
            ) from error
        # Providers enforce only schemas whose root is an object.
        self._is_wrapped = schema.get("type") != "object"
        self.schema: Object = _wrapped(schema) if self._is_wrapped else schema
        self.hint = (
            f"Give your final answer as JSON only, with this schema: {json.dumps(self.schema)}"
        )

    def parse(self, text: str) -> Any:
        fenced = _FENCED.fullmatch(text.strip())
        text = fenced[1] if fenced else text
        try:
            value = parse_exactly(text)
        except (ValueError, Unreadable) as error:
            raise Invalid(f"it is not valid JSON ({error})") from None
        if self._is_wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            text = json.dumps(value["value"])
        return validate(self._adapter, text)

    def to_json_data(self, value: Any) -> JSON:
        return json.loads(self._adapter.dump_json(value, fallback=str), parse_constant=str)


def _wrapped(schema: Object) -> Object:
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {"value": inner}, "required": ["value"], **definitions}
