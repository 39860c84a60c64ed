"""What one schedule has turned on. Each leaves things out, so that the rest meet more often."""

from dataclasses import dataclass
from random import Random

TOOLS = (
    *("refund", "ship", "book", "note", "export", "survey", "close"),
    *("clerk", "transfer_to_billing"),
)
_INNER_TOOLS = ("refund", "ship", "book", "note", "export")
ACTIONS = ("message", "send", "cancel", "resume", "decide", "erase", "delete", "branch", "redo")
POLICIES = ("machine", "renamed", "facts", "lax")
"""Each of the files in `actors/policies` allows one refund of an order, but for the last."""
AT_ANY_TIME = ("crash", "pause", "outage", "deploy")
"""With `deploy`, the runs belong to their processes' services, which hand them over."""
PROCESS_FAULTS = (*AT_ANY_TIME, "failed write", "lost ack", "retried write")
# Ollama's requests pass through no SDK, and so cost the least.
_PROTOCOLS = ("ollama", "ollama", "ollama", "messages", "responses", "chat")


@dataclass(frozen=True)
class Build:
    """The settings of the agent."""

    protocol: str
    spare_protocol: str
    has_hooks: bool
    owes_refund: bool
    compacts: bool
    is_hurried: bool
    """It reads early, and has a deadline that a run can meet."""
    has_slow_instructions: bool
    ships_once_in_store: bool


@dataclass(frozen=True)
class Setup:
    build: Build
    is_durable: bool
    tools: list[str]
    actions: list[str]
    faults: list[str]
    fault_rate: float
    """For each transaction, and each step of a tool or a response."""
    model_trouble: float
    tool_trouble: float
    conversations: list[str]
    policies: list[str]
    """Each call of the API is made by an agent with one of them, as during a deploy."""
    has_server_tools: bool

    @property
    def inner_tools(self) -> list[str]:
        """Give the tools that the inner agent and the handoff call: all, if `tools` has none."""
        return [x for x in self.tools if x in _INNER_TOOLS] or list(_INNER_TOOLS)


def setup_from(random: Random) -> Setup:
    def some(options: tuple[str, ...], share: float) -> list[str]:
        return [x for x in options if random.random() < share] or [random.choice(options)]

    protocol = random.choice(_PROTOCOLS)
    spare = "messages" if protocol == "ollama" else "ollama"
    build = Build(protocol, spare, *(random.random() < x for x in (0.4, 0.3, 0.3, 0.2, 0.25, 0.2)))
    is_durable = random.random() < 0.65
    tools = some(TOOLS, 0.4)
    if random.random() < 0.15:  # A booking takes many steps, which other tools would cut short.
        tools = ["book", *(x for x in tools if x in ("clerk", "transfer_to_billing"))]
    return Setup(
        build,
        is_durable,
        tools,
        ["message", *some(ACTIONS, 0.5)],
        # The memory store has one process, and cannot fail.
        some(PROCESS_FAULTS, 0.4) if is_durable else [],
        fault_rate=random.choice((0.01, 0.03, 0.06)),
        model_trouble=random.choice((0, 0.1, 0.4)),
        tool_trouble=random.choice((0, 0.2, 0.5)),
        conversations=["c1", "c2"] if random.random() < 0.2 else ["c1"],
        policies=some(POLICIES, 0.4),
        has_server_tools=protocol in ("messages", "responses") and random.random() < 0.5,
    )
