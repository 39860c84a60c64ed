"""Which tools that a server runs by itself may change the world."""

import re
from collections.abc import Mapping

from turnstate.protocols.values import JSON

# Searches and lookups, and tools that the client runs. Any other name may have effects.
_HARMLESS = re.compile(
    r"(web_search|web_fetch|file_search|x_search|tool_search|mcp_list_tools|clock|advisor"
    r"|image_generation|video_read|video_metadata|compaction|function|custom|namespace|computer"
    r"|browser_toolset|local_shell|apply_patch|memory|(bash|text_editor)_\d+)(_|$)"
)
# Request fields that bring tools which the request does not list.
_HIDDEN_TOOLS = ("mcp_servers", "prompt")


def may_have_effects(tool_name: str) -> bool:
    return not _HARMLESS.match(tool_name)


def declared_types(params: Mapping[str, JSON]) -> list[str]:
    """The types of the tools in `params` that are not plain functions."""
    types = [str(tool.get("type") or "function") for tool in params.get("tools", ())]
    hidden = [field for field in _HIDDEN_TOOLS if params.get(field)]
    return [name for name in types if name not in ("function", "custom")] + hidden


def declared_names(params: Mapping[str, JSON]) -> set[str]:
    """The names under which the model can call the tools in `params`."""
    return {str(tool.get("function", tool).get("name")) for tool in params.get("tools", ())}


def writing_tools(params: Mapping[str, JSON]) -> list[list[str]]:
    """For each tool in `params` that may have effects, the names that it goes by."""
    declared = [
        [tool.get("server_label"), tool.get("mcp_server_name"), tool.get("name"), tool["type"]]
        for tool in params.get("tools", ())
        if may_have_effects(str(tool.get("type") or "function"))
    ]
    declared += [[server.get("name"), "mcp_servers"] for server in params.get("mcp_servers") or ()]
    declared += [["prompt"]] * bool(params.get("prompt"))
    return [[str(name) for name in names if name] for names in declared]
