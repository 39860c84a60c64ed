"""What the driver tells `decide`, and what `decide` asks of the driver in return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.values import Object
from turnstate.run.call import Call
from turnstate.run.records import Acknowledged, CallNoted, Checked, Duty, StopTrigger


@dataclass(frozen=True, slots=True)
class Begin:
    pass


@dataclass(frozen=True, slots=True)
class CallClosed:
    wire: WireCall


@dataclass(frozen=True, slots=True)
class Waited:
    call_id: str | None


@dataclass(frozen=True, slots=True)
class Stop:
    trigger: StopTrigger
    reply: Reply | None = None
    """What had arrived of a response that was under way."""


LateNews = Mapping[str, CallNoted]
"""What this process knows of calls whose endings the journal lacks, by call id."""


@dataclass(frozen=True, slots=True)
class Resume:
    decisions: Sequence[CallNoted]
    """Approvals, denials and settlements."""
    late_news: LateNews
    finds_tool_at_work: bool
    duty: Duty | None = None


@dataclass(frozen=True, slots=True)
class Cancel:
    """A stop for a run that nobody is driving."""

    late_news: LateNews
    trigger: StopTrigger = "cancel"


@dataclass(frozen=True, slots=True)
class LateResult:
    """The result of an interrupted run's call. It is recorded, and the run is left as it is."""

    news: CallNoted


@dataclass(frozen=True, slots=True)
class Supersede:
    """The conversation goes on without the approvals that this run waits for."""


Event = (
    Begin
    | Reply
    | Acknowledged
    | CallClosed
    | Waited
    | CallNoted
    | Checked
    | Stop
    | Resume
    | Cancel
    | LateResult
    | Supersede
)


@dataclass(frozen=True, slots=True)
class Generate:
    body: Object
    id_prefix: str
    opens_conversation: bool


@dataclass(frozen=True, slots=True)
class Retrieve:
    response_id: str
    id_prefix: str
    earlier_tries: int
    resume_from: Reply | None


@dataclass(frozen=True, slots=True)
class CancelRemoteJob:
    response_id: str


@dataclass(frozen=True, slots=True)
class Wait:
    retry: int
    hint: float | None = None
    call_id: str | None = None


@dataclass(frozen=True, slots=True)
class RunTool:
    call: Call


@dataclass(frozen=True, slots=True)
class Budget:
    """What an inner run may use in all. None is no limit."""

    total_tokens: int | None = None
    cost: float | None = None


@dataclass(frozen=True, slots=True)
class Delegate:
    call: Call
    budget: Budget
    is_stopping: bool


@dataclass(frozen=True, slots=True)
class ClaimKey:
    call: Call


@dataclass(frozen=True, slots=True)
class Reconcile:
    call: Call


@dataclass(frozen=True, slots=True)
class Interrupt:
    call: Call
    grace_seconds: float


@dataclass(frozen=True, slots=True)
class CheckAnswer:
    pass


Effect = (
    Generate
    | Retrieve
    | CancelRemoteJob
    | Wait
    | RunTool
    | Delegate
    | ClaimKey
    | Reconcile
    | Interrupt
    | CheckAnswer
)
