"""turnstate runs an agent loop as an explicit state machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnstate.errors import (
    Blocked,
    ConversationBlocked,
    Deferred,
    MachineError,
    NotCompleted,
    NotErased,
    RunBusy,
    RunEnded,
    StoreError,
    ToolError,
    TurnstateError,
    UnknownConversation,
    UnknownRun,
    UsageError,
)

if TYPE_CHECKING:
    from turnstate.agent import Agent
    from turnstate.auditing.audit import Audit, Finding, audit
    from turnstate.conversations import Conversations
    from turnstate.journal.call_events import CallDecision, HookVerdict
    from turnstate.journal.ledger import Receipt
    from turnstate.journal.records import Transition
    from turnstate.journal.task_records import BrokenRule, TaskMoved
    from turnstate.media_files import read_media
    from turnstate.model import Model
    from turnstate.observe.events import (
        CallFinished,
        CallPreview,
        CallProgress,
        CallStarted,
        CallWaiting,
        InnerEvent,
        Preview,
        PreviewRetracted,
        Reasoning,
    )
    from turnstate.outcome.conversation import Conversation
    from turnstate.outcome.diagrams import diagram
    from turnstate.outcome.outcome import Doubt, Outcome
    from turnstate.outcome.states import State
    from turnstate.outcome.turns import Turn
    from turnstate.protocols.history.messages import Message, MessageCall
    from turnstate.protocols.media import Media
    from turnstate.protocols.reply import Usage
    from turnstate.protocols.server_tools import ServerAction
    from turnstate.reporting import report, write_report
    from turnstate.run.answer.acceptance import Answer, receipt
    from turnstate.run.call import Call
    from turnstate.run.consent import Consent
    from turnstate.run.limits import Limits
    from turnstate.run.machines import load_machine
    from turnstate.run.plan import drop_results, summarise
    from turnstate.runs import Runs
    from turnstate.store.summaries import ConversationSummary, RunSummary
    from turnstate.tools.declare import Applied, Context, NotApplied, tool
    from turnstate.tools.mcp.config import mcp_servers
    from turnstate.tools.mcp.server import MCPServer

__all__ = [
    "Agent",
    "Answer",
    "Applied",
    "Audit",
    "Blocked",
    "BrokenRule",
    "Call",
    "CallDecision",
    "CallFinished",
    "CallPreview",
    "CallProgress",
    "CallStarted",
    "CallWaiting",
    "Consent",
    "Context",
    "Conversation",
    "ConversationBlocked",
    "ConversationSummary",
    "Conversations",
    "Deferred",
    "Doubt",
    "Finding",
    "HookVerdict",
    "InnerEvent",
    "Limits",
    "MCPServer",
    "MachineError",
    "Media",
    "Message",
    "MessageCall",
    "Model",
    "NotApplied",
    "NotCompleted",
    "NotErased",
    "Outcome",
    "Preview",
    "PreviewRetracted",
    "Reasoning",
    "Receipt",
    "RunBusy",
    "RunEnded",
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
    "UnknownConversation",
    "UnknownRun",
    "Usage",
    "UsageError",
    "audit",
    "diagram",
    "drop_results",
    "load_machine",
    "mcp_servers",
    "read_media",
    "receipt",
    "report",
    "summarise",
    "tool",
    "write_report",
]

# Names load on first use, so that the command line and the pytest plugin start quickly.
_MODULES = {
    "agent": ("Agent",),
    "auditing.audit": ("Audit", "Finding", "audit"),
    "journal.task_records": ("BrokenRule", "TaskMoved"),
    "conversations": ("Conversations",),
    "outcome.conversation": ("Conversation",),
    "protocols.history.messages": ("Message", "MessageCall"),
    "journal.ledger": ("Receipt",),
    "journal.records": ("Transition",),
    "journal.call_events": ("CallDecision", "HookVerdict"),
    "run.plan": ("drop_results", "summarise"),
    "media_files": ("read_media",),
    "model": ("Model",),
    "reporting": ("report", "write_report"),
    "observe.events": (
        "CallFinished",
        "CallPreview",
        "CallProgress",
        "CallStarted",
        "CallWaiting",
        "InnerEvent",
        "Preview",
        "PreviewRetracted",
        "Reasoning",
    ),
    "outcome.diagrams": ("diagram",),
    "outcome.outcome": ("Doubt", "Outcome"),
    "outcome.states": ("State",),
    "outcome.turns": ("Turn",),
    "protocols.media": ("Media",),
    "protocols.reply": ("Usage",),
    "protocols.server_tools": ("ServerAction",),
    "run.answer.acceptance": ("Answer", "receipt"),
    "run.call": ("Call",),
    "run.consent": ("Consent",),
    "run.limits": ("Limits",),
    "run.machines": ("load_machine",),
    "runs": ("Runs",),
    "store.summaries": ("ConversationSummary", "RunSummary"),
    "tools.declare": ("Applied", "Context", "NotApplied", "tool"),
    "tools.mcp.config": ("mcp_servers",),
    "tools.mcp.server": ("MCPServer",),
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
