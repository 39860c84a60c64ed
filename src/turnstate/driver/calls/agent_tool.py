"""An agent as another agent's tool."""

import json
from collections.abc import Callable
from typing import Any

from turnstate.driver.runtime import Runtime
from turnstate.protocols.base import ToolSchema
from turnstate.run.answer.validation import Invalid
from turnstate.tools.base import Tool
from turnstate.tools.declare import Context, ToolOptions

_PARAMETERS = {
    "type": "object",
    "properties": {"prompt": {"type": "string", "description": "The task, with all it needs."}},
    "required": ["prompt"],
    "additionalProperties": False,
}


class AgentTool(Tool):
    """Idempotent, since the inner run's id comes from the call: another try resumes that run."""

    delegates = True

    def __init__(self, runtime: Runtime, name: str, description: str, approval: bool) -> None:
        schema = ToolSchema(name, description, _PARAMETERS)
        super().__init__(schema, ToolOptions("idempotent", approval))
        self.runtime = runtime

    def validated(self, text: str) -> dict[str, Any]:
        arguments: dict[str, Any] = json.loads(text)
        if not (arguments.keys() == {"prompt"} and isinstance(arguments["prompt"], str)):
            raise Invalid("they must be one string, named prompt")
        if not arguments["prompt"].strip():
            raise Invalid("prompt is empty")
        return arguments

    def bound(self, arguments: dict[str, Any], context: Context[Any]) -> Callable[[], Any]:
        raise AssertionError("call.yaml delegates these calls; it never runs them")
