"""Each module's `make` returns a function from a prompt to the answer, or None for no answer.

Where that does not hand over each delta as it comes, `make_live` does.
"""

from collections.abc import Awaitable, Callable
from typing import Any

Run = Callable[[str], Awaitable[str | None]]
Function = Callable[..., str]
MAX_TURNS = 10_000


def schema_of(tool: Function) -> dict[str, Any]:
    types = {int: "integer", str: "string"}
    names = [name for name in tool.__annotations__ if name != "return"]
    properties = {name: {"type": types[tool.__annotations__[name]]} for name in names}
    return {"type": "object", "properties": properties, "required": names}


def declaration(protocol: str, tool: Function) -> Any:
    head = {"name": tool.__name__, "description": tool.__doc__}
    if protocol == "messages":
        return head | {"input_schema": schema_of(tool)}
    function = head | {"parameters": schema_of(tool), "strict": False}
    return {"type": "function"} | ({"function": function} if protocol == "chat" else function)
