"""What the driver tells `decide`, and what `decide` asks of the driver in return."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.values import Object
from turnstate.run.records import CallNoted, Checked, StopTrigger
from turnstate.run.state import Call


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


@dataclass(frozen=True, slots=True)
class Resume:
    decisions: Mapping[str, CallNoted] = field(default_factory=dict)
    """Approvals, denials and settlements, by call id."""
    late_news: Mapping[str, CallNoted] = field(default_factory=dict)
    """What this process knows of tools that outlasted their timeout."""


@dataclass(frozen=True, slots=True)
class Supersede:
    """The conversation goes on without the approvals that this run waits for."""


Event = Begin | Reply | CallClosed | Waited | CallNoted | Checked | Stop | Resume | Supersede


@dataclass(frozen=True, slots=True)
class Generate:
    body: Object
    id_prefix: str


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
    Generate | Retrieve | CancelRemoteJob | Wait | RunTool | Reconcile | Interrupt | CheckAnswer
)
