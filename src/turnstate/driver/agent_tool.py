"""An agent as another agent's tool: one that works for it, or one that takes over from it."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import pydantic

from turnstate.driver.runtime import Runtime
from turnstate.errors import UsageError
from turnstate.protocols.base import ToolSchema
from turnstate.protocols.schema_dialects import for_any_server
from turnstate.protocols.schemas import simplify
from turnstate.run.answer.validation import (
    Invalid,
    require_written_dates,
    validate,
    with_usable_typed_dicts,
)
from turnstate.run.call import Call
from turnstate.tools.base import Tool
from turnstate.tools.declare import Context, ToolOptions, tool
from turnstate.tools.function import FunctionTool

Approval = bool | Callable[..., object]
_PROMPT = {
    "type": "object",
    "properties": {"prompt": {"type": "string", "description": "The task, with all it needs."}},
    "required": ["prompt"],
    "additionalProperties": False,
}


class AgentTool(Tool):
    """Idempotent, since the inner run's id comes from the call: another try resumes that run."""

    delegates = True

    def __init__(
        self, runtime: Runtime, name: str, description: str, approval: Approval, arguments: Any
    ) -> None:
        self._adapter = None if arguments is None else _adapter_for(arguments)
        shown = for_any_server(simplify(self._adapter.json_schema())) if self._adapter else _PROMPT
        super().__init__(ToolSchema(name, description, shown), ToolOptions("idempotent", approval))
        self.runtime = runtime

    def validated(self, text: str) -> dict[str, Any]:
        arguments: dict[str, Any] = json.loads(text)
        if self._adapter:
            require_written_dates(arguments, self.meant, self.meant, "")
            value = validate(self._adapter, text, forbids_extra=True)
            return dict(self._adapter.dump_python(value, mode="json", by_alias=True))
        if not (arguments.keys() == {"prompt"} and isinstance(arguments["prompt"], str)):
            raise Invalid("they must be one string, named prompt")
        if not arguments["prompt"].strip():
            raise Invalid("prompt is empty")
        return arguments

    def prompt_for(self, call: Call) -> str:
        if self._adapter:
            return json.dumps(call.values, ensure_ascii=False)
        return str(call.wire.arguments["prompt"])

    def bound(self, arguments: dict[str, Any], context: Context[Any]) -> Callable[[], Any]:
        raise AssertionError("call.yaml delegates these calls; it never runs them")


def _adapter_for(arguments: Any) -> pydantic.TypeAdapter[Any]:
    try:
        adapter = pydantic.TypeAdapter[Any](with_usable_typed_dicts(arguments))
        if simplify(adapter.json_schema()).get("properties"):
            return adapter
    except pydantic.PydanticUserError:
        pass
    raise UsageError("arguments= takes a pydantic model, a dataclass or a TypedDict, with fields.")


class HandoffTool(FunctionTool):
    """A read: all that it does is in the journal."""

    def __init__(self, runtime: Runtime, name: str, description: str, approval: Approval) -> None:
        self.runtime, self.hands_to = runtime, (agent := runtime.plan.agent)

        @tool(effect="read", approval=approval, description=description)
        async def hand_off(
            reason: Annotated[str, pydantic.Field(description="What it should know.")] = "",
        ) -> str:
            return f"Done. From here on, you are the agent {agent!r}."

        super().__init__(hand_off, name)
