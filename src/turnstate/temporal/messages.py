"""All that enters a workflow's history. The conversation stays in the journal."""

from dataclasses import dataclass, field

TASK_QUEUE = "turnstate"
USAGE_ERROR = "UsageError"
NONCE = "turnstate_nonce"
"""The memo that tells a workflow's run from others with the same id."""
ERASED = "erased"
"""The last state of a workflow whose run is no longer in the store."""


@dataclass
class Assignment:
    run_id: str
    approval_seconds: float | None
    heartbeat_seconds: float


@dataclass
class Decisions:
    letter: str = ""
    """The id under which they lie in the run's inbox. Steps of 0.1.0 have none."""

    @property
    def refusal(self) -> str:
        """The id under which a worker leaves its reason for not taking them."""
        return f"{self.letter}-refused"


@dataclass
class ActivityInput:
    run_id: str
    decisions: Decisions | None = None
    expired: list[str] = field(default_factory=list)
    cancels: bool = False
    nonce: str | None = None


@dataclass
class Status:
    """How a run stood when it last stopped. While a worker has it, `is_working` is set."""

    state: str = "ready"
    is_final: bool = False
    is_working: bool = True
    waiting: list[str] = field(default_factory=list)
    length: int = 0
    """How many records its journal had, which tells the later of two reports."""
    is_tool_at_work: bool = False
    """A tool's thread goes on in some worker, so the run may be able to carry on by itself."""
    deadline: float | None = None
    """The earliest for a result from outside or for a decision, as a Unix time."""
