"""turnstate runs an agent loop as an explicit state machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnstate.errors import (
    MachineError,
    NotCompleted,
    RunBusy,
    StoreError,
    ToolError,
    TurnstateError,
    UnknownRun,
    UsageError,
)

if TYPE_CHECKING:
    from turnstate.agent import Agent
    from turnstate.files import read_media
    from turnstate.observe.report import report, write_report
    from turnstate.observe.viewer import CallFinished, CallStarted, Preview, PreviewRetracted
    from turnstate.protocols.media import Media
    from turnstate.protocols.reply import Usage
    from turnstate.protocols.server_actions import ServerAction
    from turnstate.run.acceptance import Answer, receipt
    from turnstate.run.call import Call
    from turnstate.run.diagrams import diagram
    from turnstate.run.limits import Limits
    from turnstate.run.machines import load_machine
    from turnstate.run.outcome import Outcome, State, Turn
    from turnstate.run.records import Receipt, TaskMoved, Transition
    from turnstate.runs import Runs
    from turnstate.store.base import RunSummary
    from turnstate.tools.declare import Applied, Context, NotApplied, tool
    from turnstate.tools.mcp.config import mcp_servers
    from turnstate.tools.mcp.server import MCPServer

__all__ = [
    "Agent",
    "Answer",
    "Applied",
    "Call",
    "CallFinished",
    "CallStarted",
    "Context",
    "Limits",
    "MCPServer",
    "MachineError",
    "Media",
    "NotApplied",
    "NotCompleted",
    "Outcome",
    "Preview",
    "PreviewRetracted",
    "Receipt",
    "RunBusy",
    "RunSummary",
    "Runs",
    "ServerAction",
    "State",
    "StoreError",
    "TaskMoved",
    "ToolError",
    "Transition",
    "Turn",
    "TurnstateError",
    "UnknownRun",
    "Usage",
    "UsageError",
    "diagram",
    "load_machine",
    "mcp_servers",
    "read_media",
    "receipt",
    "report",
    "tool",
    "write_report",
]

# Names load on first use, so that the command line and the pytest plugin start quickly.
_MODULES = {
    "agent": ("Agent",),
    "observe.viewer": ("CallFinished", "CallStarted", "Preview", "PreviewRetracted"),
    "protocols.reply": ("Usage",),
    "run.acceptance": ("Answer", "receipt"),
    "run.limits": ("Limits",),
    "run.diagrams": ("diagram",),
    "run.machines": ("load_machine",),
    "observe.report": ("report", "write_report"),
    "run.outcome": ("Outcome", "State", "Turn"),
    "run.records": ("Receipt", "TaskMoved", "Transition"),
    "run.call": ("Call",),
    "protocols.media": ("Media",),
    "protocols.server_actions": ("ServerAction",),
    "tools.mcp.config": ("mcp_servers",),
    "tools.mcp.server": ("MCPServer",),
    "files": ("read_media",),
    "runs": ("Runs",),
    "store.base": ("RunSummary",),
    "tools.declare": ("Applied", "Context", "NotApplied", "tool"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
